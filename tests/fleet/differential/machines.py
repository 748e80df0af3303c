"""Some of EC2's instance types, both as its API lists them and as their kubelets find them."""

from dataclasses import dataclass, field

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import parse
from earmark.api.node_template import NodeTemplate
from earmark.clouds.aws.catalogue import spec_of
from earmark.clouds.purchases import MachineType
from earmark.clouds.simulated_kubelet import node_resources
from tests import builders as b

SHORT_TYPE = "c5.large"
"""Its nodes have about 700 MiB less memory than the catalogue estimates."""

_HUGE_PAGES = {"hugepages-2Mi": "4Gi"}


@dataclass(frozen=True)
class Machine:
    name: str
    price: float
    cpus: int
    mib: int
    kernel_mib: int
    """What is left of its memory after the hypervisor and the kernel."""
    interfaces: int
    addresses: int
    arch: str = "amd64"
    listed: dict = field(default_factory=dict)
    """More fields of its item in DescribeInstanceTypes."""
    extended: dict = field(default_factory=dict)
    """What its device plugins and its huge pages add to a Node."""

    def catalogue_entry(self):
        """Return what `earmark catalog` would save for it."""
        shape = {
            "InstanceType": self.name,
            "VCpuInfo": {"DefaultVCpus": self.cpus},
            "MemoryInfo": {"SizeInMiB": self.mib},
            "ProcessorInfo": {"SupportedArchitectures": ["arm64" if self.arch == "arm64" else "x86_64"]},
            "NetworkInfo": {
                "MaximumNetworkInterfaces": self.interfaces,
                "Ipv4AddressesPerInterface": self.addresses,
                "EncryptionInTransitSupported": False,
            },
            "Hypervisor": "nitro",
        }
        spec = spec_of(shape | self.listed, self.price, self.price / 2).dump()
        entry = b.manifest("InstanceType", self.name, spec, group="earmark.dev")
        entry["metadata"]["annotations"] = {labels.FROM_CATALOGUE: "true"}
        return entry

    def machine_type(self):
        """Return its entry in the simulated cloud's file. The reservations follow the rules of EKS's nodeadm."""
        pods = self.interfaces * (self.addresses - 1) + 2
        millicores_by_core = [60, 10, 5, 5, *[2.5] * self.cpus]
        return {
            "name": self.name,
            "capacity": {
                "cpu": self.cpus,
                "memory": f"{self.kernel_mib}Mi",
                "pods": min(pods, 110 if self.cpus < 30 else 250),
                **self.extended,
            },
            "kubeReserved": {
                "cpu": f"{int(sum(millicores_by_core[: self.cpus]))}m",
                "memory": f"{255 + 11 * pods}Mi",
                "ephemeral-storage": "1Gi",
            },
        }

    def labels(self, zone, capacity_type):
        """Return some of the labels that a real node has, so that the simulated cloud cannot just echo the planner."""
        fact, disks = "karpenter.k8s.aws/instance-", self.listed.get("InstanceStorageInfo")
        return {
            "kubernetes.io/arch": self.arch,
            "beta.kubernetes.io/arch": self.arch,
            "beta.kubernetes.io/os": "linux",
            "beta.kubernetes.io/instance-type": self.name,
            "failure-domain.beta.kubernetes.io/zone": zone,
            "topology.kubernetes.io/zone": zone,
            "eks.amazonaws.com/capacityType": "SPOT" if capacity_type == "spot" else "ON_DEMAND",
            "karpenter.sh/capacity-type": capacity_type,
            fact + "cpu": str(self.cpus),
            fact + "memory": str(self.mib),
            fact + "hypervisor": "nitro",
            fact + "local-nvme": disks and str(disks["TotalSizeInGB"]),
        }


def _gpus(name, count, mib):
    gpu = {"Name": name, "Manufacturer": "NVIDIA", "Count": count, "MemoryInfo": {"SizeInMiB": mib}}
    return {"listed": {"GpuInfo": {"Gpus": [gpu]}}, "extended": {"nvidia.com/gpu": count}}


def _nvme(gb):
    return {"InstanceStorageInfo": {"TotalSizeInGB": gb, "NvmeSupport": "required"}}


def _neuron(count):
    device = {"Name": "Inferentia2", "Count": count, "CoreInfo": {"Count": 2, "Version": 2}}
    return {
        "listed": {"NeuronInfo": {"NeuronDevices": [device]}},
        "extended": {"aws.amazon.com/neuron": count, "aws.amazon.com/neuroncore": 2 * count},
    }


MACHINES = {
    machine.name: machine
    for machine in (
        Machine("t3.medium", 0.0416, 2, 4096, 3830, 3, 6),
        Machine(SHORT_TYPE, 0.085, 2, 4096, 3090, 3, 10),
        Machine("c5.2xlarge", 0.34, 8, 16384, 15460, 4, 15),
        Machine("m5.xlarge", 0.192, 4, 16384, 15620, 4, 15),
        Machine("m5d.2xlarge", 0.452, 8, 32768, 31370, 4, 15, listed=_nvme(300)),
        Machine("m6g.xlarge", 0.154, 4, 16384, 15650, 4, 15, "arm64"),
        Machine("r5.large", 0.126, 2, 16384, 15730, 3, 10, extended=_HUGE_PAGES),
        Machine("r5.xlarge", 0.252, 4, 32768, 31710, 4, 15, extended=_HUGE_PAGES),
        Machine("g4dn.xlarge", 0.526, 4, 16384, 15790, 3, 10, **_gpus("T4", 1, 16384)),
        Machine("g4dn.12xlarge", 3.912, 48, 196608, 191100, 8, 30, **_gpus("T4", 4, 16384)),
        Machine("g6.12xlarge", 4.6016, 48, 196608, 186100, 8, 30, **_gpus("L4", 4, 22888)),
        Machine("inf2.xlarge", 0.7582, 4, 16384, 15700, 4, 15, **_neuron(1)),
        Machine("inf2.24xlarge", 6.4906, 96, 393216, 378500, 15, 50, **_neuron(6)),
    )
}

CLOUD = {
    "machineTypes": [machine.machine_type() for machine in MACHINES.values()],
    "reservations": [b.purchase("bought", 2, "m5.xlarge", tags={"purpose": "inference"})],
}
"""The simulated cloud's file. The planner never sees it."""

CATALOGUE = [
    *(machine.catalogue_entry() for machine in MACHINES.values()),
    b.reservation("bought", 2, "m5.xlarge"),
    b.inference_class("l4", gpus=4, instance_type="g6.12xlarge"),
    b.overlay(
        "huge-pages",
        requirements=[{"key": "karpenter.k8s.aws/instance-family", "operator": "In", "values": ["r5"]}],
        capacity=_HUGE_PAGES,
    ),
]
"""All that the planner is told of the machines."""


def short_nodes(cluster):
    """Yield a Node of the short type from each pool that has it, as a first launch would have shown it to the planner.

    They have no other labels, so that they are in no topology domain.
    """
    machine = parse(MachineType, MACHINES[SHORT_TYPE].machine_type())
    for pool in parse(InferenceCluster, cluster).pools:
        if pool.name in ("general", "batch"):
            template = NodeTemplate(disk_size_gb=pool.disk_size_gb, kubelet=pool.kubelet)
            metadata = {
                "name": f"first-{pool.name}",
                "labels": {labels.POOL: pool.name, labels.INSTANCE_TYPE: SHORT_TYPE},
            }
            status = node_resources(machine, template)._asdict()
            yield {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}, "status": status}

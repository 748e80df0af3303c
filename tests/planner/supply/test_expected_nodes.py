"""What the planner expects of a node before it is bought: its room, its taints and its GPUs."""

from datetime import timedelta

import pytest

from earmark.clouds.aws import catalogue as aws_catalogue
from earmark.clouds.gcp import catalogue as gcp_catalogue
from tests import builders as b
from tests.clouds.standins.ec2 import shape
from tests.planner.planning import Planned

MIB, GIB = 2**20, 2**30
ARCH, GPU = "kubernetes.io/arch", "nvidia.com/gpu"
L4 = {"Name": "L4", "Count": 1}
EC2 = aws_catalogue.spec_of(shape("g6.xlarge", 4, 16, L4), 1, None).dump()
COMPUTE_ENGINE = gcp_catalogue.spec_of({"name": "e2-standard-4", "guestCpus": 4, "memoryMb": 16384}, {}).dump()


def listing(*pools, source="EKS", **status):
    catalogue = {"g6.xlarge": EC2} if source == "EKS" else {"e2-standard-4": COMPUTE_ENGINE}
    return b.cluster("east", *pools, source=source) | {"status": {"catalogue": catalogue} | status}


def room(*documents):
    """Return what pods can use on a new node, in millicores, MiB, pods and GiB."""
    (offering,) = Planned(*documents).plan.snapshot.supply.offerings
    machine = offering.machine
    cpu, memory, pods, disk = machine.room(machine.capacity, ["cpu", "memory", "pods", "ephemeral-storage"])
    return cpu, memory // 1000 // MIB, pods, disk // 1000 // GIB if machine.states("ephemeral-storage") else None


def daemon_set(name="agent", **spec):
    template = {"spec": b.pod(cpu=0, memory="0", **spec)["spec"]}
    metadata = {"name": name, "namespace": "kube-system"}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {"template": template}}


# A g6.xlarge has 15,155 MiB after the hypervisor. EKS reserves 80 millicores and 893 MiB, and evicts at 100 MiB.
@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ({}, (3720, 14162, 55, 88)),
        ({"kubelet": {"cpuCFSQuota": False, "kubeReserved": {"pid": "1k"}}}, (3720, 14162, 55, 88)),
        ({"kubelet": {"maxPods": 110}}, (3720, 14162, 107, 88)),
        ({"kubelet": {"podsPerCore": 2}}, (3720, 14162, 5, 88)),
        ({"kubelet": {"podsPerCore": 100}}, (3720, 14162, 55, 88)),
        ({"kubelet": {"podsPerCore": 10, "maxPods": 20}}, (3720, 14162, 17, 88)),
        ({"kubelet": {"kubeReserved": {"cpu": "200m"}}}, (3600, 14162, 55, 88)),
        ({"kubelet": {"kubeReserved": {"memory": "100Mi"}}}, (3720, 14955, 55, 88)),
        ({"kubelet": {"systemReserved": {"cpu": 1, "memory": "1Gi"}}}, (2720, 13138, 55, 88)),
        ({"kubelet": {"systemReserved": {"cpu": 9, "memory": "1Ti"}}}, (0, 0, 55, 88)),
        ({"kubelet": {"evictionHard": {"memory.available": "500Mi"}}}, (3720, 13762, 55, 88)),
        ({"kubelet": {"evictionHard": {"memory.available": "5%"}}}, (3720, 13504, 55, 88)),
        ({"kubelet": {"evictionHard": {"memory.available": "100%"}}}, (3720, 14262, 55, 88)),
        ({"diskSizeGb": 200}, (3720, 14162, 55, 178)),
        ({"kubelet": {"kubeReserved": {"ephemeral-storage": "30Gi"}}}, (3720, 14162, 55, 59)),
        ({"diskSizeGb": 200, "kubelet": {"evictionHard": {"nodefs.available": "50%"}}}, (3720, 14162, 55, 98)),
    ],
)
def test_a_pools_settings_change_the_room_on_an_eks_node(pool, expected):
    assert room(listing(b.choosing(**pool))) == expected


def test_a_pools_settings_change_the_room_on_a_gke_node():
    assert room(listing(b.choosing(), source="GKE")) == (3620, 12893, 100, 43)
    kubelet = {"maxPods": 32, "kubeReserved": {"cpu": 1, "memory": "1Gi"}}
    assert room(listing(b.choosing(kubelet=kubelet, diskSizeGb=100), source="GKE")) == (2700, 14532, 22, 43)


def test_settings_take_from_what_an_instance_type_states():
    kubelet = {
        "maxPods": 10,
        "kubeReserved": {"cpu": "500m", "memory": "1Gi"},
        "systemReserved": {"ephemeral-storage": "1Gi"},
    }
    stated = b.sized(cpu=4, gib=8, **{"ephemeral-storage": "900Gi"})
    assert room(stated, b.cluster("east", b.choosing(kubelet=kubelet, diskSizeGb=50))) == (3500, 7168, 10, 899)


NVME = {"karpenter.k8s.aws/instance-local-nvme": "1500"}
RAID = "spec: {instance: {localStorage: {strategy: RAID0}}}"


@pytest.mark.parametrize(
    ("source", "name", "labels", "pool", "gib"),
    [
        ("EKS", "m6id.large", NVME, {}, 88),
        ("EKS", "m6id.large", NVME, {"userData": RAID}, 1254),
        ("EKS", "m6i.large", {}, {"userData": RAID}, 88),
        ("GKE", "c3-standard-22-lssd", NVME, {"diskSizeGb": 50}, 1228),
        ("GKE", "a3-highgpu-8g", {}, {}, None),
    ],
)
def test_local_ssds_count_where_the_kubelet_gets_them(source, name, labels, pool, gib):
    assert room(b.sized(name, labels=labels), b.cluster("east", b.choosing(**pool), source=source))[3] == gib


def test_a_pools_disk_comes_before_its_classs():
    of_class = b.inference_class()
    of_class["spec"]["provisioning"]["eks"]["diskSizeGb"] = 500
    sizes = [room(of_class, b.cluster("east", b.pool(**pool)))[3] for pool in ({}, {"diskSizeGb": 50})]
    assert sizes == [448, 43]


def test_huge_pages_come_out_of_memory_unless_an_instance_type_states_both():
    pages = {"hugepages-1Gi": "4Gi", "hugepages-2Mi": "512Mi"}
    assert room(listing(b.choosing()), b.overlay(capacity=pages))[1] == 14162 - 4608
    assert room(listing(b.choosing()), b.instance_type("g6.xlarge", capacity=pages))[1] == 14162 - 4608
    assert room(b.sized(gib=3, **pages), b.cluster("east", b.choosing()))[1] == 3072


def test_daemon_sets_count_once_against_max_pods():
    daemons = [daemon_set(f"agent-{index}") for index in range(5)]
    assert room(listing(b.choosing(kubelet={"maxPods": 20})), daemons)[2] == 15


def test_each_pool_of_one_type_has_its_own_room():
    pools = b.choosing("few", kubelet={"maxPods": 8}, labels={"for": "few"}), b.choosing("many")
    few = b.pods(16, "few", cpu="10m", memory="1Mi", nodeSelector={"for": "few"})
    many = b.pods(16, "many", cpu="10m", memory="1Mi", nodeSelector={"karpenter.sh/nodepool": "many"})
    planned = Planned(b.sized(), b.cluster("east", *pools), few, many)
    assert (len(planned.hosts("name", "few")), len(planned.hosts("name", "many"))) == (2, 1)


def test_no_node_is_bought_for_a_replica_that_its_disk_cannot_hold():
    model = b.deployment(resources={"ephemeral-storage": "150Gi"})
    planned = Planned(b.machine(), b.cluster("east", b.pool(diskSizeGb=100)), model)
    assert (planned.nodes, "ephemeral-storage" in planned.reasons["model"]) == ({}, True)
    assert Planned(b.machine(), b.cluster("east", b.pool(diskSizeGb=200)), model).unplaced == {}


def test_nothing_that_runs_moves_when_its_node_turns_out_to_have_less_memory():
    def east(memory):
        sizes = {"small": (1, memory), "larger": (2, "256Gi")}
        catalogue = {
            name: {"price": str(price), "capacity": {"cpu": 16, "memory": size}}
            for name, (price, size) in sizes.items()
        }
        return b.cluster("east", b.pool(), b.choosing()) | {"status": {"catalogue": catalogue}}

    pods = b.pods(2, memory="29Gi", tolerations=[{"operator": "Exists", "key": GPU}])
    models = (
        b.deployment("shared", replicas=2, resources={"memory": "29Gi"}),
        b.deployment("whole", resources={"memory": "58Gi"}),
    )
    first = Planned(b.inference_class(gpus=2), east("58Gi"), models, pods)
    assert first.types == {"small": 3}
    running = first.then(list(first.bound()), started=True)
    replicas = [with_its_pod(document) for document in running.given.values() if document["kind"] == "ModelReplica"]
    after = running.then(east("57Gi"), replicas, started=True, now=b.NOW + timedelta(days=1))
    for step in after.until_quiet():
        assert (step.seats, step.nodes.keys()) == (running.seats, running.nodes.keys())
        assert (step.plan.written, step.plan.removed, step.plan.nominated["east"]) == ({}, {}, {})


def with_its_pod(replica):
    (node,) = replica["spec"]["engines"][0]["members"][0]["nodes"]
    return replica | {"status": replica["status"] | {"pods": [{"name": "engine", "engine": "main", "node": node}]}}


def arm_and_x86(source):
    types = b.sized("arm", price=0.05, labels={ARCH: "arm64"}), b.sized("x86")
    return [types, b.cluster("east", b.choosing(), source=source)]


@pytest.mark.parametrize(
    ("source", "spec", "expected"),
    [
        ("GKE", {}, "x86"),
        ("GKE", {"tolerations": [{"key": ARCH, "operator": "Equal", "value": "arm64", "effect": "NoSchedule"}]}, "arm"),
        ("GKE", {"nodeSelector": {ARCH: "arm64"}}, "arm"),
        ("GKE", b.on_nodes([(ARCH, "In", ["arm64"])]), "arm"),
        ("GKE", b.on_nodes([(ARCH, "NotIn", ["s390x"])]), "x86"),
        ("EKS", {}, "arm"),
    ],
)
def test_an_arm_node_on_gke_is_bought_only_for_a_pod_that_gets_past_its_taint(source, spec, expected):
    assert Planned(arm_and_x86(source), b.pod(**spec)).types == {expected: 1}


def test_the_arm_taint_is_named_and_stops_no_replica():
    arm = b.inference_class(provider="GKE"), b.instance_type(labels={ARCH: "arm64"})
    pod = b.pod(tolerations=[{"operator": "Exists", "key": GPU}])
    planned = Planned(arm, b.cluster("east", b.pool(), source="GKE"), b.deployment(), pod)
    assert planned.unplaced == {"pod": 1}
    assert f"{ARCH}:NoSchedule" in next(iter(planned.plan.unplaced_pods["east"].values()))


def test_a_pools_own_arm_taint_still_stops_replicas():
    pool = b.pool(taints=[{"key": ARCH, "value": "arm64", "effect": "NoSchedule"}])
    assert Planned(b.machine(labels={ARCH: "arm64"}), b.cluster("east", pool), b.deployment()).unplaced == {"model": 1}


def gpu_pod(name="pod"):
    return b.pod(name, extended={GPU: 1})


def with_daemon_sets(*names):
    return listing(b.choosing(), daemonSets=dict.fromkeys(("kube-system/aws-node", *names), "{}"))


def test_no_gpu_node_is_bought_on_an_eks_cluster_without_a_device_plugin():
    planned = Planned(with_daemon_sets("kube-system/aws-efa-k8s-device-plugin"), gpu_pod())
    assert planned.nodes == {}
    assert "device plugin" in next(iter(planned.plan.unplaced_pods["east"].values()))


@pytest.mark.parametrize(
    "documents",
    [
        [with_daemon_sets("kube-system/nvidia-device-plugin-daemonset")],
        [with_daemon_sets("nvidia/nvdp-nvidia-device-plugin")],
        [with_daemon_sets("gpu-operator/gpu-operator-node-feature-discovery-worker")],
        [with_daemon_sets(), b.overlay(capacity={GPU: 1})],
        [listing(b.choosing())],
    ],
    ids=["static manifest", "chart", "operator", "overlay", "DaemonSets never read"],
)
def test_a_gpu_node_is_bought_where_its_gpus_may_be_advertised(documents):
    assert Planned(documents, gpu_pod()).types == {"g6.xlarge": 1}


def test_a_plugin_of_another_name_is_trusted_until_a_node_lacks_its_gpus():
    running = Planned(listing(b.choosing()), gpu_pod()).then(with_daemon_sets("ours/gpus"), started=True)
    assert running.then(gpu_pod("second")).types == {"g6.xlarge": 2}
    (group,) = running.state()
    lacked = {"unadvertised": {"resources": [GPU], "retryTime": b.stamp(hours=-1)}}
    given_up = running.then(group | {"status": lacked})
    assert given_up.nodes == given_up.then().nodes == {}

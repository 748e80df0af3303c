"""Objects as kubectl saves them from a cluster that Karpenter manages, with defaults."""

from earmark.files.documents import Document
from earmark.files.observed_cluster import ClusterReader
from earmark.savings.estimate import estimate
from earmark.savings.nodes import running_node
from tests import builders as b
from tests.audit.accounts import aws, ec2, odcr

ZONE, CAPACITY_TYPE, GPU = "topology.kubernetes.io/zone", "karpenter.sh/capacity-type", "nvidia.com/gpu"
SIZES = {
    "m5.large": (2, 0, 0.1),
    "m5.xlarge": (4, 0, 0.2),
    "m5.2xlarge": (8, 0, 0.4),
    "m5.4xlarge": (16, 0, 0.8),
    "g5.2xlarge": (8, 1, 1.2),
    "p5.48xlarge": (192, 8, 55),
}
"""Each type's cores, GPUs and price. It has 4 GiB for each core."""


def holds(of):
    cores, gpus, _ = SIZES.get(of, (8, 0, None))
    return {"cpu": str(cores), "memory": f"{4 * cores}Gi", "pods": "110"} | ({GPU: str(gpus)} if gpus else {})


def catalogue(*names, **spec):
    return [b.instance_type(name, SIZES[name][2], capacity=holds(name), **spec) for name in names or SIZES]


def built_in(api_version, kind, name, namespace=None, **body):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {}) | body.pop("metadata", {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | body


def bare_node(name, of="m5.2xlarge", pool="default", zone="us-east-1a", labels=None, ready="True", **more):
    """`labels` that are None are left out."""
    stated = {"node.kubernetes.io/instance-type": of, ZONE: zone, "karpenter.sh/nodepool": pool}
    stated |= {"kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux", CAPACITY_TYPE: "on-demand"} | (labels or {})
    metadata = {"labels": {key: value for key, value in stated.items() if value}} | more.pop("metadata", {})
    status = {"allocatable": holds(of), "capacity": holds(of), "conditions": [{"type": "Ready", "status": ready}]}
    status |= more.pop("status", {})
    spec = {"providerID": f"aws:///{zone}/i-{name}"} | more
    return built_in("v1", "Node", name, metadata=metadata, spec=spec, status=status)


def pod(name, on, cpu=1, gpus=0, owner="ReplicaSet", namespace="team", phase="Running", metadata=None, **spec):
    requests = {"cpu": str(cpu), "memory": "256Mi"} | ({GPU: str(gpus)} if gpus else {})
    app = name.partition("-")[0]
    owners = [{"apiVersion": "apps/v1", "kind": owner, "name": app, "uid": f"uid-{app}"}] if owner else []
    metadata = {"labels": {"app": app}, "ownerReferences": owners} | (metadata or {})
    spec = {"containers": [{"name": "main", "image": "any", "resources": {"requests": requests}}]} | spec
    spec |= {"nodeName": on} if on else {}
    return built_in("v1", "Pod", name, namespace, metadata=metadata, spec=spec, status={"phase": phase})


def agent(on, cpu=0, name="agent", **spec):
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [on]}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    spec = {"affinity": affinity, "tolerations": [{"operator": "Exists"}]} | spec
    return pod(f"{name}-{on}", on, cpu, owner="DaemonSet", namespace="kube-system", **spec)


def node(name, *pods, **options):
    """A Node with its agent, and a pod for each number of cores or each mapping of options."""
    given = [found if isinstance(found, dict) else {"cpu": found} for found in pods]
    running = [pod(f"web-{name}-{index}", name, **found) for index, found in enumerate(given)]
    return [bare_node(name, **options), agent(name), *running]


def gpu_node(name, **options):
    return node(name, {"gpus": 8} | options.pop("pod", {}), **{"of": "p5.48xlarge"} | options)


def node_pool(name="default", capacity=("reserved", "on-demand"), requirements=(), taints=(), **spec):
    needs = [(CAPACITY_TYPE, "In", list(capacity)), *requirements]
    template = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
        "requirements": [{"key": key, "operator": operator, "values": values} for key, operator, values in needs],
        "taints": list(taints),
    }
    return built_in("karpenter.sh/v1", "NodePool", name, spec={"template": {"spec": template}} | spec)


def budget(allowed, app="web"):
    spec, status = {"selector": {"matchLabels": {"app": app}}}, {"disruptionsAllowed": allowed}
    return built_in("policy/v1", "PodDisruptionBudget", app, "team", spec=spec, status=status)


def reserved(free=1, total=1, instances=(), **fields):
    """The account's two lists, with one targeted reservation of p5.48xlarge."""
    return aws([odcr("cr-1", free, total, **{"InstanceMatchCriteria": "targeted"} | fields)], list(instances))


def instance(name, inside=None):
    return ec2(f"i-{name}", "none", **({"CapacityReservationId": inside} if inside else {}))


def estimated(*objects, prices=None):
    reader = ClusterReader(Document("saved.json", found) for found in b.flattened(objects))
    assert reader.errors == []
    cluster = reader.cluster()
    cluster.account, cluster.prices = reader.account_at(b.NOW), prices or {}
    return estimate(cluster, [running_node(where, found) for _, where, found in cluster.all_of("Node")], b.NOW)


def costs(*objects, **options):
    report = estimated(*objects, **options)
    return report["currentHourlyCost"], report["plannedHourlyCost"]

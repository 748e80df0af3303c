"""The instance types of an estimate: the prices that were given, and the sizes that the cluster's Nodes show."""

import re
from collections import Counter
from collections.abc import Iterable

from earmark.api import labels, quantity
from earmark.api.instance_type import InstanceType, InstanceTypeSpec, price_text
from earmark.planner.supply.machines import PODS
from earmark.savings.cluster import ObservedCluster, unstored
from earmark.savings.nodes import RunningNode

_UNLISTED = InstanceTypeSpec()
_SIZE = {"cpu", "memory"}
_STORAGE = "ephemeral-storage"
_KUBELET_MAX_PODS = 110
_ARM_NAME = re.compile(r"([a-z]+\d+g[a-z]*(-flex)?|a1)\..*|([tcn]\da|a4x)-.*")
_TYPE_LABELS = (
    labels.ARCH,
    labels.INSTANCE_FACT,
    labels.GKE_ACCELERATOR,
    "cloud.google.com/gke-gpu",
    "cloud.google.com/machine-family",
    "nvidia.com/",
    "feature.node.kubernetes.io/",
)
"""The prefixes of the labels that follow from a node's machine."""


def is_of_type(label: str) -> bool:
    """Return whether a label follows from a node's machine, whatever its pool."""
    return label.startswith(_TYPE_LABELS)


def common_labels(nodes: list[RunningNode]) -> dict[str, str]:
    """Return the labels that all of the nodes have with one value."""
    return dict(sorted(set.intersection(*(set(node.labels.items()) for node in nodes)))) if nodes else {}


def is_sized(instance_type: InstanceType) -> bool:
    """Return whether its size is known. The planner sets no limit on a resource that is not stated."""
    return instance_type.spec.capacity.keys() >= _SIZE


def instance_types(cluster: ObservedCluster, nodes: list[RunningNode]) -> dict[str, InstanceType]:
    """Return every type that is declared, priced or running. Its Nodes stand in for a size that nobody has stated.

    A stated size is left for the planner to correct, which it does pool by pool.
    """
    given, prices = {declared.name: declared for declared in cluster.instance_types}, cluster.prices
    running: dict[str, list[RunningNode]] = {}
    for node in nodes:
        if node.instance_type and node.takes_pods:
            running.setdefault(node.instance_type, []).append(node)
    assumed: dict[str, int | str] = {PODS: _KUBELET_MAX_PODS}
    if disks := [disk for node in nodes if node.takes_pods and (disk := node.registered.allocatable.get(_STORAGE))]:
        assumed[_STORAGE] = min(disks) // 1000
    types = {}
    for name in sorted({*cluster.catalogue, *given, *prices, *running}):
        stated, peers = given.get(name), running.get(name, [])
        spec = (stated.spec if stated else _UNLISTED).over(cluster.catalogue.get(name, _UNLISTED))
        seen = {key: value for key, value in common_labels(peers).items() if is_of_type(key)}
        by_name = {labels.ARCH: "arm64"} if _ARM_NAME.fullmatch(name) else {}
        held = _least_allocatable(peers)
        if spec.capacity.keys() >= _SIZE:
            held = {resource: amount for resource, amount in held.items() if resource in (PODS, _STORAGE)}
        update = {
            "capacity": assumed | held | spec.capacity,
            "labels": by_name | spec.labels | _size_labels(peers, spec) | seen,
            "price": price_text(prices[name]) if name in prices else spec.price,
        }
        # The planner lets overlays change only what counts as the cloud's own entry.
        is_clouds = labels.FROM_CATALOGUE in stated.metadata.annotations if stated else name in cluster.catalogue
        annotations = {labels.FROM_CATALOGUE: "true"} if is_clouds and name not in prices else {}
        types[name] = unstored(InstanceType, name, annotations, spec=spec.model_copy(update=update))
    return types


def _least_allocatable(nodes: list[RunningNode]) -> dict[str, int | str]:
    """Return the least of each resource on the nodes. One that most of them lack is left out."""
    amounts = [(name, amount) for node in nodes for name, amount in node.registered.allocatable.items() if amount]
    counts, least = Counter(name for name, _ in amounts), dict(sorted(amounts, reverse=True))
    return {
        name: f"{amount}m" if amount % 1000 else amount // 1000
        for name, amount in least.items()
        if 2 * counts[name] >= len(nodes)
    }


def _size_labels(nodes: list[RunningNode], spec: InstanceTypeSpec) -> dict[str, str]:
    """Return the label for the machine's cores if nothing else has it, since allocatable is short of the whole."""
    key, millicores = labels.INSTANCE_FACT + "cpu", max((node.capacity.get("cpu", 0) for node in nodes), default=0)
    return {key: str(-(-millicores // 1000))} if millicores and key not in spec.labels else {}


def whole_capacity(spec: InstanceTypeSpec, nodes: Iterable[RunningNode]) -> dict[str, int]:
    """Return what a new node counts against a NodePool's limits, in thousandths. `nodes` are of the same type."""
    amounts = {name: quantity.millis(amount) for name, amount in spec.capacity.items()}
    for name, unit in (("cpu", 1), ("memory", 2**20)):
        if (fact := spec.labels.get(labels.INSTANCE_FACT + name, "")).isdecimal():
            amounts[name] = max(amounts.get(name, 0), 1000 * unit * int(fact))
    return amounts | next((node.capacity for node in nodes if node.takes_pods), {})

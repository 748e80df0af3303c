"""The pools within which an estimate plans: Karpenter's NodePools, or else the node groups that the Nodes show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.instance_type import InstanceType, NodeOverlay
from earmark.api.kinds import parse
from earmark.api.node_marks import name_facts
from earmark.api.node_pool import MAX_POOL_NODES, CapacityType, NodePool, Requirement, ReservationSelectorTerm
from earmark.karpenter.convert import KINDS, Conversion, convert
from earmark.karpenter.fields import Field, Outcome
from earmark.karpenter.requirements import NODE_CLASS, allows, read_needs
from earmark.planner.supply.reservations import is_selected
from earmark.savings.cluster import ObservedCluster
from earmark.savings.instance_types import common_labels, is_of_type, is_sized
from earmark.savings.nodes import KeptReason, RunningNode

_GROUP_KEYS = (
    labels.NODE_POOL,
    labels.EKS_NODE_GROUP,
    "alpha.eksctl.io/nodegroup-name",
    labels.GKE_NODE_POOL,
    "kops.k8s.io/instancegroup",
    "kubernetes.azure.com/agentpool",
)
_OF_ONE_NODE = (
    *("kubernetes.io/hostname", "node.kubernetes.io/instance-type", "beta.kubernetes.io/"),
    *("topology.", "failure-domain.", "karpenter.k8s.aws/capacity-reservation-", "cloud.google.com/reservation-"),
)
"""The prefixes of the labels that another node of the same group need not have."""
_EVERY_RESERVATION = [
    ReservationSelectorTerm(instance_match_criteria="open"),
    ReservationSelectorTerm(instance_match_criteria="targeted"),
]
_REQUIREMENTS = "spec.template.spec.requirements"


@dataclass(eq=False)
class ObservedPool:
    """A NodePool or a node group, with its nodes."""

    spec: NodePool
    nodes: list[RunningNode]
    limits: dict[str, int] = field(default_factory=dict)
    """In thousandths, by resource or `nodes`."""
    is_karpenters: bool = False
    allows_reserved: bool = True
    consolidates: bool = True
    """Its own autoscaler would move running pods to save money."""

    @property
    def name(self) -> str:
        return self.spec.name

    def for_planner(self, unsized: list[str], zones: list[str]) -> NodePool:
        """Return the pool to plan with. Wherever it may rent on demand, it may use any reservation that suits it.

        `zones` are for a pool that does not say where it has subnets. The search applies the limits.
        """
        spec, capacity_types = self.spec, self.spec.allowed_capacity_types
        is_reservable = capacity_types != ["spot"]
        sized = [_requirement(labels.INSTANCE_TYPE, "NotIn", unsized)] if unsized else []
        update = {
            "requirements": [*(spec.requirements or ()), *sized],
            "zones": spec.zones or zones,
            "capacity_types": sorted({*capacity_types, "reserved"}) if is_reservable else capacity_types,
            "reservation_selector_terms": _EVERY_RESERVATION if is_reservable else None,
            "min_node_count": 0,
            "max_node_count": MAX_POOL_NODES,
        }
        return spec.model_copy(update=update)

    def change_to_use(self, reservation: CapacityReservation) -> str | None:
        """Say what keeps the pool's own autoscaler out of a reservation, or return None if nothing is known to."""
        if not self.is_karpenters:
            return f"Give node group {self.name} a twin that launches into it."
        if not self.allows_reserved:
            return f"Allow capacity type reserved in NodePool {self.name}, and select it in the EC2NodeClass."
        if not any(is_selected(reservation, term) for term in self.spec.reservation_selector_terms or ()):
            return f"Select it in the EC2NodeClass of NodePool {self.name}."
        return None


class Pools:
    """A cluster's pools. Making this sets aside the nodes that are in none, and keeps those that theirs protects."""

    def __init__(self, cluster: ObservedCluster, nodes: list[RunningNode], types: Mapping[str, InstanceType]) -> None:
        self.unread: list[str] = []
        documents = [document for kind in KINDS for _, _, document in cluster.all_of(kind)]
        as_nodes = [{"apiVersion": "v1", "kind": "Node", "metadata": {"labels": node.labels}} for node in nodes]
        conversion = convert([*documents, *as_nodes], keep_names=True)
        self.overlays = [parse(NodeOverlay, overlay) for overlay in conversion.overlays]
        invalid = (note for note in conversion.notes if note.outcome is Outcome.INVALID)
        self.unread += [f"{note.object}: {note.path}: {note.why}." for note in invalid]
        node_pools = {name: document for (_, _, name), _, document in cluster.all_of("NodePool")}
        if node_pools:
            pools = self._of_karpenter(node_pools, conversion, nodes)
        else:
            pools = _of_node_groups(nodes, types)
            if any(labels.NODE_POOL in node.labels for node in nodes):
                self.unread.append("Karpenter's NodePools are not in the input, so their rules and limits are unknown.")
        self.by_name = {pool.name: pool for pool in pools}
        self.of_node = {node: pool for pool in pools for node in pool.nodes}

    def _of_karpenter(
        self, node_pools: dict[str, Json], conversion: Conversion, nodes: list[RunningNode]
    ) -> list[ObservedPool]:
        members: dict[str, list[RunningNode]] = {name: [] for name in conversion.pools}
        reasons = {note.object: note.why for note in conversion.notes}
        for node in nodes:
            if (name := node.labels.get(labels.NODE_POOL)) in members:
                members[name].append(node)
            elif name is None:
                node.set_aside(KeptReason.NOT_IN_A_POOL, "it is not Karpenter's")
            else:
                why = reasons.get(f"NodePool/{name}", "it is not in the input")
                node.set_aside(KeptReason.UNSUPPORTED, f"NodePool {name} was not read: {why}")
        pools = []
        for name, converted in conversion.pools.items():
            # Pods select it by its own name, whether or not a pool of Earmark's could have that.
            pool = ObservedPool(parse(NodePool, converted).model_copy(update={"name": name}), members[name])
            spec = Field.of_object(node_pools[name], [])["spec"]
            _apply_rules(pool, spec)
            _restore_labels(pool, spec)
            if dropped := _dropped_requirement(name, conversion):
                self.unread.append(f"NodePool/{name}: {dropped}: not modelled, so it gets no other type or zone.")
                pool.spec = _confined_to_own(pool)
            pools.append(pool)
        return pools


def _requirement(key: str, operator: Literal["In", "NotIn"], values: Iterable[str]) -> Requirement:
    return Requirement.model_construct(key=key, operator=operator, values=sorted(set(values)))


def _apply_rules(pool: ObservedPool, spec: Field) -> None:
    """Read what a converted pool leaves out. The conversion has checked these fields."""
    disruption = spec["disruption"]
    pool.is_karpenters = True
    pool.allows_reserved = allows(
        read_needs(spec["template"]["spec"]["requirements"]), labels.CAPACITY_TYPE, "reserved"
    )
    pool.consolidates = disruption["consolidationPolicy"].text() != "WhenEmpty"
    if spec["replicas"]:
        for node in pool.nodes:
            node.set_aside(KeptReason.DO_NOT_DISRUPT, f"NodePool {pool.name} has a fixed size")
        pool.limits = {"nodes": 0}
        return
    pool.limits = {name: limit.amount() for name, limit in spec["limits"].entries().items()}
    is_never = disruption["consolidateAfter"].text() == "Never"
    banned = {"Empty", "Underutilized"} if is_never else set()
    for budget in disruption["budgets"].items():
        if budget["nodes"].text() in ("0", "0%") and not budget["schedule"]:
            banned |= {reason.text() for reason in budget["reasons"].items()} or {"Empty", "Underutilized"}
    for node in pool.nodes:
        if ("Underutilized" if node.has_work else "Empty") in banned:
            rule = "consolidateAfter: Never" if is_never else "a disruption budget of 0"
            node.keep(KeptReason.DISRUPTION_BUDGET, f"NodePool {pool.name} has {rule}")


def _restore_labels(pool: ObservedPool, spec: Field) -> None:
    """Add the labels that Karpenter gives the pool's nodes, and that a pool of Earmark's may not have."""
    keys = {NODE_CLASS, *spec["template"]["metadata"]["labels"].entries()}
    own = {key: value for key, value in _labels_of_group(pool.nodes).items() if key in keys}
    pool.spec = pool.spec.model_copy(update={"labels": own | pool.spec.labels})


def _labels_of_group(nodes: list[RunningNode]) -> dict[str, str]:
    """Return the labels that another node of the same group would have, whatever its type and place."""
    return {
        key: value
        for key, value in common_labels(nodes).items()
        if not (is_of_type(key) or key.startswith(_OF_ONE_NODE) or value == nodes[0].name)
    }


def _dropped_requirement(name: str, conversion: Conversion) -> str | None:
    """Return the path of a requirement without which the pool allows more than its NodePool does."""
    dropped = (
        note.path
        for note in conversion.notes
        if (note.object, note.outcome) == (f"NodePool/{name}", Outcome.NOT_CARRIED)
        if note.path.startswith(_REQUIREMENTS) and note.path.endswith("]")
    )
    return next(dropped, None)


def _confined_to_own(pool: ObservedPool) -> NodePool:
    own = [
        _requirement(labels.INSTANCE_TYPE, "In", filter(None, (node.instance_type for node in pool.nodes))),
        _requirement(labels.ZONE, "In", filter(None, (node.zone for node in pool.nodes))),
    ]
    return pool.spec.model_copy(update={"requirements": [*(pool.spec.requirements or ()), *own]})


def _family(instance_type: str | None) -> str:
    return str(name_facts(instance_type or "")["family"])


def _of_node_groups(nodes: list[RunningNode], types: Mapping[str, InstanceType]) -> list[ObservedPool]:
    """Return a pool for each node group. It may have other sizes of the families that it runs, and no other family."""
    groups: dict[str, list[RunningNode]] = {}
    for node in nodes:
        if node.takes_pods:
            name = next(filter(None, map(node.labels.get, _GROUP_KEYS)), _family(node.instance_type))
            groups.setdefault(name, []).append(node)
    return [_of_node_group(name, members, types) for name, members in sorted(groups.items())]


def _of_node_group(name: str, nodes: list[RunningNode], types: Mapping[str, InstanceType]) -> ObservedPool:
    families = {_family(node.instance_type) for node in nodes}
    sizes = [found.name for found in types.values() if is_sized(found) and _family(found.name) in families]
    taints = {(taint.key, taint.effect): taint for node in nodes for taint in node.registered.taints}
    capacity_types: set[CapacityType] = {node.rented_as for node in nodes}
    spec = NodePool.model_construct(
        name=name,
        requirements=[_requirement(labels.INSTANCE_TYPE, "In", sizes)],
        capacity_types=sorted(capacity_types),
        labels=_labels_of_group(nodes),
        taints=[taint for _, taint in sorted(taints.items())],
    )
    return ObservedPool(spec, nodes)

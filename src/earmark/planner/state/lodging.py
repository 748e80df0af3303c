"""Which ordinary pods are on which of one cluster's nodes, or are meant for it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import add, sub

from earmark.api import labels
from earmark.planner.demand.cluster_pods import ClusterPods, Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.shapes import PodShape
from earmark.planner.scheduling.pods.filling import Host
from earmark.planner.scheduling.pods.topology import SelectorIndex
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.group import Group
from earmark.planner.supply.machines import PODS, Amounts, Size, demand_of, is_extended
from earmark.planner.supply.sites import NodeTraits, Sites


class Lodging:
    def __init__(
        self, state: FleetState, cluster: str, groups: list[Group], cluster_pods: ClusterPods, now: datetime
    ) -> None:
        """Charges the bound pods to the groups, which must be done before the ledger is started."""
        self.state, self.cluster, self.cluster_pods = state, cluster, cluster_pods
        self.on: dict[str, tuple[Pod, ...]] = {}
        self.groups: dict[str, Group] = {}
        self.node_names: dict[str, str] = {}
        self.dropped: list[str] = []
        """Nodes that an earlier plan gave up, and that pods still run on."""
        self.unseen: set[str] = set()
        """Nodes that are known to run pods of which the plan was not told."""
        self.unadvertised: dict[str, int] = {}
        """Resources that a node failed to advertise, each with the offerings that may still be trusted for it."""
        self._bound: dict[str | None, list[Pod]] = {}
        for pod in cluster_pods.pods:
            self._bound.setdefault(pod.node_name, []).append(pod)
        self.pending = sorted(self._bound.pop(None, []), key=lambda each: each.key)
        self.everyone = {each.needs for each in cluster_pods.pods}
        for group in groups:
            self._charge(group, is_told=bool(cluster_pods.nodes))
        stored = [(group, group.stored) for group in groups if group.stored]
        for name in {name for _, each in stored for name in each.unadvertised(now)}:
            working = (g for g, e in stored if e.status.ready and name not in e.unadvertised(now))
            self.unadvertised[name] = sum(each.offering.bit for each in working if each.offering)

    def _charge(self, group: Group, *, is_told: bool) -> None:
        launched = {each.name: each for each in group.stored.status.nodes} if group.stored else {}
        for node in dict.fromkeys([*group.free, *launched]):
            status = launched.get(node)
            self.node_names[node] = status.node_name if status else node
            if pods := self._bound.pop(self.node_names[node], None):
                self.dropped += [] if node in group.free else [node]
                self.on[node], self.groups[node] = tuple(sorted(pods, key=lambda each: each.key)), group
                group.free[node] = tuple(map(sub, group.free.get(node, group.machine.capacity), _held(group, pods)))
            elif status and status.has_pods and not is_told and node in group.free:
                self.unseen.add(node)
                group.free[node] = tuple(map(sub, group.free[node], group.machine.held_by(PodShape(()))))

    def put(self, group: Group, node: str, pods: list[Pod]) -> None:
        """The node may be new."""
        self.state.adjust(group, node, tuple(-each for each in _held(group, pods)))
        self.on[node], self.groups[node] = (*self.on.get(node, ()), *pods), group

    def clear(self, node: str) -> tuple[Pod, ...]:
        """Gives up a node that holds nothing but its pods."""
        self.state.drop(self.groups[node], node)
        return self.on.pop(node)

    def holds_only_pods(self, node: str) -> bool:
        group = self.groups[node]
        return tuple(map(add, group.free[node], _held(group, self.on[node]))) == group.machine.capacity

    def open_nodes(self) -> list[tuple[Group, str]]:
        """What is paid for comes first, and then the fullest."""
        found = []
        for group in self.state.groups.values():
            if (
                group.cluster == self.cluster
                and group.offering
                and (group.offering.bit & self.state.open or group.lapsed)
            ):
                for node in group.free:
                    live = self.cluster_pods.nodes.get(self.node_names.get(node, ""))
                    if node not in group.doors and node not in self.unseen and not (live and live.is_cordoned):
                        found.append((group, node))
        return sorted(found, key=lambda each: (each[0].is_rented(each[1]), -len(self.on.get(each[1], ())), each[1]))

    def traits(self, group: Group, node: str) -> NodeTraits:
        """A launched node is judged as it is, and the rest as they were asked for."""
        assert group.offering
        planned = group.offering.traits
        if live := self.cluster_pods.nodes.get(self.node_names.get(node, "")):
            return NodeTraits(group.offering.listed.spec.labels | live.labels, live.taints, planned.namespaces)
        if group.lapsed:
            marks = {key: value for key, value in planned.labels.items() if key not in labels.OF_RESERVATION}
            return planned._replace(labels=marks | {labels.CAPACITY_TYPE: "on-demand"})
        return planned

    def room(self, group: Group, node: str, dimensions: tuple[str, ...]) -> Size:
        room = group.machine.room(group.free[node], dimensions)
        if (live := self.cluster_pods.nodes.get(self.node_names.get(node, ""))) is None or not group.offering:
            return room
        used = Counter(group.offering.overhead)
        for pod in self.on.get(node, ()):
            used.update(demand_of(pod.needs.shape))

        def real(name: str, planned: int) -> int:
            has = live.allocatable.get(name, 0) // (1000 if name == PODS else 1)
            if has or name in self.unadvertised:
                return max(0, has - used[name] if is_extended(name) and not planned else min(planned, has - used[name]))
            return planned  # A device plugin may be starting.

        return tuple(map(real, dimensions, room))

    def host(self, node: str, selectors: SelectorIndex) -> Host:
        host = Host()
        for needs, count in Counter(each.needs for each in self.on.get(node, ())).items() if selectors.keys else ():
            host.add(selectors.covering(needs, labels.HOSTNAME), selectors.host_caps(needs), count)
        return host

    def by_zone(self) -> Iterator[tuple[str, PodNeeds, int]]:
        def zone_of(node_name: str | None) -> str | None:
            live = self.cluster_pods.nodes.get(node_name or "")
            return live.labels.get(labels.ZONE) if live else None

        places = [(zone_of(name), pods) for name, pods in self._bound.items()]
        for node, own in self.on.items():
            offering = self.groups[node].offering
            places.append((zone_of(self.node_names.get(node)) or (offering.zone if offering else None), list(own)))
        counts = Counter((zone, pod.needs) for zone, pods in places if zone for pod in pods)
        return ((zone, needs, count) for (zone, needs), count in counts.items())

    def every_node(self) -> Sites:
        """Others' too, whose zones the scheduler counts when it spreads."""
        return Sites(
            {1 << bit: NodeTraits(each.labels, ()) for bit, each in enumerate(self.cluster_pods.nodes.values())}
        )

    def nominations(self) -> Iterator[tuple[Pod, str]]:
        for node, pods in self.on.items():
            yield from ((each, node) for each in pods if each.node_name != self.node_names.get(node, node))


def _held(group: Group, pods: Iterable[Pod]) -> Amounts:
    total = (0,) * len(group.machine.capacity)
    for needs, count in Counter(each.needs for each in pods).items():
        total = tuple(sum_ + count * each for sum_, each in zip(total, group.machine.held_by(needs.shape), strict=True))
    return total

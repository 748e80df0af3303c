"""One cluster's ordinary pods through a plan: seat those that wait, empty the nodes that must go, and repack."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from earmark.api import labels
from earmark.matching.requirements import selects
from earmark.planner.demand.cluster_pods import Pod, sharing_claims
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.scheduling.pods.packer import Packer, offering_index_for
from earmark.planner.settings import Settings
from earmark.planner.state.group import Group, NodePhase
from earmark.planner.state.lodging import Lodging

_SINGLE_TRIALS = 20
_MERGED = (6, 4, 3, 2)
_ROUNDS = 20
_SLACK = 1e-6
_SHARED_CLAIM = "Unsupported: the planner cannot model a ResourceClaim that several pods share"


class PodScheduler:
    def __init__(self, lodging: Lodging, settings: Settings, now: datetime) -> None:
        self.lodging, self._state, self._settings, self._now = lodging, lodging.state, settings, now
        cluster = self._state.supply.clusters.get(lodging.cluster)
        self._is_managed = cluster is not None and cluster.spec.cluster.cloud is not None
        self.unplaced: dict[Pod, str] = {}
        self._waiting: list[Pod] = []
        self._no_zone: set[Pod] = set()
        self._disrupted: Counter[int] = Counter()
        shared = sharing_claims(lodging.cluster_pods.pods)
        refusal = "Its cluster is not an EKS or GKE InferenceCluster, so Earmark adds no nodes to it"
        for pod in lodging.pending:
            problem = (not self._is_managed and refusal) or pod.needs.problem or (pod in shared and _SHARED_CLAIM)
            if not problem:
                self._waiting.append(pod)
            elif pod.is_urgent:
                self.unplaced[pod] = f"{problem}."

    def seat_on_running_nodes(self) -> None:
        """Before idle nodes are given up, since some were launched for these very pods."""
        lodging = self.lodging
        for node in lodging.dropped:
            self._state.set_door(lodging.groups[node], node, NodePhase.LEAVING)
        self._waiting = self._seat_as_before(self._waiting)
        self._waiting = self._pack(self._waiting, "room")
        for node in lodging.dropped if self._is_managed else ():
            self._vacate([node], forced=True, how="room")

    def _seat_as_before(self, pods: Iterable[Pod]) -> list[Pod]:
        """Returns the rest. A pod's zone depends on where the scheduler has since put its peers, so is dealt again."""
        nominated, by_node = self.lodging.cluster_pods.nominated, dict[str | None, list[Pod]]()
        for pod in pods:
            is_zonal = any(each.key == labels.ZONE for each in pod.needs.limits)
            by_node.setdefault(None if is_zonal else nominated.get(pod.key), []).append(pod)
        for group, node in self.lodging.open_nodes() if by_node.keys() - {None} else ():
            if node in by_node:
                packer = Packer(self.lodging, by_node[node], [(group, node)])
                packer.use_room()
                by_node[node] = packer.left
        return sorted(itertools.chain(*by_node.values()), key=lambda each: each.key)

    def _pack(self, pods: list[Pod], how: str) -> list[Pod]:
        """Into `room` that exists; or with new nodes too, `cheapest` or all on `one`. Returns those that are left."""
        left: list[Pod] = []
        for _, tier in itertools.groupby(sorted(pods, key=lambda e: -e.needs.priority), key=lambda e: e.needs.priority):
            if (nodes := self.lodging.open_nodes()) or how != "room":
                packer = Packer(self.lodging, list(tier), nodes)
                packer.use_room()
                if how != "room":
                    packer.use_slots()
                    packer.rent_one() if how == "one" else packer.rent()
                    self._no_zone.update(packer.no_zone)
                tier = iter(packer.left)
            left += tier
        return sorted(left, key=lambda each: each.key)

    def finish(self, *, save: bool) -> None:
        lodging = self.lodging
        if not (self._is_managed and (self._waiting or lodging.on)):
            return
        left = self._pack([each for each in self._waiting if each.is_urgent], "cheapest")
        for node, group in sorted(lodging.groups.items()):
            if node in lodging.on and not group.frozen and (group.draining or node in group.doors):
                is_forced = bool(group.draining) or group.doors[node] is NodePhase.SHUT
                if lodging.holds_only_pods(node) and (is_forced or self._may_go(node)):
                    self._vacate([node], forced=True)
        for _ in range(_ROUNDS):
            if not self._repack(save=save and self._settings.budget > 0):
                break
        known: dict[tuple[PodNeeds, bool], str] = {}
        for pod in left:
            if (key := (pod.needs, pod in self._no_zone)) not in known:
                known[key] = self._why_unplaced(*key)
            self.unplaced[pod] = known[key]

    def _vacate(self, nodes: list[str], *, forced: bool = False, how: str = "cheapest") -> bool:
        """Gives the nodes up if all their pods have somewhere else, and that saves money or is not a choice."""
        lodging, state = self.lodging, self._state
        if forced and how == "room" and not (lodging.holds_only_pods(nodes[0]) and self._may_go(nodes[0], again=True)):
            return False
        mark, on, before = state.mark(), dict(lodging.on), state.final_cost()
        groups = [lodging.groups[each] for each in nodes]
        running = [each for each in nodes if any(pod.node_name for pod in lodging.on[each])]
        for node in running:  # Its name must not be given to the node that replaces it.
            state.set_door(lodging.groups[node], node, NodePhase.LEAVING)
        pods = self._seat_as_before(pod for each in nodes for pod in lodging.clear(each))
        left = self._pack([each for each in pods if each.is_urgent], how)
        self._pack([each for each in pods if not each.is_urgent], "room")
        freed, saving = sum(each.cost for each in groups), before - state.final_cost()
        least = max(self._settings.min_saving, 0.05 * freed) if running else 0
        is_known = all(each.is_priced for each in groups) or saving > freed - _SLACK
        if not left and (forced or (is_known and saving > _SLACK and saving >= least - _SLACK)):
            self._disrupted.update(index for each in running for index in self._budgets_over(on[each]))
            return True
        state.undo(mark)
        lodging.on = on
        return False

    def _budgets_over(self, pods: Iterable[Pod]) -> set[int]:
        budgets, alike = self.lodging.cluster_pods.budgets, {each.needs for each in pods if each.node_name}
        return {
            index
            for index, budget in enumerate(budgets)
            for each in alike
            if budget.namespace == each.rules.namespace and selects(budget.selector, each.labels)
        }

    def _may_go(self, node: str, *, again: bool = False) -> bool:
        lodging = self.lodging
        live = lodging.cluster_pods.nodes.get(lodging.node_names.get(node, ""))
        if again and lodging.groups[node].draining:
            return True
        bound = (each for each in lodging.on[node] if each.node_name and each.is_urgent)
        return not (live and live.do_not_disrupt) and all(each.is_evictable for each in bound)

    def _candidates(self, *, save: bool) -> Iterator[tuple[float, str]]:
        """Rented nodes, each with what it wastes. One that is only planned can be changed at no cost to anyone."""
        lodging, settled = self.lodging, self._now - self._settings.settling_time
        what_if, offering_index = self._state.supply.what_if, offering_index_for(lodging, list(lodging.everyone))
        leaving = sum(NodePhase.LEAVING in each.doors.values() for each in set(lodging.groups.values())) and not what_if
        values = {each: offering_index.value(offering_index.size_of(each)) for each in lodging.everyone}
        for node, pods in lodging.on.items():
            group = lodging.groups[node]
            if group.frozen or node in group.doors or not group.is_rented(node):
                continue
            if group.stored and node in group.stored.spec.nodes:
                is_quiet = what_if or all(
                    e.node_name and e.is_urgent and (e.bound_since or settled) <= settled for e in pods
                )
                allowed = (
                    lodging.cluster_pods.budgets[i].allowed > self._disrupted[i] for i in self._budgets_over(pods)
                )
                if not (save and not leaving and is_quiet and self._may_go(node) and all(allowed)):
                    continue
            yield group.cost - sum(values[each.needs] for each in pods), node

    def _repack(self, *, save: bool) -> bool:
        """Returns whether it found a saving."""
        state, lodging = self._state, self.lodging
        ranked = [node for _, node in sorted(self._candidates(save=save), key=lambda each: (-each[0], each[1]))]
        reserved = state.supply.by_capacity_type.get("reserved", 0) & state.supply.by_cluster.get(lodging.cluster, 0)
        running = [each for each in ranked if each in lodging.node_names]
        nodes = list(
            itertools.islice(filter(lodging.holds_only_pods, ranked), _SINGLE_TRIALS if running else _MERGED[0])
        )
        if reserved & (state.growable | state.occupied):  # Even a full node is worth moving there.
            kinds = {(lodging.groups[each], lodging.on[each][0].needs): each for each in running if each not in nodes}
            nodes += itertools.islice(filter(lodging.holds_only_pods, kinds.values()), _SINGLE_TRIALS)
        trials = [([each], "cheapest") for each in nodes if running or each == nodes[0]]
        trials += [(nodes[:count], "one") for count in _MERGED if count <= len(nodes)]
        return any(self._vacate(chosen, how=how) for chosen, how in trials)

    def _why_unplaced(self, needs: PodNeeds, has_no_zone: bool) -> str:
        state, offering_index = self._state, offering_index_for(self.lodging, [needs])
        untrusted = [
            (~trusted, Refusal("resource not advertised", f"a node that was promised {name} never had it"))
            for name, trusted in self.lodging.unadvertised.items()
            if name in dict(needs.shape.resources)
        ]
        zoneless = offering_index.sites.index.by_value(labels.ZONE).get(None, 0) if has_no_zone else 0
        apart = [
            (zoneless, Refusal("zone unknown", "the pool lists no zones")),
            (state.growable, Refusal("zone ruled out by anti-affinity or spread")),
        ]
        found, remaining = list[tuple[Refusal, int]](), offering_index.everything
        for mask, refusal in (*offering_index.refusals(needs), *untrusted, *state.closures(), *apart):
            if mask & remaining:
                found.append((refusal, (mask & remaining).bit_count()))
                remaining &= ~mask
        found += [(state.why_no_room(each, 1), 1) for each in state.supply.among(remaining)]
        pools = (each for each in state.supply.pools.values() if each.cluster.name == self.lodging.cluster)
        found += [(each.refusal, 1) for each in pools if not each.offerings]
        if not found:
            return f"No node for it: cluster {self.lodging.cluster} has no node pool."
        return f"No node for it in {plural(sum(count for _, count in found), 'offering')}: {counted(found)}."


def groups_by_cluster(groups: Iterable[Group]) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for each in groups:
        found.setdefault(each.cluster, []).append(each)
    return found

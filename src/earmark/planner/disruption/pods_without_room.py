"""Finds the ordinary pods that may need room made for them: those that ask for devices and cannot be rented."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.allowance import Allowance
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.under_quotas import allowance_for_move
from earmark.planner.state.look_ahead import open_after
from earmark.planner.state.node import Node
from earmark.planner.supply.machines import is_gpu_resource
from earmark.planner.supply.quotas import Quota


class PodWithoutRoom(NamedTuple):
    """A pod as an engine of one pod. Its affinity and spread are left for the pod scheduler to check."""

    engine: EngineShape
    offerings: int
    """Those that it may use when it needs them."""
    needed_in: timedelta
    leaves: Node | None
    """Its node in an ending reservation. None if it is pending."""


def pods_without_room(simulator: Simulator, handover_lead: timedelta) -> Iterator[PodWithoutRoom]:
    """Yield the pods whose drain window is open or opens within the handover's lead, and then the pending ones."""
    state, calendar, lead = simulator.state, simulator.calendar, simulator.settings.drain_lead
    managed = {cluster: scheduler for cluster, scheduler in simulator.schedulers.items() if scheduler.is_managed}
    for offering in state.supply.among(calendar.reclaimed_within(lead + handover_lead) & state.occupied):
        opens_in = max(timedelta(0), calendar.reclaimed_in[offering.reservation_id or ""] - lead)
        open_then = open_after(state, calendar, opens_in) & ~calendar.reclaimed_within(opens_in + lead)
        for node in state.group(offering).nodes.values() if offering.cluster in managed else ():
            for engine, usable, _ in _unrentable(managed[offering.cluster].nodes, node.pods, open_then):
                yield PodWithoutRoom(engine, usable, opens_in, node)
    for scheduler in managed.values():
        pending = list(_unrentable(scheduler.nodes, scheduler.waiting, state.open))
        claims = list(simulator.rollout.look_ahead.without_spare_nodes(len(pending))) if pending else []
        for engine, usable, priority in pending:
            kept = {claim.offering.reservation_id for claim in claims if claim.demand.priority > priority}
            if usable := usable & ~sum(state.supply.by_reservation[place] for place in kept):
                yield PodWithoutRoom(engine, usable, timedelta(0), None)


def _unrentable(
    cluster: ClusterNodes, pods: Iterable[Pod], open_offerings: int
) -> Iterator[tuple[EngineShape, int, int]]:
    """Yield the shape, the usable offerings and the priority of each such pod that its quota allows, largest first.

    No room is made for backfill, since a model would evict it again.
    """
    state, pods = cluster.state, [pod for pod in pods if pod.is_urgent]
    counts = Counter(pod.needs for pod in pods)
    kinds = [
        needs
        for needs in counts
        if needs.shape.requests or any(is_gpu_resource(name) for name, _ in needs.shape.resources)
    ]
    if not kinds:
        return
    one_of_each, index = {pod.needs: pod for pod in pods}, offering_index_for(state.supply, cluster.cluster, kinds)
    priorities = {needs: state.quotas.priority_of(one_of_each[needs]) for needs in kinds}
    usable = {
        needs: index.allowed(needs) & open_offerings for needs in kinds if not cluster.is_backfill(one_of_each[needs])
    }
    if allowance := allowance_for_move(cluster, pods, waives_cost=False):
        usable = {
            needs: mask & allowance.offerings(allowance.added_by([one_of_each[needs]]))
            for needs, mask in usable.items()
        }
    rentable, tally = state.growable & ~state.supply.reserved, _Tally(allowance) if allowance else None

    def rank(needs: PodNeeds) -> tuple[object, ...]:
        return -priorities[needs], bool(usable[needs] & rentable), -index.value(index.size_of(needs)), needs.order

    for needs in sorted(filter(usable.get, usable), key=rank):
        if usable[needs] & rentable:
            if tally:
                tally.count(needs, counts[needs])
        elif fitting := usable[needs] & state.supply.fitting(engine := EngineShape((needs.shape,))):
            masks = tally.admit(needs, counts[needs], fitting) if tally else [fitting] * counts[needs]
            yield from ((engine, mask, priorities[needs]) for mask in masks)


class _Tally:
    """What the pods so far will take of their teams' limits, and of the GPUs that may be borrowed."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._state = allowance, allowance.cluster.state
        self._by_quota: Counter[Quota] = Counter()
        self._by_place: Counter[str] = Counter()

    def count(self, needs: PodNeeds, pods: int) -> int:
        """Count as many such pods as the limits on GPUs allow, and return how many that is."""
        gpus, quotas = self._allowance.cluster.gpus_of(needs), self._state.quotas.of(needs.constraints.namespace)
        for quota in quotas if gpus else ():
            if (left := self._allowance.gpus_left(quota) - self._by_quota[quota]) < pods * gpus:
                pods = max(0, int(left // gpus))
        self._by_quota.update(dict.fromkeys(quotas, pods * gpus))
        return pods

    def admit(self, needs: PodNeeds, pods: int, usable: int) -> Iterator[int]:
        """Yield the offerings that each such pod may use, for as long as there are any."""
        state, gpus, namespace = self._state, self._allowance.cluster.gpus_of(needs), needs.constraints.namespace
        for _ in range(self.count(needs, pods)):
            for place in state.quotas.not_lending:
                if offerings := usable & state.supply.by_reservation.get(place, 0):
                    if self._by_place[place] + gpus > state.quota_rules.open_to(namespace, place):
                        usable &= ~offerings
                    else:
                        self._by_place[place] += gpus
            if usable:
                yield usable

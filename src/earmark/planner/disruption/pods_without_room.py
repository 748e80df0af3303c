"""Finds the ordinary pods that may need room made for them: those that ask for devices and cannot be rented."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.state.look_ahead import open_after
from earmark.planner.state.node import Node
from earmark.planner.supply.machines import is_gpu_resource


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
            for engine, usable, _ in _unrentable(simulator, offering.cluster, node.pods, open_then):
                yield PodWithoutRoom(engine, usable, opens_in, node)
    for cluster, scheduler in managed.items():
        pending = list(_unrentable(simulator, cluster, scheduler.waiting, state.open))
        claims = list(simulator.rollout.look_ahead.without_spare_nodes(len(pending))) if pending else []
        for engine, usable, priority in pending:
            kept = {claim.offering.reservation_id for claim in claims if claim.demand.priority > priority}
            if usable := usable & ~sum(state.supply.by_reservation[place] for place in kept):
                yield PodWithoutRoom(engine, usable, timedelta(0), None)


def _unrentable(
    simulator: Simulator, cluster: str, pods: Iterable[Pod], open_offerings: int
) -> Iterator[tuple[EngineShape, int, int]]:
    """Yield the shape, the usable offerings and the priority of each such pod, the largest first."""
    state, counts = simulator.state, Counter(pod.needs for pod in pods if pod.is_urgent)
    kinds = [
        needs
        for needs in counts
        if needs.shape.requests or any(is_gpu_resource(name) for name, _ in needs.shape.resources)
    ]
    if not kinds:
        return
    index = offering_index_for(state.supply, cluster, kinds)
    for needs in sorted(kinds, key=lambda needs: (-needs.priority, -index.value(index.size_of(needs)), needs.order)):
        if not (usable := index.allowed(needs) & open_offerings) & state.growable & ~state.supply.reserved:
            engine = EngineShape((needs.shape,))
            if usable := usable & state.supply.fitting(engine):
                yield from [(engine, usable, needs.priority)] * counts[needs]

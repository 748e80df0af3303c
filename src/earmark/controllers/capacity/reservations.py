"""CapacityReservations: read from the cloud into status, and held while they are in use."""

from collections.abc import Iterator
from datetime import datetime

from earmark.api import labels
from earmark.api.base import Condition, condition
from earmark.api.capacity_reservation import CapacityReservation, CapacityReservationStatus
from earmark.api.inference_cluster import DEFAULT_CREDENTIALS, InferenceCluster
from earmark.api.kinds import Stored, Unreadable
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import Cloud, CloudError
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.in_use import deletion_blocked, reservation_users
from earmark.controllers.runtime.latest import Latest, on_each_change
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded
from earmark.planner.refusals import plural
from earmark.planner.settings import Settings
from earmark.planner.supply.pools import selector_terms
from earmark.planner.supply.reservations import is_selected, namespaces_allowed, phase_of, stamp


class Reservations(Controller):
    name = "Reservations"

    def __init__(
        self, store: Store, clouds: Clouds, clock: Clock, settings: Settings, latest_stranded: Latest[list[Stranded]]
    ) -> None:
        super().__init__()
        self.store = store
        self.clouds = clouds
        self.clock = clock
        self.settings = settings
        self.latest_stranded = latest_stranded
        self.store.on([CapacityReservation], lambda each: self.queue.add(each.key))
        self.store.on([InferenceCluster, NodeGroup], self._user_changed)
        on_each_change(latest_stranded, lambda each: self.queue.add(("", each.reservation)))

    def _user_changed(self, user: Stored) -> None:
        if isinstance(user, NodeGroup) and user.spec.reservation:
            self.queue.add(("", user.spec.reservation.name))
        for each in self.store.everything(CapacityReservation):
            if each.deleting:
                self.queue.add(each.key)

    async def reconcile(self, key: Key) -> float | None:
        if (stored := self.store.stored(CapacityReservation, key)) is None:
            return None
        users = reservation_users(self.store, stored) if stored.deleting else []
        if stored.deleting and not users:
            await self.store.remove_finalizer(stored)
            return None
        await self.store.add_finalizer(stored)
        blocked = [deletion_blocked(users)] if users else []
        if isinstance(stored, Unreadable):
            await self.store.report(stored, blocked)
            return None
        status, ready, again = await read_reservation(self.store, self.clouds, self.settings, stored, self.clock.now())
        await self.store.report(stored, [ready, *self._notes(stored, status), *blocked], status.dump())
        is_gone = ready.reason in ("NotFound", "Ended") and labels.DISCOVERED in stored.labels
        if is_gone and not reservation_users(self.store, stored):
            await self.store.delete(stored)
        return again

    def _notes(self, reservation: CapacityReservation, status: CapacityReservationStatus) -> Iterator[Condition]:
        if namespaces_allowed([reservation]) is not None and status.instance_match_criteria == "open":
            message = (
                "Earmark keeps other namespaces off the nodes that it launches there. But matching is open, so the"
                " cloud gives a free slot to any machine that matches, on-demand nodes included. Make it targeted."
            )
            yield condition("AccessEnforced", False, "OpenMatching", message)
        elif namespaces_allowed([reservation]) is not None and status.instance_match_criteria:
            yield condition("AccessEnforced", True, "Targeted")
        if ending := [each for each in self.latest_stranded.value or () if each.reservation == reservation.name]:
            count, when = plural(sum(each.replicas for each in ending), "replica"), stamp(ending[0].drains_at)
            message = f"{count} must leave it from {when}, and would have nowhere to go. Extend it, or add capacity."
            yield condition("CapacityAhead", False, "NowhereToGo", message)


def _readers(store: Store, reservation: CapacityReservation) -> list[InferenceCluster]:
    """The clusters of its region. It has no credentials or project of its own, and borrows the first one's."""

    def selects(cluster: InferenceCluster) -> bool:
        return any(is_selected(reservation, term) for pool in cluster.pools for term in selector_terms(cluster, pool))

    return sorted(store.clusters_in(reservation.spec.provider, reservation.spec.region), key=selects, reverse=True)


async def read_reservation(
    store: Store, clouds: Clouds, settings: Settings, reservation: CapacityReservation, now: datetime
) -> tuple[CapacityReservationStatus, Condition, float]:
    readers, again = _readers(store, reservation), RECHECK_SECONDS * 5
    try:
        credentials = readers[0].spec.cluster.credentials if readers else DEFAULT_CREDENTIALS
        cloud = await clouds.open(reservation.spec.provider, credentials)
        again, status = cloud.poll_seconds, await cloud.read_reservation(reservation.spec, readers)
    except CloudError as error:
        # The last facts stay, since pools select by them and must know that it is this reservation that is unknown.
        unknown = reservation.status.model_copy(update={"state": "Unknown"})
        return unknown, condition("Ready", False, error.kind, str(error)), again
    return *_judge(settings, reservation, status, cloud, now), again


def _judge(
    settings: Settings,
    reservation: CapacityReservation,
    status: CapacityReservationStatus | None,
    cloud: Cloud,
    now: datetime,
) -> tuple[CapacityReservationStatus, Condition]:
    source = "the simulated cloud" if cloud.simulated else "the cloud"
    last = reservation.status
    if status is None and (last.state == "Expired" or (last.end_time and last.end_time <= now)):
        ended = last.model_copy(update={"state": "Expired", "available": 0, "used": 0})
        return ended, condition("Ready", False, "Ended", f"it has ended, and {source} no longer lists it")
    if status is None:
        hint = "; `earmark up --cloud FILE` says what has been bought" if cloud.simulated else ""
        message = f"{source} has no reservation {reservation.spec.id} in {reservation.spec.region}{hint}"
        message += ". Its nodes are left alone; if it is gone for good, delete this object" if last.total else ""
        unfound = last.model_copy(update={"state": "NotFound", "available": None, "used": None})
        return unfound, condition("Ready", False, "NotFound", message)
    read = reservation.model_copy(update={"status": status})
    _, refusal = phase_of(read, now, settings.drain_lead, what_if=False)
    if refusal:
        reason = "Unusable" if status.unusable else "Draining" if status.state == "Active" else str(status.state)
        return status, condition("Ready", False, reason, str(refusal))
    return status, condition("Ready", True, "Active", f"Read from {source}.")

"""Reconciles CapacityReservations."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.capacity_reservation import CapacityReservation, CapacityReservationStatus
from earmark.api.inference_cluster import DEFAULT_CREDENTIALS, InferenceCluster
from earmark.api.kinds import Stored, Unreadable
from earmark.api.node_group import NodeGroup
from earmark.api.reasons import ConditionReason
from earmark.clouds.cloud import Cloud, CloudError
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.conditions import met, unmet, unmet_by_cloud
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.in_use import deletion_blocked, reservation_users
from earmark.controllers.runtime.latest import Latest, on_each_change
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.planner.forecast import Stranded
from earmark.planner.refusals import plural
from earmark.planner.settings import Settings
from earmark.planner.supply.pools import selector_terms
from earmark.planner.supply.reservations import is_selected, namespaces_allowed, phase_of, stamp

_REOPEN_CLOUD_SECONDS = 10.0


class Reservations(Controller):
    """The controller that reads each reservation from its cloud, and blocks its deletion while it is in use."""

    name = "Reservations"

    def __init__(
        self,
        store: Store,
        clouds: Clouds,
        clock: Clock,
        settings: Settings,
        latest_stranded: Latest[list[Stranded]],
        latest_overview: Latest[Json],
    ) -> None:
        super().__init__()
        self.store = store
        self.clouds = clouds
        self.clock = clock
        self.settings = settings
        self.latest_stranded = latest_stranded
        self._spare_slots: dict[str, int] | None = None
        """By the place of each reservation that has any. None until the fleet has been counted."""
        latest_overview.subscribe(self._counted)
        store.on([CapacityReservation], lambda stored: self.queue.add(stored.key))
        store.on([InferenceCluster, NodeGroup], self._user_changed)
        on_each_change(latest_stranded, lambda stranded: self.queue.add(("", stranded.reservation)))

    def _user_changed(self, user: Stored) -> None:
        if isinstance(user, NodeGroup) and user.spec.reservation:
            self.queue.add(("", user.spec.reservation.name))
        for reservation in self.store.everything(CapacityReservation):
            if reservation.deleting:
                self.queue.add(reservation.key)

    def _counted(self, overview: Json) -> None:
        self._spare_slots = {row["id"]: row["spareSlots"] for row in overview["reservations"] if row["spareSlots"]}
        for reservation in self.store.all(CapacityReservation):
            if self._spare_slots_of(reservation) != (reservation.status.spare or 0):
                self.queue.add(reservation.key)

    def _spare_slots_of(self, reservation: CapacityReservation) -> int:
        if self._spare_slots is None:
            return reservation.status.spare or 0
        return self._spare_slots.get(reservation.place, 0)

    async def reconcile(self, key: Key) -> float | None:
        if (reservation := self.store.stored(CapacityReservation, key)) is None:
            return None
        users = reservation_users(self.store, reservation) if reservation.deleting else []
        if reservation.deleting and not users:
            await self.store.remove_finalizer(reservation)
            return None
        await self.store.add_finalizer(reservation)
        blocked = [deletion_blocked(users)] if users else []
        if isinstance(reservation, Unreadable):
            await self.store.report(reservation, blocked)
            return None
        reading = await read_reservation(self.store, self.clouds, self.settings, reservation, self.clock.now())
        notes = [*_access_enforced(reservation, reading.status), *self._capacity_ahead(reservation)]
        status = reading.status.with_spare_slots(self._spare_slots_of(reservation))
        await self.store.report(reservation, [reading.ready, *notes, *blocked], status.dump())
        is_gone = reading.ready.reason in (ConditionReason.NOT_FOUND, ConditionReason.ENDED)
        if is_gone and labels.DISCOVERED in reservation.labels and not reservation_users(self.store, reservation):
            await self.store.delete(reservation)
        return reading.poll_seconds

    def _capacity_ahead(self, reservation: CapacityReservation) -> Iterator[Condition]:
        """Yield a warning if some of the reservation's replicas would have nowhere to go when it ends."""
        stranded = [entry for entry in self.latest_stranded.value or () if entry.reservation == reservation.name]
        if stranded:
            count, when = plural(sum(entry.replicas for entry in stranded), "replica"), stamp(stranded[0].drains_at)
            cure = "Add capacity" if all(entry.is_preempted for entry in stranded) else "Extend it, or add capacity"
            message = (
                f"{count} must leave it from {when}, and would have nowhere to go. {cure}."
                " The same condition on each ModelDeployment says for how long it would be down."
            )
            yield unmet("CapacityAhead", ConditionReason.NOWHERE_TO_GO, message)


def _access_enforced(reservation: CapacityReservation, status: CapacityReservationStatus) -> Iterator[Condition]:
    """Yield whether the cloud enforces the reservation's access list, if it has one and its matching is known."""
    if namespaces_allowed([reservation]) is None:
        return
    if status.instance_match_criteria == "open":
        message = (
            "Earmark keeps other namespaces off the nodes that it launches there. But matching is open, so the"
            " cloud gives a free slot to any machine that matches, on-demand nodes included. Make it targeted."
        )
        yield unmet("AccessEnforced", ConditionReason.OPEN_MATCHING, message)
    elif status.instance_match_criteria:
        yield met("AccessEnforced", "Targeted")


class Reading(NamedTuple):
    """The outcome of asking a cloud about a reservation."""

    status: CapacityReservationStatus
    ready: Condition
    poll_seconds: float
    """When to ask again."""


async def read_reservation(
    store: Store, clouds: Clouds, settings: Settings, reservation: CapacityReservation, now: datetime
) -> Reading:
    """Ask the cloud about a reservation. A failure is returned as the state `Unknown`, and is never raised."""
    clusters = _clusters_of_region(store, reservation)
    # A reservation has no credentials or project of its own, and borrows those of the first cluster.
    credentials = clusters[0].spec.cluster.credentials if clusters else DEFAULT_CREDENTIALS
    cloud = None
    try:
        cloud = await clouds.open(reservation.spec.provider, credentials)
        status = await cloud.read_reservation(reservation.spec, clusters)
    except CloudError as error:
        # The last facts stay, since pools select by them and must know that it is this reservation that is unknown.
        unknown = reservation.status.model_copy(update={"state": "Unknown"})
        return Reading(unknown, unmet_by_cloud("Ready", error), cloud.poll_seconds if cloud else _REOPEN_CLOUD_SECONDS)
    if status is None:
        return _unlisted(reservation, cloud, now)
    current = reservation.model_copy(update={"status": status})
    return Reading(status, _readiness(current, cloud, settings.drain_lead, now), cloud.poll_seconds)


def _clusters_of_region(store: Store, reservation: CapacityReservation) -> list[InferenceCluster]:
    """Return the clusters in the reservation's region, beginning with those whose pools select it."""

    def selects(cluster: InferenceCluster) -> bool:
        return any(is_selected(reservation, term) for pool in cluster.pools for term in selector_terms(cluster, pool))

    return sorted(store.clusters_in(reservation.spec.provider, reservation.spec.region), key=selects, reverse=True)


def _name_of(cloud: Cloud) -> str:
    return "the simulated cloud" if cloud.simulated else "the cloud"


def _unlisted(reservation: CapacityReservation, cloud: Cloud, now: datetime) -> Reading:
    """Describe a reservation that the cloud says it does not have. It has ended only if it was due to."""
    last, spec = reservation.status, reservation.spec
    if last.state == "Expired" or (last.end_time and last.end_time <= now):
        ended = last.model_copy(update={"state": "Expired", "available": 0, "used": 0, "spare": None})
        message = f"it has ended, and {_name_of(cloud)} no longer lists it"
        return Reading(ended, unmet("Ready", ConditionReason.ENDED, message), cloud.poll_seconds)
    message = f"{_name_of(cloud)} has no reservation {spec.id} in {spec.region}"
    if cloud.simulated:
        message += "; `earmark up --cloud FILE` says what has been bought"
    if last.total:
        message += ". Its nodes are left alone; if it is gone for good, delete this object"
    not_found = last.model_copy(update={"state": "NotFound", "available": None, "used": None, "spare": None})
    return Reading(not_found, unmet("Ready", ConditionReason.NOT_FOUND, message), cloud.poll_seconds)


def _readiness(reservation: CapacityReservation, cloud: Cloud, drain_lead: timedelta, now: datetime) -> Condition:
    """Return the `Ready` condition of a reservation that was just read. It holds if new nodes may use it."""
    _, refusal = phase_of(reservation, now, drain_lead, what_if=False)
    if not refusal:
        return met("Ready", "Active", f"Read from {_name_of(cloud)}.")
    if reservation.status.unusable:
        reason = ConditionReason.UNUSABLE
    elif reservation.status.state == "Active":
        reason = ConditionReason.DRAINING
    else:  # Every other state is also a reason.
        reason = ConditionReason(reservation.status.state or "Unknown")
    return unmet("Ready", reason, str(refusal))

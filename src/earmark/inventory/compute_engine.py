"""Parses Compute Engine's descriptions of reservations and instances, from the API or saved from gcloud."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt

from earmark.api.base import Count
from earmark.api.capacity_reservation import ReservationState
from earmark.api.providers import CLOUD_OWNER_TAG, GKE
from earmark.inventory.account import LIVE_STATES, Account, GoogleRecord, Machine, RecordTime, Reservation, Traits

LOCAL_SSD_GIB = 375

_Status = Annotated[str, Field(pattern=r"^[A-Z_]+$")]

_ANY_CPU_PLATFORM = ("", "automatic", "any", "any cpu platform")
_STATES: dict[str, ReservationState] = {
    "READY": "Active",
    "UPDATING": "Active",
    "CREATING": "Scheduled",
    "DELETING": "Expired",
    "INVALID": "Expired",
}
# Procurement statuses of a future reservation: its capacity is promised, or it delivers none as things stand.
_COMING = ("APPROVED", "COMMITTED", "PROCURING", "PROVISIONING", "PENDING_AMENDMENT_APPROVAL")
_NOT_GRANTED = ("DRAFTING", "PENDING_APPROVAL", "DECLINED", "CANCELLED", "FAILED")


def last(url: str) -> str:
    """Return the name at the end of a resource's URL."""
    return url.rpartition("/")[2]


def _project_in(url: str) -> str | None:
    match = re.search(r"projects/([^/]+)", url)
    return match[1] if match else None


class Reference(NamedTuple):
    """How one record points at a reservation. The zone is always that of the record itself."""

    project: str | None
    """This is None for a bare name. Google may give a project's number in place of its id."""
    name: str

    @classmethod
    def of(cls, text: str) -> "Reference":
        """Read a name, a path or a URL, which may go on to name a block of the reservation."""
        return cls(_project_in(text), text.partition("reservations/")[2].partition("/")[0] or last(text))


def cpu_platform_of(stated: str) -> str:
    """Return the minimum CPU platform that a record asks for, or an empty string if any will do."""
    return "" if stated.lower() in _ANY_CPU_PLATFORM else stated


class _Zonal(GoogleRecord):
    name: str
    zone: str
    self_link: str = ""

    @property
    def project(self) -> str | None:
        return _project_in(self.self_link) or _project_in(self.zone)

    @property
    def key(self) -> str:
        return self.beside(self.name)

    def beside(self, reference: str) -> str:
        """Return the id of what the reference names in this record's zone."""
        project, name = Reference.of(reference)
        if not project or project.isdecimal():
            project = self.project
        return "/".join(filter(None, (project, last(self.zone), name)))


class _Accelerator(GoogleRecord):
    accelerator_type: str
    accelerator_count: NonNegativeInt


class _Disk(GoogleRecord):
    type: str = "SCRATCH"
    interface: str = "SCSI"
    disk_size_gb: NonNegativeInt = LOCAL_SSD_GIB


class _Shape(GoogleRecord):
    machine_type: str
    min_cpu_platform: str = ""
    guest_accelerators: list[_Accelerator] = Field(default_factory=list)
    local_ssds: list[_Disk] = Field(default_factory=list)


_UNKNOWN_SHAPE = _Shape.model_construct(machine_type="")


class _ReservedMachines(GoogleRecord):
    count: Count
    in_use_count: Count = 0
    assured_count: Count | None = None
    instance_properties: _Shape = _UNKNOWN_SHAPE

    @property
    def free(self) -> int:
        usable = self.count if self.assured_count is None else min(self.count, self.assured_count)
        return max(0, usable - self.in_use_count)


class _Sharing(GoogleRecord):
    share_type: str = "LOCAL"
    project_map: dict[str, object] = Field(default_factory=dict)


class _Duration(GoogleRecord):
    seconds: int = Field(0, ge=0, le=10**10)


def _after(start: datetime | None, duration: _Duration | None) -> datetime | None:
    return start + timedelta(seconds=duration.seconds) if start and duration else None


class ComputeReservation(_Zonal):
    """An item of `reservations.list`."""

    status: _Status
    specific_reservation: _ReservedMachines | None = None
    """Every reservation of machines has this, whether it is specific or automatic."""
    specific_reservation_required: bool = False
    reservation_mode: str = "DEFAULT"
    """Only the beta API gives this. In v1, the future reservation alone tells of calendar mode."""
    resource_policies: dict[str, str] = Field(default_factory=dict)
    share_settings: _Sharing = _Sharing.model_construct()
    creation_timestamp: RecordTime | None = None
    delete_at_time: RecordTime | None = None
    delete_after_duration: _Duration | None = None


class _Window(GoogleRecord):
    start_time: RecordTime | None = None
    end_time: RecordTime | None = None
    duration: _Duration | None = None

    @property
    def end(self) -> datetime | None:
        return self.end_time or _after(self.start_time, self.duration)


class _Progress(GoogleRecord):
    procurement_status: str = ""
    auto_created_reservations: list[str] = Field(default_factory=list)


class _RequestedMachines(GoogleRecord):
    total_count: Count = 0
    instance_properties: _Shape = _UNKNOWN_SHAPE


class FutureReservation(_Zonal):
    """An item of `futureReservations.list`: a request for capacity, which Google delivers as reservations."""

    name: str = ""
    reservation_name: str = ""
    reservation_mode: str = "DEFAULT"
    specific_reservation_required: bool = False
    specific_sku_properties: _RequestedMachines = _RequestedMachines.model_construct()
    time_window: _Window = _Window.model_construct()
    status: _Progress = _Progress.model_construct()

    @property
    def key(self) -> str:
        return self.beside(self.name or self.reservation_name)

    @property
    def delivers(self) -> list[str]:
        """The ids of the reservations that it has made or will make."""
        if self.status.procurement_status in _NOT_GRANTED:
            return []
        return [self.beside(name) for name in (self.reservation_name, *self.status.auto_created_reservations) if name]


class _Affinity(GoogleRecord):
    consume_reservation_type: _Status = "ANY_RESERVATION"
    values: list[str] = Field(default_factory=list)


class _Scheduling(GoogleRecord):
    preemptible: bool = False
    provisioning_model: _Status = "STANDARD"
    node_affinities: list[object] = Field(default_factory=list)


class _Consumption(GoogleRecord):
    consumed_reservation: str = ""


class _ResourceStatus(GoogleRecord):
    reservation_consumption_info: _Consumption = _Consumption.model_construct()


class ComputeInstance(_Zonal, _Shape):
    """An item of `instances.list`."""

    status: _Status
    disks: list[_Disk] = Field(default_factory=list)
    resource_policies: list[str] = Field(default_factory=list)
    labels: object = None
    """A mapping, unless a `--format` has made something else of it."""
    reservation_affinity: _Affinity = _Affinity.model_construct()
    scheduling: _Scheduling = _Scheduling.model_construct()
    resource_status: _ResourceStatus = _ResourceStatus.model_construct()

    @property
    def consumed(self) -> str:
        """The reference to the reservation that it sits in, or an empty string."""
        return self.resource_status.reservation_consumption_info.consumed_reservation


def _traits(zone: str, shape: _Shape, disks: list[_Disk], tenancy: str, placement: str | None) -> Traits:
    gpus = sorted(f"{gpu.accelerator_count} {last(gpu.accelerator_type)}" for gpu in shape.guest_accelerators)
    ssds = [disk for disk in disks if disk.type == "SCRATCH"]
    local_ssd = f"{sum(ssd.disk_size_gb for ssd in ssds)} GB {ssds[0].interface}" if ssds else ""
    return Traits(zone, None, tenancy, placement, cpu_platform_of(shape.min_cpu_platform), ", ".join(gpus), local_ssd)


def takes_attached_gpus(machine_type: str) -> bool:
    """Return whether GPUs can be added to machines of this type. Any other type has its own, or none."""
    return machine_type.startswith(("n1-", "custom-"))


def _has_attached_gpus(shape: _Shape) -> bool:
    return bool(shape.guest_accelerators) and takes_attached_gpus(last(shape.machine_type))


def _consumers(record: ComputeReservation) -> frozenset[str] | None:
    sharing = record.share_settings
    # A project's number says nothing of its id, so any project could be the one that is meant.
    could_be_any = sharing.share_type == "ORGANIZATION" or any(map(str.isdecimal, sharing.project_map))
    return None if could_be_any or not record.project else frozenset([record.project, *sharing.project_map])


def reservation_of(record: ComputeReservation, future: FutureReservation | None, now: datetime) -> Reservation:
    """Return what Compute Engine's record of a reservation means, with the future reservation that delivers it."""
    machines = record.specific_reservation or _ReservedMachines.model_construct(count=0)
    zone, shape = last(record.zone), machines.instance_properties
    window = future.time_window if future else _Window.model_construct()
    is_calendar = "CALENDAR" in (record.reservation_mode, future and future.reservation_mode)
    end = record.delete_at_time or _after(record.creation_timestamp, record.delete_after_duration)
    if is_calendar:
        end = window.end or end
    state, start = _STATES.get(record.status, "Unknown"), window.start_time
    if start and now < start and machines.in_use_count:
        start = None  # The future reservation adds capacity to one that already holds machines.
    elif start and now < start and state != "Expired":
        state = "Scheduled"  # A named reservation exists from its approval, and is inactive until its start.
    promised = future.specific_sku_properties.total_count if future and state == "Scheduled" else 0
    placement = next(map(last, record.resource_policies.values()), None)
    return Reservation(
        cloud="gcp",
        id=record.key,
        name=record.name,
        account=record.project,
        region=GKE.region_of(zone),
        zone=zone,
        instance_type=last(shape.machine_type),
        traits=_traits(zone, shape, shape.local_ssds, "default", placement),
        has_attached_gpus=_has_attached_gpus(shape),
        total=machines.count or promised,
        idle=machines.free if state in LIVE_STATES else 0,
        is_open=not record.specific_reservation_required,
        market="calendar reservation" if is_calendar else None,
        end_time=end,
        consumers=_consumers(record),
        state=state,
        cloud_state=record.status,
        start_time=start,
        reclaim_time=end if is_calendar else None,
    )


def promised_by(future: FutureReservation, name: str) -> ComputeReservation:
    """Return a record of the reservation that a future reservation will make, which Google does not list yet."""
    wanted = future.specific_sku_properties
    machines = _ReservedMachines.model_construct(
        count=wanted.total_count, instance_properties=wanted.instance_properties
    )
    return ComputeReservation.model_construct(
        name=name,
        zone=future.zone,
        self_link=future.self_link,
        status="CREATING",
        specific_reservation=machines,
        specific_reservation_required=future.specific_reservation_required,
    )


def _in_force(futures: list[FutureReservation], now: datetime) -> FutureReservation | None:
    """Choose among the future reservations of one reservation: the running one, else the next, else the last."""

    def rank(future: FutureReservation) -> tuple[int, timedelta]:
        start, end = future.time_window.start_time or now, future.time_window.end
        # Outside calendar mode, what a future reservation delivered outlasts its window.
        is_over = future.reservation_mode == "CALENDAR" and end is not None and end <= now
        return 2 if is_over else 1 if now < start else 0, abs(now - start)

    return min(futures, key=rank, default=None)


def reservations_of(
    records: Iterable[ComputeReservation], futures: Iterable[FutureReservation], now: datetime
) -> list[Reservation]:
    """Return every reservation that is listed, and every one that an approved future reservation is still to make."""
    futures_by_id: dict[str, list[FutureReservation]] = defaultdict(list)
    for future in futures:
        for reservation_id in future.delivers:
            futures_by_id[reservation_id].append(future)
    listed = {record.key: record for record in records}
    found = [reservation_of(record, _in_force(futures_by_id.get(key, []), now), now) for key, record in listed.items()]
    for reservation_id, makers in futures_by_id.items():
        coming = [future for future in makers if future.status.procurement_status in _COMING]
        if reservation_id not in listed and (maker := _in_force(coming, now)):
            found.append(reservation_of(promised_by(maker, last(reservation_id)), maker, now))
    return found


class _Machines:
    """Reads instances in the light of the reservations that they could sit in."""

    def __init__(self, reservations: Collection[Reservation]) -> None:
        self._placements = {reservation.traits.placement for reservation in reservations}
        self._ids: dict[tuple[str, str], list[str]] = defaultdict(list)
        for reservation in reservations:
            self._ids[reservation.zone, reservation.name].append(reservation.id)

    def of(self, instance: ComputeInstance) -> Machine:
        zone = last(instance.zone)
        tenancy = "sole-tenant" if instance.scheduling.node_affinities else "default"
        placement = next((policy for policy in map(last, instance.resource_policies) if policy in self._placements), "")
        return Machine(
            cloud="gcp",
            id=instance.key,
            name=instance.name,
            account=instance.project,
            region=GKE.region_of(zone),
            zone=zone,
            instance_type=last(instance.machine_type),
            traits=_traits(zone, instance, instance.disks, tenancy, placement),
            has_attached_gpus=_has_attached_gpus(instance),
            opts_out=instance.reservation_affinity.consume_reservation_type == "NO_RESERVATION",
            target=None,
            inside=self._sits_in(instance),
            is_earmarks=isinstance(instance.labels, dict) and CLOUD_OWNER_TAG in instance.labels,
        )

    def _sits_in(self, instance: ComputeInstance) -> str | None:
        affinity, text = instance.reservation_affinity, instance.consumed
        if not text and affinity.consume_reservation_type == "SPECIFIC_RESERVATION":
            text = next(iter(affinity.values), "")  # An instance that names a reservation cannot run anywhere else.
        if not text:
            return None
        project, name = Reference.of(text)
        same_name = self._ids.get((last(instance.zone), name), [])
        # A number may stand for the project that shares the reservation, and not for the instance's own.
        is_number = bool(project and project.isdecimal())
        # An id has no project in it if a query cut the record's URLs down to names.
        if len(same_name) == 1 and (is_number or not instance.project or same_name[0].count("/") == 1):
            return same_name[0]
        return instance.beside(text)


def _could_be_reserved(instance: ComputeInstance) -> bool:
    """Return whether the instance runs, and is either on-demand or bound to a reservation."""
    if instance.status != "RUNNING" or instance.scheduling.preemptible:
        return False
    is_bound = bool(instance.consumed or instance.reservation_affinity.values)
    return is_bound or instance.scheduling.provisioning_model == "STANDARD"


def _assign_by_counts(account: Account) -> int:
    """Put matching machines into the slots that automatic reservations have in use, and return how many were put.

    Older output does not say where a machine sits.
    """

    def match_key(offer: Machine | Reservation) -> object:
        return offer.instance_type, offer.traits._replace(placement=None)

    known_inside = Counter(machine.inside for machine in account.machines)
    outside: dict[object, list[int]] = defaultdict(list)
    for index, machine in enumerate(account.machines):
        if not (machine.inside or machine.opts_out):
            outside[match_key(machine)].append(index)
    assigned = 0
    automatic = [reservation for reservation in account.reservations if reservation.is_open]
    # Those with a placement policy go first, since fewer machines fit them.
    automatic.sort(key=lambda reservation: (reservation.traits.placement is None, reservation.id))
    for reservation in automatic:
        unexplained = reservation.total - reservation.idle - known_inside[reservation.id]
        candidates, passed_over = outside[match_key(reservation)], []
        while candidates and unexplained > 0:
            index = candidates.pop()
            machine = account.machines[index]
            is_allowed = reservation.consumers is None or machine.account in reservation.consumers
            if is_allowed and reservation.traits.placement in (None, machine.traits.placement):
                account.machines[index] = dataclasses.replace(machine, inside=reservation.id)
                unexplained -= 1
                assigned += 1
            else:
                passed_over.append(index)
        candidates += passed_over
    return assigned


def account_of(
    reservations: list[ComputeReservation],
    futures: list[FutureReservation],
    instances: list[ComputeInstance],
    now: datetime,
) -> Account:
    """Return the reservations and machines that an audit of these records looks at."""
    account = Account()
    for reservation in reservations_of(reservations, futures, now):
        if reservation.state == "Scheduled" and reservation.instance_type:
            account.scheduled.append(reservation)
        if reservation.state not in LIVE_STATES:
            continue
        if reservation.instance_type:
            account.reservations.append(reservation)
        else:
            account.unseen.append(f"The use of reservation {reservation.id}, which is not for machines of one type.")
    machines = _Machines(account.reservations)
    in_order = sorted(filter(_could_be_reserved, instances), key=lambda instance: instance.key)
    account.machines = [machines.of(instance) for instance in in_order]
    if not any(instance.consumed for instance in instances) and (assigned := _assign_by_counts(account)):
        account.unseen.append(
            f"Which instances sit in automatic reservations. {assigned} that match were taken to fill the slots in use."
        )
    return account

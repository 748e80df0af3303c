"""Compute Engine's descriptions of reservations and instances, from the API or saved from gcloud."""

import dataclasses
import re
from collections import Counter
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import AwareDatetime, Field, NonNegativeInt

from earmark.inventory.account import Account, GoogleRecord, Machine, Reservation, Traits

_Status = Annotated[str, Field(pattern=r"^[A-Z_]+$")]

_AUTOMATIC = ("", "automatic", "any", "any cpu platform")
_LOCAL_SSD_GIB = 375


def _last(url: str) -> str:
    return url.rpartition("/")[2]


def _project(*urls: str) -> str | None:
    return next((match[1] for each in urls if (match := re.search(r"projects/([^/]+)", each))), None)


class _Zonal(GoogleRecord):
    name: str
    zone: str
    self_link: str = ""

    @property
    def project(self) -> str | None:
        return _project(self.self_link, self.zone)

    @property
    def key(self) -> str:
        return self.beside(self.name)

    def beside(self, reference: str) -> str:
        """The identity of something in the same zone. Google may give a project's number in place of its id."""
        project = _project(reference)
        project = project if project and not project.isdecimal() else self.project
        name = reference.partition("reservations/")[2].partition("/")[0] or _last(reference)
        return "/".join(filter(None, (project, _last(self.zone), name)))


class _Accelerator(GoogleRecord):
    accelerator_type: str
    accelerator_count: NonNegativeInt


class _Disk(GoogleRecord):
    type: str = "SCRATCH"
    interface: str = "SCSI"
    disk_size_gb: NonNegativeInt = _LOCAL_SSD_GIB


class _Shape(GoogleRecord):
    machine_type: str
    min_cpu_platform: str = ""
    guest_accelerators: list[_Accelerator] = Field(default_factory=list)
    local_ssds: list[_Disk] = Field(default_factory=list)


class _Specific(GoogleRecord):
    count: NonNegativeInt
    in_use_count: NonNegativeInt = 0
    assured_count: NonNegativeInt | None = None
    instance_properties: _Shape


class _Sharing(GoogleRecord):
    share_type: str = "LOCAL"
    project_map: dict[str, object] = Field(default_factory=dict)


class _Duration(GoogleRecord):
    seconds: int = Field(0, ge=0, le=10**10)


class ComputeReservation(_Zonal):
    status: _Status
    specific_reservation: _Specific | None = None
    specific_reservation_required: bool = False
    reservation_mode: str = "DEFAULT"
    resource_policies: dict[str, str] = Field(default_factory=dict)
    share_settings: _Sharing = _Sharing.model_construct()
    creation_timestamp: AwareDatetime | None = Field(None, le=datetime.fromisoformat("9000-01-01T00:00Z"))
    delete_at_time: AwareDatetime | None = None
    delete_after_duration: _Duration | None = None


class _Window(GoogleRecord):
    start_time: AwareDatetime | None = None
    end_time: AwareDatetime | None = None


class _Progress(GoogleRecord):
    auto_created_reservations: list[str] = Field(default_factory=list)


class FutureReservation(_Zonal):
    reservation_name: str = ""
    reservation_mode: str = "DEFAULT"
    time_window: _Window = _Window.model_construct()
    status: _Progress = _Progress.model_construct()


class _Affinity(GoogleRecord):
    consume_reservation_type: str = "ANY_RESERVATION"
    values: list[str] = Field(default_factory=list)


class _Scheduling(GoogleRecord):
    preemptible: bool = False
    provisioning_model: str = "STANDARD"
    node_affinities: list[object] = Field(default_factory=list)


class _Consumption(GoogleRecord):
    consumed_reservation: str = ""


class _ResourceStatus(GoogleRecord):
    reservation_consumption_info: _Consumption = _Consumption.model_construct()


class ComputeInstance(_Zonal, _Shape):
    status: _Status
    disks: list[_Disk] = Field(default_factory=list)
    resource_policies: list[str] = Field(default_factory=list)
    reservation_affinity: _Affinity = _Affinity.model_construct()
    scheduling: _Scheduling = _Scheduling.model_construct()
    resource_status: _ResourceStatus = _ResourceStatus.model_construct()

    @property
    def consumed(self) -> str:
        return self.resource_status.reservation_consumption_info.consumed_reservation


def _traits(zone: str, shape: _Shape, disks: list[_Disk], tenancy: str, placement: str | None) -> Traits:
    gpus = sorted(f"{each.accelerator_count} {_last(each.accelerator_type)}" for each in shape.guest_accelerators)
    local = [each for each in disks if each.type == "SCRATCH"]
    ssd = f"{sum(each.disk_size_gb for each in local)} GB {local[0].interface}" if local else ""
    cpu = "" if shape.min_cpu_platform.lower() in _AUTOMATIC else shape.min_cpu_platform
    return Traits(zone, None, tenancy, placement, cpu, ", ".join(gpus), ssd)


def _has_attached_gpus(shape: _Shape) -> bool:
    return bool(shape.guest_accelerators) and _last(shape.machine_type).startswith(("n1-", "custom-"))


def _reservation(given: ComputeReservation, sized: _Specific, future: FutureReservation | None) -> Reservation:
    zone, shape, sharing = _last(given.zone), sized.instance_properties, given.share_settings
    placement = next(map(_last, given.resource_policies.values()), None)
    end, lasts = given.delete_at_time, given.delete_after_duration
    if lasts and given.creation_timestamp:
        end = end or given.creation_timestamp + timedelta(seconds=lasts.seconds)
    is_calendar = "CALENDAR" in (given.reservation_mode, future and future.reservation_mode)
    # A project's number says nothing of its id.
    is_anyones = sharing.share_type == "ORGANIZATION" or any(map(str.isdecimal, sharing.project_map))
    usable = sized.count if sized.assured_count is None else min(sized.count, sized.assured_count)
    return Reservation(
        *("gcp", given.key, given.name, given.project, zone.rpartition("-")[0], zone, _last(shape.machine_type)),
        traits=_traits(zone, shape, shape.local_ssds, "default", placement),
        has_attached_gpus=_has_attached_gpus(shape),
        total=sized.count,
        idle=max(0, usable - sized.in_use_count),
        is_open=not given.specific_reservation_required,
        market="calendar reservation" if is_calendar else None,
        end_time=(future.time_window.end_time if future and is_calendar else None) or end,
        consumers=None if is_anyones or not given.project else frozenset([given.project, *sharing.project_map]),
    )


def _machine(given: ComputeInstance, placements: set[str | None]) -> Machine:
    zone, affinity = _last(given.zone), given.reservation_affinity
    # One that names a reservation cannot run anywhere else.
    named = next(iter(affinity.values), "") if affinity.consume_reservation_type == "SPECIFIC_RESERVATION" else ""
    tenancy = "sole-tenant" if given.scheduling.node_affinities else "default"
    placement = next((each for each in map(_last, given.resource_policies) if each in placements), "")
    return Machine(
        *("gcp", given.key, given.name, given.project, zone.rpartition("-")[0], zone, _last(given.machine_type)),
        traits=_traits(zone, given, given.disks, tenancy, placement),
        has_attached_gpus=_has_attached_gpus(given),
        opts_out=affinity.consume_reservation_type == "NO_RESERVATION",
        target=None,
        inside=given.beside(given.consumed or named) if given.consumed or named else None,
    )


def _seat_by_counts(account: Account) -> int:
    """Older output does not say where a machine sits, so those that match take the slots that are in use."""
    known = Counter(each.inside for each in account.machines)
    outside: dict[object, list[int]] = {}
    for index, each in enumerate(account.machines):
        if not (each.inside or each.opts_out):
            outside.setdefault((each.instance_type, each.traits._replace(placement=None)), []).append(index)
    seated = 0
    for reservation in sorted(account.reservations, key=lambda each: (each.traits.placement is None, each.id)):
        taken = reservation.total - reservation.idle - known[reservation.id] if reservation.is_open else 0
        alike, passed = outside.get((reservation.instance_type, reservation.traits._replace(placement=None)), []), []
        while alike and taken > 0:
            machine = account.machines[index := alike.pop()]
            is_allowed = reservation.consumers is None or machine.account in reservation.consumers
            if is_allowed and reservation.traits.placement in (None, machine.traits.placement):
                account.machines[index] = dataclasses.replace(machine, inside=reservation.id)
                taken, seated = taken - 1, seated + 1
            else:
                passed.append(index)
        alike += passed
    return seated


def account_of(
    reservations: list[ComputeReservation],
    futures: list[FutureReservation],
    instances: list[ComputeInstance],
    now: datetime,
) -> Account:
    makers = {
        each.beside(name): each
        for each in sorted(futures, key=lambda each: each.time_window.start_time or now)
        for name in filter(None, (each.reservation_name, *each.status.auto_created_reservations))
    }
    account = Account()
    for each in (each for each in reservations if each.status in ("READY", "UPDATING")):
        future = makers.get(each.key)
        if each.specific_reservation is None:
            account.unseen.append(f"The use of reservation {each.key}, which is not for machines of one type.")
        elif not (future and (future.time_window.start_time or now) > now):
            account.reservations.append(_reservation(each, each.specific_reservation, future))
    placements = {each.traits.placement for each in account.reservations}
    account.machines = [
        _machine(each, placements)
        for each in sorted(instances, key=lambda each: each.key)
        if each.status == "RUNNING" and not each.scheduling.preemptible
        if each.scheduling.provisioning_model == "STANDARD" or each.consumed or each.reservation_affinity.values
    ]
    if not any(each.consumed for each in instances) and (seated := _seat_by_counts(account)):
        account.unseen.append(
            f"Which instances sit in automatic reservations. {seated} that match were taken to fill the slots in use."
        )
    return account

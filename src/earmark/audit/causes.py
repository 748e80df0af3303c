"""Why a machine is not in an idle reservation of its type, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

from earmark.inventory.account import Machine, Reservation

_TRAITS = {
    "platform": ("Platform", "platform"),
    "tenancy": ("Tenancy", "tenancy"),
    "placement": ("Placement", "placement group"),
    "cpu_platform": ("Shape", "minimum CPU platform"),
    "gpus": ("Shape", "GPUs"),
    "local_ssd": ("Shape", "local SSD"),
}


class Cause(NamedTuple):
    name: str
    why: str
    cure: str


def causes(reservation: Reservation, machine: Machine) -> tuple[Cause, ...]:
    """Every one must be cured."""
    found = (*_differences(reservation, machine), *_wishes(reservation, machine))
    why = "The two match, so the cloud should have put them together"
    return found or (Cause("Unexplained", why, "Audit again: the two lists may be from different moments"),)


def _differences(reservation: Reservation, machine: Machine) -> Iterator[Cause]:
    if reservation.consumers is not None and machine.account not in reservation.consumers:
        why = f"The reservation is not shared with project {machine.account}"
        yield Cause("NotShared", why, f"Share it with {machine.account}, or run the work in {reservation.account}")
    if reservation.traits.zone != machine.traits.zone:
        here, there = (
            each.zone if reservation.zone != machine.zone else f"{each.zone} ({each.traits.zone})"
            for each in (machine, reservation)
        )
        yield Cause("Zone", f"The machine is in another zone: {here}, not {there}", f"Launch it in {there}")
    for trait, (name, words) in _TRAITS.items():
        wanted, has = getattr(reservation.traits, trait), getattr(machine.traits, trait)
        if wanted not in (None, has):
            why = f"The machine has {words} {has or 'none'}, and the reservation has {wanted or 'none'}"
            yield Cause(name, why, f"Launch it with {words} {wanted or 'none'}, or reserve what you run")


def _wishes(reservation: Reservation, machine: Machine) -> Iterator[Cause]:
    is_aws, name = reservation.cloud == "aws", reservation.name
    naming = f"CapacityReservationTarget {name}" if is_aws else f"affinity SPECIFIC_RESERVATION {name}"
    if machine.target == reservation.id:
        return
    if reservation.market:
        why = f"A {reservation.market} takes only machines that are launched for it"
        yield Cause("Targeted", why, f"Replace the machine with one that has {naming}{' and its market type' * is_aws}")
    elif not reservation.is_open:
        why = f"The reservation is {'targeted' if is_aws else 'specific'}, and the machine does not name it"
        yield Cause("Targeted", why, f"Replace the machine with one that has {naming}")
    elif machine.opts_out:
        has = "preference none" if is_aws else "affinity NO_RESERVATION"
        wanted = "preference open in its launch template" if is_aws else "ANY_RESERVATION in its template or node pool"
        cure = f"Set {wanted}, and replace the machine"
        yield Cause("PreferenceNone", f"The machine was launched with reservation {has}", cure)
    elif machine.target:
        why = f"The machine names another target, {machine.target}, and is not in it"
        yield Cause("OtherTarget", why, f"Replace it with one that has preference open, or {naming}")

"""Why a machine is not in an idle reservation of its type, and what to do about it."""

from collections.abc import Iterator
from typing import NamedTuple

from earmark.inventory.account import Machine, Offer, Reservation
from earmark.inventory.ec2_platforms import WINDOWS
from earmark.inventory.replies import SAVE_WHOLE

_TRAITS = {
    "platform": ("Platform", "platform"),
    "tenancy": ("Tenancy", "tenancy"),
    "placement": ("Placement", "placement group"),
    "cpu_platform": ("Shape", "minimum CPU platform"),
    "gpus": ("Shape", "GPUs"),
    "local_ssd": ("Shape", "local SSD"),
}
"""For each field of Traits but the zone: the cause's name, and the trait in words."""


class Cause(NamedTuple):
    """One reason for a finding. The name is for programs, and the two sentences are for people."""

    name: str
    why: str
    cure: str


class _Terms(NamedTuple):
    """One cloud's words for how a machine asks for a reservation."""

    targeted: str
    naming: str
    market_type: str
    opted_out: str
    opted_in: str


_TERMS = {
    "aws": _Terms(
        targeted="targeted",
        naming="CapacityReservationTarget",
        market_type=" and its market type",
        opted_out="preference none",
        opted_in="preference open in its launch template",
    ),
    "gcp": _Terms(
        targeted="specific",
        naming="affinity SPECIFIC_RESERVATION",
        market_type="",
        opted_out="affinity NO_RESERVATION",
        opted_in="ANY_RESERVATION in its template or node pool",
    ),
}

_UNEXPLAINED = Cause(
    "Unexplained",
    "The two match, so the cloud should have put them together",
    "Audit again: the two lists may be from different moments",
)


def causes(reservation: Reservation, machine: Machine) -> tuple[Cause, ...]:
    """Return everything that keeps the machine out of the reservation. All of it must be cured."""
    found = (*_mismatches(reservation, machine), *_launch_settings(reservation, machine))
    if fields := fields_lacking(reservation, machine):
        return found or (undecided("Why the machine runs on demand beside the slot", fields),)
    return found or (_UNEXPLAINED,)


def fields_lacking(*offers: Offer) -> list[str]:
    """Return the fields that are missing from the records of these reservations and machines."""
    return sorted({gap.field for offer in offers for gap in offer.gaps})


def undecided(question: str, fields: list[str]) -> Cause:
    """Return the cause of a finding that missing fields leave open."""
    return Cause("Undecided", f"{question} is unknown without {', '.join(fields)}", SAVE_WHOLE)


def _mismatches(reservation: Reservation, machine: Machine) -> Iterator[Cause]:
    if reservation.state == "Unknown":
        why = f"The cloud gives the reservation's state as {reservation.cloud_state!r}, so it may take no machine"
        yield Cause("UnknownState", why, "Ask the cloud whether it can be used, and whether it is billed")
    if reservation.consumers is not None and machine.account not in (None, *reservation.consumers):
        why = f"The reservation is not shared with project {machine.account}"
        yield Cause("NotShared", why, f"Share it with {machine.account}, or run the work in {reservation.account}")
    may_share_an_outpost = machine.zone == reservation.zone and (
        reservation.lacks("outpost") or machine.lacks("outpost")
    )
    if reservation.traits.zone != machine.traits.zone and not may_share_an_outpost:
        actual, wanted = machine.zone, reservation.zone
        if actual == wanted:  # Two accounts can give one name to different zones.
            actual, wanted = f"{actual} ({machine.traits.zone})", f"{wanted} ({reservation.traits.zone})"
        yield Cause("Zone", f"The machine is in another zone: {actual}, not {wanted}", f"Launch it in {wanted}")
    for trait, (name, words) in _TRAITS.items():
        wanted, actual = getattr(reservation.traits, trait), getattr(machine.traits, trait)
        is_edition_unknown = trait == "platform" and machine.lacks("platform") and str(wanted).startswith(WINDOWS)
        if wanted not in (None, actual) and actual is not None and not is_edition_unknown:
            why = f"The machine has {words} {actual or 'none'}, and the reservation has {wanted or 'none'}"
            yield Cause(name, why, f"Launch it with {words} {wanted or 'none'}, or reserve what you run")


def _launch_settings(reservation: Reservation, machine: Machine) -> Iterator[Cause]:
    # What a machine must ask for depends on whether the reservation is open.
    if machine.target == reservation.id or reservation.lacks("criteria"):
        return
    terms = _TERMS[reservation.cloud]
    naming = f"{terms.naming} {reservation.name}"
    if reservation.market:
        why = f"A {reservation.market} takes only machines that are launched for it"
        yield Cause("Targeted", why, f"Replace the machine with one that has {naming}{terms.market_type}")
    elif not reservation.is_open:
        why = f"The reservation is {terms.targeted}, and the machine does not name it"
        yield Cause("Targeted", why, f"Replace the machine with one that has {naming}")
    elif machine.opts_out:
        why = f"The machine was launched with reservation {terms.opted_out}"
        yield Cause("PreferenceNone", why, f"Set {terms.opted_in}, and replace the machine")
    elif machine.target:
        why = f"The machine names another target, {machine.target}, and is not in it"
        yield Cause("OtherTarget", why, f"Replace it with one that has preference open, or {naming}")

"""Keeps blame off the machines that missing fields leave in doubt."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from earmark.audit.pairing import pairs
from earmark.inventory.account import Account, Machine, Offer, Reservation


class Candidates(NamedTuple):
    """The machines that could fill one reservation's idle slots. Each stands for one slot."""

    certain: list[Machine]
    """These run on demand, outside every reservation."""
    doubtful: list[Machine]
    """These may be spot, may sit in a reservation, or may be another kind of machine."""


def _has_unknown_attached_gpus(offer: Offer) -> bool:
    return offer.has_attached_gpus and offer.lacks("gpus")


def _places(offer: Offer) -> set[tuple[str, str]]:
    return {(offer.instance_type, offer.zone), (offer.instance_type, offer.traits.zone)}


def _doubtful_machines(account: Account) -> Iterator[Machine]:
    known_inside = Counter(machine.inside for machine in account.machines)
    # A machine can sit in a reservation unnoticed only where some slot in use is not accounted for.
    with_unknown_occupants = {
        place
        for reservation in account.reservations
        if reservation.total - reservation.idle > known_inside[reservation.id]
        for place in _places(reservation)
    }
    for machine in account.machines:
        if machine.inside or not machine.gaps:
            continue
        may_be_inside = machine.lacks("inside") and not machine.opts_out and _places(machine) & with_unknown_occupants
        if may_be_inside or machine.lacks("lifecycle") or _has_unknown_attached_gpus(machine):
            yield machine


def candidates(account: Account) -> dict[Reservation, Candidates]:
    """Return the machines for each reservation that has idle slots. Doubtful ones take the slots that are left."""
    doubtful = {machine.id for machine in _doubtful_machines(account)}
    comparable = [reservation for reservation in account.reservations if not _has_unknown_attached_gpus(reservation)]
    paired = pairs(Account(comparable, [machine for machine in account.machines if machine.id not in doubtful]))
    blamed = {machine.id for machines in paired.values() for machine in machines}
    unpaired: dict[tuple[str, str, bool], list[Machine]] = defaultdict(list)
    for machine in account.machines:
        if not machine.inside and machine.id not in blamed:
            unpaired[machine.region, machine.instance_type, machine.id in doubtful].append(machine)
    found = {}
    for reservation in sorted(account.reservations, key=lambda reservation: reservation.id):
        certain, left = paired.get(reservation, []), list[Machine]()
        for is_doubtful in (True, False) if _has_unknown_attached_gpus(reservation) else (True,):
            machines = unpaired[reservation.region, reservation.instance_type, is_doubtful]
            while machines and len(certain) + len(left) < reservation.idle:
                left.append(machines.pop())
        if reservation.idle:
            found[reservation] = Candidates(certain, left)
    return found

"""Pairs each idle slot with the on-demand machine that is most like it. Each is counted once."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

from earmark.inventory.account import Account, Machine, Offer, Reservation, Traits

_Alike = list[Machine]
"""Machines that differ in nothing that a reservation looks at."""

_Positions = tuple[int, ...]
"""Some of the fields of Traits, by position."""


def _type_and_region(offer: Offer) -> object:
    return offer.cloud, offer.region, offer.instance_type, offer.has_attached_gpus


def _required_traits(reservation: Reservation) -> _Positions:
    return tuple(position for position, trait in enumerate(reservation.traits) if trait is not None)


class _OnDemandMachines:
    """The unpaired machines of one instance type in one region, indexed on first need by any set of traits."""

    def __init__(self) -> None:
        self.remaining = 0
        self._groups: dict[tuple[Traits, str | None], _Alike] = {}
        self._indexes: dict[tuple[_Positions, bool], dict[object, list[_Alike]]] = {}

    def add(self, machine: Machine) -> None:
        self._groups.setdefault((machine.traits, machine.account), []).append(machine)
        self.remaining += 1

    def take(self, traits: Traits, compared: _Positions, accounts: frozenset[str] | None) -> Iterator[Machine]:
        """Yield and remove the machines that share the compared traits, in these accounts or else in any."""
        pick = itemgetter(*compared) if compared else lambda _: None
        by_account = accounts is not None
        if (index := self._indexes.get((compared, by_account))) is None:
            index = self._indexes[compared, by_account] = {}
            for (group_traits, account), alike in self._groups.items():
                index.setdefault((pick(group_traits), account if by_account else None), []).append(alike)
        for account in [None] if accounts is None else sorted(accounts):
            groups = index.get((pick(traits), account), [])
            while groups:
                if not groups[-1]:
                    groups.pop()
                    continue
                self.remaining -= 1
                yield groups[-1].pop()


def pairs(account: Account) -> dict[Reservation, list[Machine]]:
    """Return the machines that could fill each reservation's idle slots.

    Exact matches are paired first, then those that differ in one trait, and so on.
    """
    unfilled = [reservation for reservation in account.reservations if reservation.idle]
    # The one with the most requirements goes first, since another may take a machine that it cannot.
    unfilled.sort(
        key=lambda reservation: (-len(_required_traits(reservation)), not reservation.is_open, reservation.id)
    )
    on_demand = {_type_and_region(reservation): _OnDemandMachines() for reservation in unfilled}
    # A machine that opted out is the surest to blame, so it is added last, which makes it the first to be taken.
    for machine in sorted(account.machines, key=lambda machine: (not machine.opts_out, machine.id), reverse=True):
        if not machine.inside and (peers := on_demand.get(_type_and_region(machine))):
            peers.add(machine)
    paired: dict[Reservation, list[Machine]] = {reservation: [] for reservation in unfilled}
    for differences, respects_sharing in itertools.product(range(len(Traits._fields) + 1), (True, False)):
        unfilled = [
            reservation
            for reservation in unfilled
            if len(paired[reservation]) < reservation.idle and on_demand[_type_and_region(reservation)].remaining
        ]
        for reservation in unfilled:
            required, taken = _required_traits(reservation), paired[reservation]
            accounts = reservation.consumers if respects_sharing else None
            for compared in itertools.combinations(required, max(0, len(required) - differences)):
                matching = on_demand[_type_and_region(reservation)].take(reservation.traits, compared, accounts)
                taken += itertools.islice(matching, reservation.idle - len(taken))
    return paired

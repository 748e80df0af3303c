"""Pairs each idle slot with the on-demand machine that is most like it. Each is counted once."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

from earmark.inventory.account import Account, Machine, Offer, Reservation, Traits

_Alike = list[Machine]
"""Machines that differ in nothing that a reservation looks at."""


def _kind(offer: Offer) -> object:
    return offer.cloud, offer.region, offer.instance_type, offer.has_attached_gpus


def _compared(reservation: Reservation) -> tuple[int, ...]:
    return tuple(index for index, each in enumerate(reservation.traits) if each is not None)


class _Rented:
    """The machines of one instance type in one region, indexed on first need by any set of traits."""

    def __init__(self) -> None:
        self.groups: dict[tuple[Traits, str | None], _Alike] = {}
        self.left = 0
        self._indexes: dict[tuple[tuple[int, ...], bool], dict[object, list[_Alike]]] = {}

    def matching(self, traits: Traits, on: tuple[int, ...], accounts: frozenset[str] | None) -> Iterator[Machine]:
        """Each machine given is taken away."""
        pick, by_account = itemgetter(*on) if on else lambda _: None, accounts is not None
        if (index := self._indexes.get((on, by_account))) is None:
            index = self._indexes[on, by_account] = {}
            for (theirs, account), alike in self.groups.items():
                index.setdefault((pick(theirs), account if by_account else None), []).append(alike)
        for account in [None] if accounts is None else sorted(accounts):
            found = index.get((pick(traits), account), [])
            while found:
                if not found[-1]:
                    found.pop()
                    continue
                self.left -= 1
                yield found[-1].pop()


def pairs(account: Account) -> dict[Reservation, list[Machine]]:
    """Exact matches come first, then those that differ in one trait, and so on."""
    idle = [each for each in account.reservations if each.idle]
    # The fussiest first, since another may take a machine that it cannot.
    idle.sort(key=lambda each: (-len(_compared(each)), not each.is_open, each.id))
    rented = {_kind(each): _Rented() for each in idle}
    # One that opted out is the surest blame, so it is last, and the first to be taken.
    for machine in sorted(account.machines, key=lambda each: (not each.opts_out, each.id), reverse=True):
        if not machine.inside and (peers := rented.get(_kind(machine))):
            peers.groups.setdefault((machine.traits, machine.account), []).append(machine)
            peers.left += 1
    paired: dict[Reservation, list[Machine]] = {each: [] for each in idle}
    for differences, respects_sharing in itertools.product(range(len(Traits._fields) + 1), (True, False)):
        idle = [each for each in idle if len(paired[each]) < each.idle and rented[_kind(each)].left]
        for reservation in idle:
            compared, taken = _compared(reservation), paired[reservation]
            accounts = reservation.consumers if respects_sharing else None
            for same in itertools.combinations(compared, max(0, len(compared) - differences)):
                found = rented[_kind(reservation)].matching(reservation.traits, same, accounts)
                taken += itertools.islice(found, reservation.idle - len(taken))
    return paired

"""An account's findings, as `earmark audit -o json` prints them."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.audit.causes import Cause, causes
from earmark.audit.pairing import pairs
from earmark.audit.prices import Prices, costs
from earmark.inventory.account import Account, Machine, Reservation
from earmark.planner.refusals import plural
from earmark.planner.supply.gpus import time_text
from earmark.planner.supply.reservations import stamp

ENDING_WITHIN_DAYS = 7

_KINDS = ("IdleBesideOnDemand", "Idle", "Ending")


def audit(account: Account, prices: Prices, now: datetime, ending_within: timedelta) -> Json:
    findings = [*_idle(account, prices), *_ending(account, now, ending_within)]
    findings.sort(key=lambda each: (_KINDS.index(each["kind"]), -(each["hourlyCost"] or 0), each["reservation"]))
    idle = [each for each in findings if each["kind"] != "Ending"]
    unpriced = [each for each in idle if each["hourlyCost"] is None]
    unseen = [*account.unseen, *_unseen(account, now)]
    if unpriced:
        types = ", ".join(sorted({each["instanceType"] for each in unpriced}))
        unseen.append(f"The price of {types}. Give --price TYPE=DOLLARS, or the output of `earmark catalog`.")
    return {
        "findings": findings,
        **costs(sum(each["hourlyCost"] or 0.0 for each in idle)),
        "idleSlots": sum(each["slots"] for each in idle),
        "unpricedSlots": sum(each["slots"] for each in unpriced),
        "activeReservations": len(account.reservations),
        "runningInstances": len(account.machines),
        "unseen": unseen,
    }


def _finding(kind: str, of: Reservation, found: tuple[Cause, ...], slots: int, machines: list[Machine]) -> Json:
    return {
        "kind": kind,
        "cause": found[0].name,
        "causes": list(dict.fromkeys(each.name for each in found)),
        "cloud": of.cloud,
        "owner": of.account,
        "reservation": of.name,
        "instanceType": of.instance_type,
        "zone": of.zone,
        "slots": slots,
        "instances": [
            {"id": each.id if each.cloud == "aws" else each.name, "name": each.name, "zone": each.zone}
            for each in machines
        ],
        "endTime": of.end_time and time_text(of.end_time),
        "why": " ".join(f"{each.why}." for each in found),
        "cure": " ".join(f"{each.cure}." for each in found),
    }


def _idle(account: Account, prices: Prices) -> Iterator[Json]:
    for reservation, machines in pairs(account).items():
        price, by_cause = prices.of(reservation), dict[tuple[Cause, ...], list[Machine]]()
        for each in machines:
            by_cause.setdefault(causes(reservation, each), []).append(each)
        for found, alike in by_cause.items():
            cost = costs(price and price * len(alike))
            yield _finding("IdleBesideOnDemand", reservation, found, len(alike), alike) | cost
        if left := reservation.idle - len(machines):
            cure = "Move work onto it" + ("" if reservation.market else ", or shrink or cancel it")
            cause = Cause("NoDemand", "No on-demand machine of its type is left in its region to take the slot", cure)
            yield _finding("Idle", reservation, (cause,), left, []) | costs(price and price * left)


def _ending(account: Account, now: datetime, within: timedelta) -> Iterator[Json]:
    inside: dict[str | None, list[Machine]] = {}
    for machine in sorted(account.machines, key=lambda each: each.id):
        inside.setdefault(machine.inside, []).append(machine)
    for each in account.reservations:
        machines = inside.get(each.id, [])
        if each.end_time and each.end_time - now <= within and (used := max(len(machines), each.total - each.idle)):
            ends = f"It ends at {stamp(each.end_time)} under {plural(used, 'running machine')}"
            if each.market:
                cause = Cause("Reclaimed", f"{ends}, which the cloud will take away", "Extend it, or move the work")
            else:
                why = f"{ends}, which will run on with no guarantee that one can be replaced"
                cause = Cause("Lapses", why, "Extend it if the work needs that guarantee")
            yield _finding("Ending", each, (cause,), used, machines) | costs(0.0)


def _unseen(account: Account, now: datetime) -> Iterator[str]:
    known = {each.id for each in account.reservations}
    if absent := sorted({each.inside for each in account.machines if each.inside} - known):
        more = f" and {len(absent) - 3} more" if absent[3:] else ""
        yield f"Reservation {', '.join(absent[:3])}{more}, which instances sit in. Another account may own it."
    if ended := sum(each.end_time is not None and each.end_time <= now for each in account.reservations):
        yield f"What became of {plural(ended, 'reservation')} whose end has passed. They are shown as they were listed."
    if any(each.idle and each.market for each in account.reservations):
        yield "What Capacity Blocks, calendar and interruptible reservations cost. They are valued as on-demand."
    if any(
        e.idle and (e.traits.platform not in (None, "Linux/UNIX") or e.traits.tenancy != "default")
        for e in account.reservations
    ):
        yield "Surcharges for licences and tenancy. List prices are for Linux on shared hardware."

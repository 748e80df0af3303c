"""`earmark audit`: idle reservations in a cloud account, and why they are idle. It only reads."""

import asyncio
import math
from datetime import datetime, timedelta
from pathlib import Path

from earmark.api.base import Json
from earmark.audit.findings import audit
from earmark.cli.output import complain, dollars, print_csv, print_json, print_table, say
from earmark.clouds.cloud import CloudError, Driver
from earmark.clouds.drivers import open_driver
from earmark.errors import BadInputError
from earmark.files.accounts import MAX_BYTES, SavedAccount
from earmark.files.documents import documents_in, without_collecting
from earmark.planner.refusals import plural

ABOVE_THE_LIMIT = 3

_COLUMNS = ("kind", "cause", "cloud", "owner", "reservation", "instanceType", "zone", "slots", "instances", "endTime")
_NAMED = 5


def parse_prices(given: list[str]) -> dict[str, float]:
    prices = {}
    for each in given:
        name, _, amount = (part.strip() for part in each.partition("="))
        try:
            prices[name] = float(amount.removeprefix("$"))
        except ValueError:
            prices[name] = math.nan
        if not (name and 0 <= prices[name] < 1e6):
            raise BadInputError(f"--price: {each!r} is not TYPE=DOLLARS, such as p5.48xlarge=55.04")
    return prices


async def _read_cloud(saved: SavedAccount, provider: str, scopes: list[str], now: datetime) -> list[str]:
    """Returns what could not be read."""
    if not scopes:
        return []
    driver: Driver = await open_driver(provider)
    failures, homes = [], {}
    for scope, found in zip(
        scopes, await asyncio.gather(*map(driver.inventory, scopes), return_exceptions=True), strict=True
    ):
        if isinstance(found, CloudError):
            failures.append(f"{scope}: {found}")
        elif isinstance(found, BaseException):
            raise found
        else:
            for each in found.records:
                saved.records.add(scope, each)
            saved.records.unseen += [f"{scope}: the cloud did not answer for {each}." for each in found.unreachable]
            homes[scope] = scope if provider == "GKE" else None
    idle = (each for each in saved.records.account(now).reservations if each.idle and saved.prices.of(each) is None)
    for region, project in {
        e.region: homes.get(e.account or "") for e in idle if {e.region, e.account} & homes.keys()
    }.items():
        try:
            catalogue = await driver.catalogue(region, project)
            saved.prices.listed |= {(region, name): float(e.price) for name, e in catalogue.items() if e.price}
        except CloudError as error:
            saved.records.unseen.append(f"The prices of {region}: {error}")
    return failures


def run(
    paths: list[Path],
    regions: list[str],
    projects: list[str],
    prices: dict[str, float],
    now: datetime,
    ending_within: timedelta,
    fail_above: float | None,
    output: str,
) -> int:
    with without_collecting():
        saved = SavedAccount(documents_in(paths, MAX_BYTES))
        saved.prices.stated |= prices
        failures = asyncio.run(_read_cloud(saved, "EKS", regions, now)) if regions else []
        failures += asyncio.run(_read_cloud(saved, "GKE", projects, now)) if projects else []
        saved.records.unseen += failures
        data = audit(saved.records.account(now), saved.prices, now, ending_within) | {"errors": saved.errors}
    if output == "json":
        print_json(data)
    elif output == "csv":
        _print_csv(data)
    elif data["activeReservations"] or not (failures or saved.errors):
        _print_text(data)
    for each in (*saved.errors, *failures):
        complain(each)
    if saved.errors or failures:
        return 2 if saved.errors else 1
    return ABOVE_THE_LIMIT if fail_above is not None and _is_above(data, fail_above) else 0


def _is_above(data: Json, limit: float) -> bool:
    if data["monthlyCost"] > limit:
        complain(f"idle reservations cost {dollars(data['monthlyCost'])} a month, above {dollars(limit)}")
    elif data["unpricedSlots"]:
        complain(f"{plural(data['unpricedSlots'], 'idle slot')} of unknown price may cost more than {dollars(limit)}")
    return bool(data["monthlyCost"] > limit or data["unpricedSlots"])


def _print_csv(data: Json) -> None:
    columns = (*_COLUMNS, "hourlyCost", "monthlyCost", "why", "cure")
    rows = (each | {"instances": " ".join(one["id"] for one in each["instances"])} for each in data["findings"])
    print_csv(columns, (["unknown" if row[c] is None and "Cost" in c else row[c] for c in columns] for row in rows))
    for each in data["unseen"]:
        complain(each, "not seen")


def _print_text(data: Json) -> None:
    def cost(finding: Json, field: str) -> str | None:
        return None if finding["kind"] == "Ending" else dollars(finding[field])

    print_table(
        ("", "finding", "cause", "reservation", "type", "zone", "slots", "per hour", "per month"),
        (
            (n, *(e[c] for c in ("kind", "cause", *_COLUMNS[4:8])), cost(e, "hourlyCost"), cost(e, "monthlyCost"))
            for n, e in enumerate(data["findings"], 1)
        ),
    )
    for number, each in enumerate(data["findings"], 1):
        say(f"{number}. {each['reservation']}: {each['why']}")
        names = [e["id"] if e["name"] == e["id"] else f"{e['id']} ({e['name']})" for e in each["instances"][:_NAMED]]
        if names:
            more = len(each["instances"]) - len(names)
            say(f"   Instances: {', '.join(names)}{f' and {more} more' if more else ''}")
        say(f"   Cure: {each['cure']}")
        say()
    read = f"{plural(data['activeReservations'], 'active reservation')}"
    if not data["idleSlots"]:
        say(f"No slot is idle in {read}.")
    elif data["idleSlots"] == data["unpricedSlots"]:
        say(f"Idle: {plural(data['idleSlots'], 'slot')} in {read}, at an unknown cost.")
    else:
        without = f", without {plural(data['unpricedSlots'], 'slot')} of unknown price" if data["unpricedSlots"] else ""
        amounts = f"{dollars(data['hourlyCost'])} an hour, {dollars(data['monthlyCost'])} a month"
        say(f"Idle: {plural(data['idleSlots'], 'slot')} in {read}. {amounts}{without}.")
    for each in data["unseen"]:
        say(f"Not seen: {each}")

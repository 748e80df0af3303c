"""`earmark report`: what the fleet has used, left idle and rented."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

from earmark.accounting import usage
from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.cli.live import config_of
from earmark.cli.output import dollars, print_csv, print_json, print_table, say
from earmark.errors import EarmarkError
from earmark.kube import apis
from earmark.kube.client import Client


async def _read(kubeconfig: Path | None) -> Json:
    async with Client(config_of(kubeconfig)) as client:
        if (found := usage.usage_in(await client.get(apis.CONFIG_MAPS, usage.KEY))) is None:
            raise EarmarkError("nothing has been counted yet: no controller has planned this fleet")
        clusters, _ = await client.list(apis.api_of(InferenceCluster))
    simulated = kubeconfig is None or any(each.get("status", {}).get("simulated") for each in clusters)
    return {"simulated": simulated} | usage.totals_of(found, datetime.now(UTC))


def run(kubeconfig: Path | None, output: str) -> None:
    data = asyncio.run(_read(kubeconfig))
    if output == "json":
        print_json(data)
    elif output == "csv":
        sorts = {"reservation": data["reservations"], "namespace": data["namespaces"], "fleet": [data]}
        columns = list(dict.fromkeys(name for each in usage.QUANTITIES.values() for name in each))
        rows = ([sort, each.get("name"), *map(each.get, columns)] for sort, own in sorts.items() for each in own)
        print_csv(("of", "name", *columns), rows)
    else:
        _print_text(data)


def _cost(amount: float, unpriced_hours: float) -> str:
    return dollars(amount) if not unpriced_hours else f"over {dollars(amount)}" if amount else "unknown"


def _print_text(data: Json) -> None:
    say(f"From {data['from']} to {data['to']}.{' The cloud and its machines are simulated.' * data['simulated']}")
    say()
    print_table(
        ("reservation", "used GPU-hours", "idle GPU-hours", "used", "idle cost"),
        (
            (
                each["name"],
                f"{each['usedGpuHours']:,.2f}",
                f"{each['idleGpuHours']:,.2f}",
                f"{each['usedNodeHours'] / paid:.0%}"
                if (paid := each["usedNodeHours"] + each["idleNodeHours"])
                else None,
                _cost(each["idleCost"], each["unpricedNodeHours"]),
            )
            for each in sorted(data["reservations"], key=lambda each: -each["idleCost"])
        ),
    )
    print_table(
        ("namespace", "reserved GPU-hours", "rented GPU-hours", "rented cost"),
        (
            (e["name"], f"{e['reservedGpuHours']:,.2f}", f"{e['rentedGpuHours']:,.2f}", dollars(e["rentedCost"]))
            for e in sorted(data["namespaces"], key=lambda each: -each["rentedCost"])
        ),
    )
    idle = _cost(data["idleCost"], sum(each["unpricedNodeHours"] for each in data["reservations"]))
    say(f"Idle reservations: {idle}. On-demand: {dollars(data['onDemandCost'])}. Spot: {dollars(data['spotCost'])}.")
    if data["unpricedNodeHours"]:
        say(f"That leaves out {data['unpricedNodeHours']:,.2f} node-hours of unknown price.")

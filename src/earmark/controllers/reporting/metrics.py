"""The controller's Prometheus metrics, worked out at each scrape from what its loops last found."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic.alias_generators import to_snake

from earmark.accounting.usage import QUANTITIES, totals_of
from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.controller import Controller

# Prometheus gives the label `namespace` to the controller's own.
_LABELS = {"reservations": ["reservation"], "namespaces": ["tenant"], "fleet": []}
_PREFIXES = {"reservations": "reservation_", "namespaces": "tenant_", "fleet": ""}

GAUGES = {
    "reservations": {
        "used_gpus": ("usedGpus", "GPUs that pods hold."),
        "idle_gpus": ("idleGpus", "GPUs that are paid for and that no pod holds."),
        "empty_slots": ("emptySlots", "Slots that hold nobody's machine."),
        "idle_dollars_per_hour": ("idleHourlyCost", "What is idle, at the on-demand price. Absent if that is unknown."),
        "on_demand_nodes_of_type": ("onDemandNodesOfItsType", "On-demand nodes of its type, anywhere in the fleet."),
        "nowhere_to_go": ("nowhereToGo", "1 if it ends within a week and some of its replicas fit nowhere else."),
        "drain_timestamp_seconds": ("drainTime", "When its drain window opens."),
        "end_timestamp_seconds": ("endTime", "When it ends."),
    },
    "namespaces": {
        "reserved_gpus": ("reservedGpus", "GPUs that it holds in reservations."),
        "rented_gpus": ("rentedGpus", "GPUs that it holds on on-demand and spot nodes."),
        "rented_dollars_per_hour": ("rentedHourlyCost", "Its share of those nodes' price."),
    },
    "fleet": {
        "on_demand_dollars_per_hour": ("onDemandHourlyCost", "The price of all on-demand nodes."),
        "spot_dollars_per_hour": ("spotHourlyCost", "The price of all spot nodes."),
        "unpriced_nodes": ("unpricedNodes", "Rented nodes whose price is unknown."),
    },
}


def _rows(data: Json, sort: str) -> Iterator[tuple[list[str], Json]]:
    return iter([([], data)]) if sort == "fleet" else (([each["name"]], each) for each in data[sort])


def _money(context: Context) -> Iterator[Metric]:
    for sort, gauges in GAUGES.items() if context.overview else ():
        for name, (field, meaning) in gauges.items():
            gauge = GaugeMetricFamily(f"earmark_{_PREFIXES[sort]}{name}", meaning, labels=_LABELS[sort])
            for names, row in _rows(context.overview or {}, sort):
                if (value := row[field]) is not None:
                    gauge.add_metric(
                        names, datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value
                    )
            yield gauge
    totals = totals_of(context.usage, context.clock.now()) if context.usage else {}
    for sort, fields in QUANTITIES.items() if totals else ():
        for field in fields:
            name = f"earmark_{_PREFIXES[sort]}{to_snake(field).replace('cost', 'dollars')}"
            counter = CounterMetricFamily(name, f"The {field} of `earmark report`.", labels=_LABELS[sort])
            for names, row in _rows(totals, sort):
                counter.add_metric(names, row[field])
            yield counter


def _work(loops: Sequence[Controller]) -> Iterator[Metric]:
    waiting = GaugeMetricFamily("earmark_queue_depth", "Objects that wait for a loop.", labels=["loop"])
    runs = CounterMetricFamily("earmark_reconciles", "Objects that a loop has handled.", labels=["loop"])
    failures = CounterMetricFamily("earmark_reconcile_errors", "Those that failed, and are retried.", labels=["loop"])
    seconds = CounterMetricFamily("earmark_reconcile_seconds", "The time that they took.", labels=["loop"])
    for queue in (each.queue for each in loops):
        waiting.add_metric([queue.name], queue.depth)
        for family, value in zip((runs, failures, seconds), queue.tally, strict=True):
            family.add_metric([queue.name], value)
    yield from (waiting, runs, failures, seconds)


def metrics(context: Context, loops: Sequence[Controller], *, leads: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("earmark_leader", "1 on the controller that acts.", leads)
    reachable = GaugeMetricFamily("earmark_cluster_reachable", "1 if it answers and is cached.", labels=["cluster"])
    for each in context.store.everything(InferenceCluster):
        reachable.add_metric([each.name], context.connections.get(each.name) is not None)
    yield reachable
    if context.plan:
        unplaced = sum(each.replicas for each in context.plan.unplaced.values())
        yield GaugeMetricFamily("earmark_unplaced_replicas", "Replicas that fit nowhere.", unplaced)
    if context.preview:
        yield GaugeMetricFamily(
            "earmark_withheld_actions", "What an observer would do.", len(context.preview["actions"])
        )
    yield from _work(loops)
    yield from _money(context)

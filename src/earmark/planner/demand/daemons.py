"""DaemonSets, which take their share of every node that they select, and their record in a cluster's status."""

import contextlib
from collections import Counter
from collections.abc import Iterable

import orjson

from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError
from earmark.planner.demand.pod_needs import PodNeeds, needs_of_record, record_of

Daemons = tuple[tuple[str | None, PodNeeds], ...]
"""What each DaemonSet's pod needs, with its cluster or None for all."""


def daemon_record(needs: PodNeeds) -> str:
    """Return a DaemonSet's entry for `status.daemonSets`: those fields of its pod template that placement reads."""
    return record_of(needs)


def with_recorded(given: Daemons, clusters: Iterable[InferenceCluster]) -> Daemons:
    """Add the DaemonSets that these clusters' statuses record, apart from any that is among those given."""
    daemons = list(given)
    for cluster in clusters:
        recorded: Counter[PodNeeds] = Counter()
        for record in cluster.status.daemon_sets.values():
            with contextlib.suppress(orjson.JSONDecodeError, InvalidError):
                if isinstance(template := orjson.loads(record), dict):
                    recorded[needs_of_record(template)] += 1
        recorded -= Counter(needs for where, needs in given if where in (None, cluster.name))
        daemons += [(cluster.name, needs) for needs in recorded.elements()]
    return tuple(daemons)

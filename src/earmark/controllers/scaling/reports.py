"""Reads the load reports of one cluster's gateway pods, and judges their age by the controller's own clock."""

from datetime import datetime
from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.core import is_deleting, is_ready
from earmark.api.gateway_load import LOADS, RENEW_SECONDS, LoadReport, load_reports_in
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis

STALE_SECONDS = 2.5 * RENEW_SECONDS
"""A pod may miss one renewal."""


class _Seen(NamedTuple):
    """A pod's report, and when it was first seen."""

    value: str
    report: LoadReport | None
    at: float
    is_dated: bool
    """False if it was already there when reading began, so that it may be of any age."""


class Reading(NamedTuple):
    """What one gateway's pods say."""

    reports: list[LoadReport]
    missing: str | None
    """What is wrong, if the reports may not cover every request. It completes a sentence about the gateway."""
    has_pods: bool


class ReportReader:
    """The reports on one cluster."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seen: dict[str, _Seen] = {}
        self._contact: object = None
        """It differs after any gap in which a report could have been written unseen."""

    def read(self, connection: Connection, *, are_renewed: bool) -> Reading:
        """Return the reports that count.

        Only pods with a route to an autoscaled deployment renew theirs. Others write nothing until they have a request.
        """
        self._take_in(connection)
        may_be_silent = not are_renewed and connection.get(apis.CONFIG_MAPS, LOADS) is not None
        reports, problems, has_pods = [], [], False
        for pod in connection.proxy_pods("gateway"):
            name = pod["metadata"]["name"]
            seen, problem = self._seen.get(name), None
            if seen is None:
                problem = None if may_be_silent else "has not reported its load"
            elif seen.report is None:
                problem = "has a load report that does not parse"
            elif are_renewed and self._clock.monotonic() - seen.at > STALE_SECONDS:
                problem = f"has not renewed its load report for {STALE_SECONDS:g}s"
            elif are_renewed and not seen.is_dated:
                problem = "has yet to renew its load report"
            is_serving = _may_have_requests(pod, self._clock.now())
            # A pod that fails its readiness probe keeps the requests that it has, and may go on reporting them.
            is_current = are_renewed and problem is None
            if seen and seen.report and (is_serving or is_current):
                reports.append(seen.report)
            if is_serving and problem:
                problems.append(f"has a pod, {name}, that {problem}")
            has_pods |= is_serving
        return Reading(reports, next(iter(problems), None) if has_pods else "has no ready pod", has_pods)

    def _take_in(self, connection: Connection) -> None:
        contact = connection.id, connection.informers[apis.CONFIG_MAPS].interruptions
        is_dated, self._contact = contact == self._contact, contact
        values = (connection.get(apis.CONFIG_MAPS, LOADS) or {}).get("binaryData") or {}
        changed = {
            pod: value for pod, value in values.items() if pod not in self._seen or self._seen[pod].value != value
        }
        reports, now = load_reports_in({"binaryData": changed}), self._clock.monotonic()
        self._seen = {
            pod: _Seen(value, reports.get(pod), now, is_dated) if pod in changed else self._seen[pod]
            for pod, value in values.items()
        }


def _may_have_requests(pod: Json, now: datetime) -> bool:
    """Return whether a pod serves or drains. One that is past its deadline is waiting for a kubelet that has gone."""
    if not is_deleting(pod):
        return is_ready(pod)
    is_running = pod.get("status", {}).get("phase") == "Running"
    return is_running and now <= datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])

"""Reports this pod's load, for the autoscaler and for the controller's gauge."""

import logging
import time
from collections.abc import Collection

from earmark.api.base import Json
from earmark.api.gateway_load import LOADS, LoadReport, load_reports_in
from earmark.api.route_table import encoded, pack
from earmark.gateway import load_stats
from earmark.gateway.envoy import Envoy
from earmark.gateway.load_tracker import SAMPLE_SECONDS, LoadTracker
from earmark.kube.apis import CONFIG_MAPS
from earmark.kube.client import Client

log = logging.getLogger(__name__)

_ROOM_BYTES = 768 * 2**10
"""What all pods share of the ConfigMap's megabyte. The rest is for new pods, until the others have seen them."""


class LoadReporter:
    """One gateway pod's load report, and the writing of it."""

    def __init__(self, client: Client, pod: str) -> None:
        self._client = client
        self._pod = pod
        self._tracker = LoadTracker()
        self._stored: LoadReport | None = None
        """What the ConfigMap has for this pod, once that is known."""
        self._is_renewing = False
        self._share_bytes = _ROOM_BYTES

    async def report(self, envoy: Envoy, autoscaled: Collection[str]) -> float:
        """Take a sample, and write the report if it is due. Return the seconds until the next sample."""
        # Without a reading nothing is renewed, so the controller learns that the load is unknown.
        if (metrics := await envoy.metrics(load_stats.PREFIX)) is not None:
            now = time.time()
            self._tracker.add(load_stats.reading_of(metrics), autoscaled, now)
            is_due = self._tracker.is_due(now) or (autoscaled and not self._is_renewing)
            if is_due and await self._write(autoscaled):
                self._tracker.mark_reported(now)
                self._is_renewing = bool(autoscaled)
        return SAMPLE_SECONDS - time.time() % SAMPLE_SECONDS

    async def _write(self, autoscaled: Collection[str]) -> bool:
        """Write the report, unless there is nothing to say. Return False if the ConfigMap does not exist."""
        if self._stored is None:  # An earlier container of this pod may have left a load there.
            config_map = await self._client.get(CONFIG_MAPS, LOADS)
            self._stored = load_reports_in(config_map).get(self._pod, LoadReport())
            self._note_share(config_map)
        report = LoadReport(sequence=self._stored.sequence + 1, services=self._tracker.loads())
        if autoscaled or report.services or self._stored.services:
            value = encoded(fitted(report, autoscaled, self._share_bytes))
            self._stored = report  # A patch that fails may have been applied all the same.
            if not (config_map := await self._client.patch(CONFIG_MAPS, LOADS, {"binaryData": {self._pod: value}})):
                return False
            self._note_share(config_map)
        return True

    def _note_share(self, config_map: Json | None) -> None:
        self._share_bytes = _ROOM_BYTES // len({self._pod, *((config_map or {}).get("binaryData") or ())})


def fitted(report: LoadReport, autoscaled: Collection[str], most_bytes: int) -> LoadReport:
    """Return the report, less as many of the least busy services as it takes to fit. Autoscaled ones always stay."""
    loads = report.services
    optional = sorted(
        (service for service in loads if service not in autoscaled),
        key=lambda service: (loads[service].waiting, sum(loads[service].in_flight.values())),
    )
    while optional and len(pack(report)) > most_bytes:
        count = len(optional) // 4 + 1
        dropped, optional = set(optional[:count]), optional[count:]
        kept = {service: load for service, load in report.services.items() if service not in dropped}
        report = report.model_copy(update={"services": kept})
    if left_out := len(loads) - len(report.services):
        log.warning("the load report has no room for the least busy services left_out=%s", left_out)
    return report

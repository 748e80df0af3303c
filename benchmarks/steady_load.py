"""A steady, noisy load for the large fleet, as one gateway pod would report it.

Requests arrive at random and last 10 seconds on average. No Envoy runs, but the gateway's own tracker samples the
requests in flight, and decides what to report and when.
"""

import asyncio
import math
import time

import numpy as np

from earmark.api.gateway_load import LOADS, LoadReport
from earmark.api.route_table import encoded, proxy_name
from earmark.gateway.load_stats import Reading, Series
from earmark.gateway.load_tracker import SAMPLE_SECONDS, LoadTracker

TARGET = 100
_REQUEST_SECONDS = 10


class SteadyLoad:
    def __init__(self, deployments):
        """`deployments` are keys, each with a service of the same name.

        Each mean is about half way through what one or two replicas hold, so that noise alone needs no other count.
        """
        self._random, self._tracker = np.random.default_rng(1), LoadTracker()
        self._series = [Series("/".join(key), key[1]) for key in deployments]
        self._services = {series.service for series in self._series}
        self.replicas = self._random.integers(1, 3, len(deployments)).tolist()
        self.means = TARGET * (np.array(self.replicas) - self._random.uniform(0.5, 0.7, len(deployments)))
        self._in_flight = self._random.poisson(self.means)
        self._totals = self._in_flight
        self.reports = 0

    def sample(self, now):
        """Let one sample's time pass, and return the pod's report if one is due."""
        staying = math.exp(-SAMPLE_SECONDS / _REQUEST_SECONDS)
        arrivals = self._random.poisson(self.means * (1 - staying))
        self._in_flight = self._random.binomial(self._in_flight, staying) + arrivals
        self._totals = self._totals + arrivals
        active, totals = (dict(zip(self._series, one.tolist(), strict=True)) for one in (self._in_flight, self._totals))
        self._tracker.add(Reading(active, totals, {}), self._services, now)
        if not self._tracker.is_due(now):
            return None
        self.reports += 1
        report = LoadReport(sequence=self.reports, services=self._tracker.loads())
        self._tracker.mark_reported(now)
        return report

    async def keep_reporting(self, clusters, name):
        """Write the reports to a simulated cluster, once it has the gateway."""
        while True:
            await asyncio.sleep(SAMPLE_SECONDS - time.time() % SAMPLE_SECONDS)
            cluster = clusters.clusters.get(name)
            if cluster and cluster.get("configmaps", LOADS) and (report := self.sample(time.time())):
                cluster.apply("configmaps", LOADS, {"binaryData": {proxy_name("gateway"): encoded(report)}})

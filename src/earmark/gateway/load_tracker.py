"""Turns readings of Envoy's statistics into each service's load, and says when that is worth reporting.

A figure is a mean of recent samples, and is never rounded up. Noise is left for the renewal, which restates every
figure, so a lasting change of any size is reported by then. Only a change that chance would not explain goes sooner.
"""

import math
from collections import deque
from collections.abc import Collection
from statistics import fmean

from earmark.api.gateway_load import RENEW_SECONDS, ServiceLoad
from earmark.gateway.load_stats import Reading, Series

SAMPLE_SECONDS = 1.0

_RENEW_EVERY = RENEW_SECONDS * 0.8
_SOME = 0.01
"""The load of requests that were too short for any sample to see."""
_CONFIRMING, _SETTLING, _FLAT, _QUIET = 3, 6, 8, 10
"""How many samples show a jump, see out its rise, show a load with no noise, and show that a load has ended."""
_REPORT_GAP_SECONDS = 3.0
"""The least time between two reports, unless a request has begun to wait."""
_REFUSAL_SECONDS = 45.0
"""How long a refusal counts where requests are not held. KEDA looks every 30 seconds, at a gauge that is scraped."""


class _Samples:
    """One series' samples since it last jumped."""

    def __init__(self, *, is_waiting: bool) -> None:
        self._is_waiting = is_waiting
        self._values: deque[float] = deque(maxlen=round(_RENEW_EVERY / SAMPLE_SECONDS))
        self._since_jump = 0
        self.quiet = 0
        """How many samples ago it last had a request."""
        self.reported: float | None = None

    def add(self, value: float, *, had_request: bool) -> bool:
        """Add a sample, and return whether the reported figure is now too far out to wait for the renewal."""
        self._values.append(value)
        self._since_jump += 1
        self.quiet = 0 if value or had_request else self.quiet + 1
        if self.reported is None or self.has_ended:
            return True
        latest = self._latest(_CONFIRMING)
        # Independent callers make a Poisson count, which is seldom four standard deviations from its mean.
        noise = 4 * math.sqrt(self.reported) + 2
        has_jumped = min(latest) > self.reported + noise or max(latest) < self.reported - noise
        if has_jumped or self._since_jump == _SETTLING:
            self._values = deque(latest, self._values.maxlen)
            self._since_jump = 0 if has_jumped else self._since_jump
            return abs(self.figure - self.reported) > 0.5
        return self.reported >= 1 and self.quiet >= (1 if self._is_waiting else _QUIET)

    def _latest(self, count: int) -> list[float]:
        return list(self._values)[-count:]

    @property
    def figure(self) -> float:
        """The load to report. A mean of waiting requests would count them again once they were in flight."""
        is_exact = self._is_waiting or len(set(self._latest(_FLAT))) == 1
        return math.floor(100 * (self._values[-1] if is_exact else fmean(self._values))) / 100

    @property
    def has_ended(self) -> bool:
        """Whether to leave it out. That is not at once, or each of a few scattered requests would cause two writes."""
        return self.quiet >= (_QUIET if self._is_waiting else _RENEW_EVERY / SAMPLE_SECONDS)


class LoadTracker:
    """One gateway pod's load. Times are in seconds since the epoch."""

    def __init__(self) -> None:
        self._series: dict[Series, _Samples] = {}
        self._last = Reading({}, {}, {})
        self._refused_at: dict[str, float] = {}
        self._reported_at = -math.inf
        self._has_changed = self._has_begun_to_wait = False

    def add(self, reading: Reading, autoscaled: Collection[str], now: float) -> None:
        """Take one sample. `autoscaled` has the services whose requests are held."""
        values: dict[Series, float] = {series: count for series, count in reading.active.items() if count}
        for service, count in self._refusals(reading, autoscaled, now).items():
            values[Series(service, None)] = values.get(Series(service, None), 0) + count
        used = {series for series, total in reading.totals.items() if total != self._last.totals.get(series, 0)}
        self._last = reading
        for series in values.keys() | used | self._series.keys():
            is_waiting, value = series.deployment is None, values.get(series, 0)
            if (samples := self._series.get(series)) is None:
                samples = self._series[series] = _Samples(is_waiting=is_waiting)
            self._has_changed |= samples.add(value, had_request=series in used)
            if is_waiting and value and not samples.reported:
                self._has_changed = self._has_begun_to_wait = True

    def _refusals(self, reading: Reading, autoscaled: Collection[str], now: float) -> dict[str, int]:
        """Return, by service, the refused requests that count as waiting in this sample."""
        increases = {service: total - self._last.refused.get(service, 0) for service, total in reading.refused.items()}
        latest = {service: increase for service, increase in increases.items() if increase > 0}
        self._refused_at = {
            service: time
            for service, time in (self._refused_at | dict.fromkeys(latest, now)).items()
            if service not in autoscaled and now - time < _REFUSAL_SECONDS
        }
        return dict.fromkeys(self._refused_at, 1) | latest

    def is_due(self, now: float) -> bool:
        """Return whether it is time for a report.

        All pods renew at the same moments, so their figures add up even while a steady load moves between them.
        """
        is_renewal = now // _RENEW_EVERY != self._reported_at // _RENEW_EVERY
        may_report = self._has_begun_to_wait or now - self._reported_at >= _REPORT_GAP_SECONDS
        return is_renewal or (self._has_changed and may_report)

    def loads(self) -> dict[str, ServiceLoad]:
        """Return the load of each service that has had a request lately."""
        in_flight: dict[str, dict[str, float]] = {}
        waiting: dict[str, float] = {}
        for (service, deployment), samples in self._series.items():
            if samples.has_ended:
                continue
            if deployment is None:
                waiting[service] = samples.figure
            else:
                in_flight.setdefault(service, {})[deployment] = max(samples.figure, _SOME)
        return {
            service: ServiceLoad(
                in_flight=in_flight.get(service, {}),
                waiting=waiting.get(service) or (0 if service in in_flight else _SOME),
            )
            for service in sorted(in_flight.keys() | waiting.keys())
        }

    def mark_reported(self, now: float) -> None:
        """Note that the controller has what `loads` returned."""
        self._series = {series: samples for series, samples in self._series.items() if not samples.has_ended}
        for samples in self._series.values():
            samples.reported = samples.figure
        self._reported_at, self._has_changed, self._has_begun_to_wait = now, False, False

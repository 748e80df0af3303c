"""Kubernetes' Horizontal Pod Autoscaler, as the baseline that a replay compares Earmark with.

It is an HPA with no `behavior`, on an External metric of requests in flight with an `AverageValue` target. An HPA
does not go between zero and one, so with `minReplicas: 0` those two steps are taken as KEDA takes them.
"""

import math
from collections import deque
from datetime import datetime, timedelta

from earmark.api.autoscaling import Autoscaling

DEFAULT_WINDOW = timedelta(minutes=5)
"""The default of kube-controller-manager's `--horizontal-pod-autoscaler-downscale-stabilization`."""

_TOLERANCE = 0.1
_SCALE_UP_FACTOR, _SCALE_UP_MINIMUM = 2, 4
_KEDA_COOLDOWN = timedelta(minutes=5)


class HorizontalPodAutoscaler:
    """One deployment's HPA, which remembers its recent recommendations."""

    def __init__(self, spec: Autoscaling, window: timedelta = DEFAULT_WINDOW) -> None:
        self._spec, self._window = spec, window
        self._recommendations: deque[tuple[datetime, int]] = deque()
        """Those of the window that no later one equals or exceeds, so the first is the highest."""
        self._active_at: datetime | None = None

    def sync(self, now: datetime, load: float, replicas: int, existing: int) -> int:
        """Return the next count. `replicas` is the scale subresource's spec, and `existing` is its status."""
        spec = self._spec
        if load > 0:
            self._active_at = now
        if spec.min_replicas == 0:
            if self._active_at is None or now - self._active_at > _KEDA_COOLDOWN:
                return 0
            if replicas == 0:
                return 1
        highest = self._stabilized(now, self._recommendation(load, existing))
        return spec.bounded(max(1, min(highest, max(_SCALE_UP_FACTOR * replicas, _SCALE_UP_MINIMUM))))

    def _recommendation(self, load: float, existing: int) -> int:
        target = self._spec.target_concurrency
        if existing and 1 - _TOLERANCE <= load / (target * existing) <= 1 + _TOLERANCE:
            return existing
        return math.ceil(load / target)

    def _stabilized(self, now: datetime, recommendation: int) -> int:
        """Record a recommendation, and return the highest of the window."""
        recent = self._recommendations
        while recent and recent[-1][1] <= recommendation:
            recent.pop()
        recent.append((now, recommendation))
        while now - recent[0][0] > self._window:
            recent.popleft()
        return recent[0][1]

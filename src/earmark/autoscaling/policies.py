"""The ways in which a replay can set each deployment's count."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api.autoscaling import Autoscaling
from earmark.autoscaling.decision import Capacity, decide
from earmark.autoscaling.history import LoadHistory
from earmark.autoscaling.hpa import DEFAULT_WINDOW, HorizontalPodAutoscaler

Scaler = Callable[[datetime, float, Capacity, int], int]
"""Gives one deployment's next count from the time, its load, its capacity, and the replicas of it that exist."""


class Policy(NamedTuple):
    """What sets the counts in a replay."""

    scaler_for: Callable[[str, Autoscaling], Scaler]
    """Makes the scaler of a deployment, from its NAMESPACE/NAME and its `spec.autoscaling`."""
    keeps_spares: bool


def earmark_policy() -> Policy:
    """Return Earmark's own autoscaler. It begins with no knowledge of earlier days."""

    def scaler_for(_: str, spec: Autoscaling) -> Scaler:
        history = LoadHistory()

        def scale(now: datetime, load: float, capacity: Capacity, _: int) -> int:
            history.record(now, load)
            return decide(spec, history, capacity, now).replicas

        return scale

    return Policy(scaler_for, keeps_spares=True)


def hpa_policy(window: timedelta | None = None) -> Policy:
    """Return an HPA for each deployment, with this stabilization window for scaling down."""

    def scaler_for(_: str, spec: Autoscaling) -> Scaler:
        hpa = HorizontalPodAutoscaler(spec, DEFAULT_WINDOW if window is None else window)
        return lambda now, load, capacity, existing: hpa.sync(now, load, capacity.replicas, existing)

    return Policy(scaler_for, keeps_spares=False)


def scheduled_policy(count_at: Callable[[str, datetime], int], *, keeps_spares: bool = False) -> Policy:
    """Return counts that depend only on a deployment's NAMESPACE/NAME and the time, within its bounds."""
    return Policy(lambda name, spec: lambda now, *_: spec.bounded(count_at(name, now)), keeps_spares)

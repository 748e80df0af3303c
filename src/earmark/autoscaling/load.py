"""Turns the requests that gateways report for each service into a load for each deployment."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from earmark.api.gateway_load import ServiceLoad

Key = tuple[str, str]

UNROUTED_MINUTES = 2
"""For this long, the load of a deployment that nothing leads to is unknown. After that it is zero."""

_LEAST_LOAD = 0.1
"""The load of a deployment that gets a share of a service in use. A small canary is often idle, and still needed."""


class Entry(NamedTuple):
    """One entry of a ModelService that has a weight, and what it leads to."""

    priority: int
    weight: int
    deployments: tuple[Key, ...]
    outside_backends: int = 0


class Availability(NamedTuple):
    """Which deployments could answer a request, now or once it has woken them."""

    serving: AbstractSet[Key]
    startable: AbstractSet[Key]
    """They are autoscaled, and are not known to have no room for a first replica."""
    stuck: AbstractSet[Key] = frozenset()
    """They are autoscaled, and have no room for a first replica."""


class Load(NamedTuple):
    """A deployment's requests, in flight and waiting."""

    requests: float = 0
    unknown: str | None = None
    """Why `requests` is only a lower bound."""
    is_routed: bool = True
    """Whether any gateway offers a service that leads to it."""


def requests_by_deployment(
    reported: Iterable[tuple[str, ServiceLoad]], services: Mapping[str, list[Entry]], availability: Availability
) -> dict[Key, float]:
    """Return the requests of each deployment that has any.

    `reported` has every gateway pod's load of each service. It and `services` go by NAMESPACE/NAME.
    """
    in_flight: dict[str, dict[Key, float]] = defaultdict(lambda: defaultdict(float))
    waiting: dict[str, float] = defaultdict(float)
    for service, load in reported:
        namespace = service.partition("/")[0]
        waiting[service] += load.waiting
        for name, count in load.in_flight.items():
            in_flight[service][namespace, name] += count
    requests: dict[Key, float] = defaultdict(float)
    for service, held in waiting.items():
        for key, count in _of_service(services.get(service, []), in_flight[service], held, availability).items():
            if count and key[1]:
                requests[key] += count
    return {key: round(count, 3) or count for key, count in requests.items()}


def _of_service(
    entries: list[Entry], in_flight: Mapping[Key, float], waiting: float, availability: Availability
) -> dict[Key, float]:
    """Return each deployment's part of one service's requests.

    A deployment that is not serving is also given the share that it would have of the requests which others answer,
    or a canary or a first priority would never wake. Its load then stays about the same when it begins to serve.
    """
    answered, requests = sum(in_flight.values()), defaultdict(float, in_flight)
    deployments = {key for entry in entries for key in entry.deployments}
    if waiting:
        # Waiting requests go to those that they can wake. If there are none, another autoscaler may wake one.
        wakeable = deployments & availability.startable or deployments
        without_outside = [entry._replace(outside_backends=0) for entry in entries]
        for key, share in _shares(without_outside, wakeable).items():
            if key in wakeable or key in availability.stuck:
                requests[key] += share * waiting
    if answered:
        available = {key for key in deployments if key in availability.serving or key in availability.startable}
        for key, share in _shares(entries, available).items():
            if key not in availability.serving:
                requests[key] += share * (answered - in_flight.get(key, 0))
            requests[key] = max(requests[key], min(_LEAST_LOAD, answered))
    return requests


def _shares(entries: list[Entry], available: AbstractSet[Key]) -> dict[Key, float]:
    """Return the share of a service's requests that each deployment would get, beside those that are available.

    The shares of the available deployments and of the outside backends add up to 1.
    """
    members = [entry.outside_backends + sum(key in available for key in entry.deployments) for entry in entries]
    in_use = [entry for entry, count in zip(entries, members, strict=True) if count]
    shares: dict[Key, float] = defaultdict(float)
    for entry, count in zip(entries, members, strict=True):
        if any(other.priority < entry.priority for other in in_use):
            continue
        weights = sum(other.weight for other in in_use if other.priority == entry.priority)
        entry_share = entry.weight / (weights if count else weights + entry.weight)
        for key in entry.deployments:
            shares[key] += entry_share / (count if key in available else count + 1)
    return shares

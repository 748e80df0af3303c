"""Each request counts towards the deployment that has it, or towards those that it should wake."""

import pytest

from earmark.api.gateway_load import ServiceLoad
from earmark.autoscaling.load import Availability, Entry, requests_by_deployment


def keys(names):
    return tuple(("team", name) for name in names)


def entry(names, priority=0, weight=1, outside=0):
    return Entry(priority, weight, keys(names), outside)


def loads(entries, in_flight=None, waiting=0, serving="", startable="abc", stuck=""):
    """Deployments are named by one letter each."""
    reported = [("team/service", ServiceLoad(in_flight=in_flight or {}, waiting=waiting))]
    availability = Availability(*(set(keys(names)) for names in (serving, startable, stuck)))
    requests = requests_by_deployment(reported, {"team/service": entries}, availability)
    return {name: count for (_, name), count in requests.items()}


CANARY = [entry("a", weight=9), entry("b")]
FALLBACK = [entry("a"), entry("b", priority=1)]
CASES = {
    "waiting requests are shared by weight": (CANARY, {"waiting": 20}, {"a": 18, "b": 2}),
    "and within an entry": ([entry("ab")], {"waiting": 20}, {"a": 10, "b": 10}),
    "they wake the first priority only": (FALLBACK, {"waiting": 4}, {"a": 4}),
    "unless it is not autoscaled": (FALLBACK, {"waiting": 4, "startable": "b"}, {"b": 4}),
    "or has no room": (FALLBACK, {"waiting": 4, "startable": "b", "stuck": "a"}, {"a": 4, "b": 4}),
    "another autoscaler sees them": (FALLBACK, {"waiting": 4, "startable": ""}, {"a": 4}),
    "an outside backend did not take them": ([entry("", outside=1), entry("a", 1)], {"waiting": 4}, {"a": 4}),
    "a canary wakes by its share": (CANARY, {"in_flight": {"a": 100}, "serving": "a"}, {"a": 100, "b": 10}),
    "and stays between requests": (CANARY, {"in_flight": {"a": 3}, "serving": "ab"}, {"a": 3, "b": 0.1}),
    "a fast one is not inflated": (CANARY, {"in_flight": {"a": 100, "b": 2}, "serving": "ab"}, {"a": 100, "b": 2}),
    "a first priority wakes": (FALLBACK, {"in_flight": {"b": 30}, "serving": "b"}, {"a": 30, "b": 30}),
    "a fallback sleeps": (FALLBACK, {"in_flight": {"a": 30}, "serving": "a"}, {"a": 30}),
    "beside an outside backend": ([entry("", outside=1), entry("a")], {"in_flight": {"": 30}}, {"a": 15}),
    "behind an outside backend": ([entry("", outside=1), entry("a", 1)], {"in_flight": {"": 30}}, {}),
    "one that has left the service still has its requests": ([], {"in_flight": {"a": 2}, "waiting": 1}, {"a": 2}),
}


@pytest.mark.parametrize(("entries", "state", "expected"), CASES.values(), ids=CASES)
def test_shares(entries, state, expected):
    assert loads(entries, **state) == expected


def test_services_and_pods_add_up_within_a_namespace():
    one, held = ServiceLoad(in_flight={"a": 1}), ServiceLoad(waiting=2)
    reported = [("team/x", one), ("team/x", one), ("team/y", one), ("team/y", held), ("other/x", one)]
    services = {"team/x": [entry("a")], "team/y": [entry("a")]}
    requests = requests_by_deployment(reported, services, Availability(set(), set(keys("a"))))
    assert requests == {("team", "a"): 5, ("other", "a"): 1}

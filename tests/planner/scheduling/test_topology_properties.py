"""Seeded clusters of pods with affinity, anti-affinity, spread and preferences, judged by a plain copy of the rules."""

import random

import pytest

from earmark.api import quantity
from tests import builders as b
from tests.planner import pod_rules
from tests.planner.live_fleet import LiveFleet
from tests.planner.mixed_pods import HOST, ZONE, ZONES
from tests.planner.planning import Planned
from tests.planner.topologies import CAPACITY, FIRST, TYPE, TYPES

KEYS = (HOST, HOST, ZONE, ZONE, CAPACITY, TYPE, "rack")
TAINT = {"key": "special", "effect": "NoSchedule"}


def some_pools(rng):
    return [
        b.choosing("first", rng.choice([2, 50]), zones=ZONES[:2], labels={"rack": "1"}, **FIRST),
        b.choosing("spot", rng.choice([1, 50]), zones=ZONES[1:], labels={"rack": "2"}, capacityTypes=["spot"]),
        b.choosing("plain", rng.choice([1, 50]), zones=ZONES[:1]),
        b.choosing("special", 50, zones=ZONES[2:], labels={"rack": "3"}, taints=[TAINT]),
    ]


def some_wish(rng, app, apps):
    key, other = rng.choice(KEYS), rng.choice([app, *apps])
    policy = rng.choice([{}, {}, {"minDomains": 2}, {"nodeAffinityPolicy": "Ignore"}, {"nodeTaintsPolicy": "Honor"}])
    return rng.choice(
        [
            {},
            b.spread(app, key, rng.choice([1, 1, 2]), **policy),
            b.spread(app, key, **policy),
            b.apart(other, key),
            b.beside(other, key),
            b.preferably(rng.choice([b.spread(app, key), b.apart(other, key), b.beside(other, key)])),
            b.preferably(b.on_nodes([(ZONE, "In", [rng.choice(ZONES)])])),
            {"nodeSelector": rng.choice([{"rack": "1"}, {ZONE: ZONES[1]}])},
            {"nodeSelector": {"rack": "3"}, "tolerations": [{"key": "special", "operator": "Exists"}]},
        ]
    )


def some_workloads(rng):
    apps = [f"app-{number}" for number in range(rng.randint(1, 5))]
    for app in apps:
        wishes = b.all_of(*(some_wish(rng, app, apps) for _ in range(rng.randint(1, 2))))
        yield b.pods(
            rng.randint(1, 6),
            app,
            cpu=rng.choice(["250m", 1, 3]),
            labels={"app": app},
            **wishes | {"priority": rng.choice([0, 0, 0, 1])},
        )


def nodes_of(reported, pools):
    by_name, nodes = {pool["name"]: pool for pool in pools}, {}
    for node in reported:
        name, pool = node["name"], by_name[node["pool"]]
        labels = {HOST: name, ZONE: node["zone"], CAPACITY: node["capacityType"], TYPE: node["instanceType"]}
        nodes[name] = {"name": name, "labels": labels | pool.get("labels", {}), "taints": pool.get("taints", [])}
    return nodes


def bindings_of(planned, nodes):
    """The pods that stay where they run, and those to which the plan gives a node."""
    placed = {pod["name"]: pod["node"] for pod in planned.report["pods"]}
    pods = {name: pod for (kind, _, name), pod in planned.given.items() if kind == "Pod"}
    staying = [pod for name, pod in pods.items() if name not in placed and "nodeName" in pod["spec"]]
    running = [(pod, nodes[pod["spec"]["nodeName"]]) for pod in staying]
    return running, [(pods[name], nodes[node]) for name, node in placed.items()]


def never_bound(planned, pools, before=None):
    nodes = nodes_of(planned.report["nodes"], pools)
    running, placed = bindings_of(planned, nodes)
    old = [node for name, node in nodes.items() if before and name in before.nodes]
    return pod_rules.never_bound(placed, running, old, [node for node in nodes.values() if node not in old])


def separated(planned, pools):
    """The pods that are not beside those that they require, once the plan is carried out."""
    running, placed = bindings_of(planned, nodes_of(planned.report["nodes"], pools))
    bound = running + placed
    return [
        pod["metadata"]["name"]
        for pod, node in bound
        if not pod_rules.has_required_neighbours(pod, node, [other for other in bound if other[0] is not pod])
    ]


@pytest.mark.parametrize("seed", [*range(60), 270])
def test_every_placed_pod_can_be_bound_and_the_cluster_comes_to_rest(seed):
    rng = random.Random(seed)
    pools, workloads = some_pools(rng), list(some_workloads(rng))
    early = [pods[: rng.randint(0, len(pods))] for pods in workloads]
    late = [pods[len(first) :] for pods, first in zip(workloads, early, strict=True)]
    planned = Planned(TYPES, b.cluster("east", *pools), b.reservation("bought", rng.randint(1, 2), "c6i.large"), early)
    assert (planned.errors, never_bound(planned, pools)) == ([], [])
    assert {pod["node"] for pod in planned.report["pods"]} == planned.nodes.keys()

    before, planned = planned, planned.then(list(planned.bound()), late, started=True, save=False)
    assert never_bound(planned, pools, before) == []
    for _ in range(8):
        before, planned = planned, planned.then(list(planned.bound()), started=True)
        assert separated(planned, pools) == []
        if not planned.report["pods"]:
            break
    assert (planned.report["pods"], planned.nodes) == ([], before.nodes)


def fits(pod, node, bound):
    (capacity,) = (kind["spec"]["capacity"] for kind in TYPES if kind["metadata"]["name"] == node["labels"][TYPE])
    pods = [pod, *(other for other, home in bound if home is node)]
    requests = [other["spec"]["containers"][0]["resources"]["requests"] for other in pods]
    return all(
        sum(quantity.parse(request[name]) for request in requests) <= quantity.parse(amount)
        for name, amount in capacity.items()
    )


def schedule(rng, pods, nodes):
    """Bind pods one at a time in any order, each to any node that passes the filters, as the real scheduler may."""
    bound = [(pod, nodes[pod["spec"]["nodeName"]]) for pod in pods if pod["spec"].get("nodeName") in nodes]
    waiting = [pod for pod in pods if pod["spec"].get("nodeName") not in nodes]
    for pod in waiting:
        pod["spec"] = pod["spec"] | {"nodeName": None}
        pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    every = list(nodes.values())
    while choices := [
        (pod, node)
        for pod in waiting
        for node in every
        if fits(pod, node, bound) and pod_rules.allows(pod, node, every, bound)
    ]:
        pod, node = rng.choice(choices)
        pod["spec"]["nodeName"], pod["status"] = node["name"], {}
        waiting.remove(pod)
        bound.append((pod, node))


@pytest.mark.parametrize("seed", range(100, 120))
def test_a_cluster_comes_to_rest_whatever_the_scheduler_chooses(seed):
    rng = random.Random(seed)
    pools, workloads = some_pools(rng), list(some_workloads(rng))
    fleet = LiveFleet(TYPES, b.cluster("east", *pools), b.reservation("bought", 1, "c6i.large"), workloads)
    last = None
    for _ in range(40):
        report = fleet.plan()
        if not report["pods"] and report["nodes"] == last:
            return
        last = report["nodes"]
        schedule(rng, fleet.all("Pod"), nodes_of(last, pools))
        fleet.launch().wait(minutes=6)
    pytest.fail(f"it never settles: {report['pods']}")

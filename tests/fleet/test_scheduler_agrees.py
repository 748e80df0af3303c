"""The differential test: Earmark plans nodes for generated pods, and the real kube-scheduler judges them.

The first test asks whether the plan's own choice of a node for each pod is possible. In the second the scheduler
chooses freely, so it can strand a pod that the plan had room for, and the running controller must put that right.
"""

import os
import random
from collections import Counter

import pytest
import pytest_asyncio

from earmark.api.core import labels_of
from earmark.files.documents import Document
from earmark.files.what_if import what_if
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.planner.settings import Settings
from tests import builders as b
from tests.driving import until
from tests.fleet.differential import live_cluster, pinned_cluster
from tests.fleet.differential.cluster import name_of, refusal_of
from tests.fleet.differential.machines import CATALOGUE, MACHINES, SHORT_TYPE, short_nodes
from tests.fleet.differential.scenarios import FACT, KINDS, Scenario, app_of, generate

pytestmark = pytest.mark.fleet

_PINNED_SEEDS = (0, 1, 2, 3, 4, 5, 6, 13)
_LIVE_SEEDS = (2,)


def seeds(by_default):
    """Return the default seeds, or as many as EARMARK_SEEDS says, counting from EARMARK_SEED."""
    if "EARMARK_SEEDS" not in os.environ:
        return by_default
    first = int(os.environ.get("EARMARK_SEED", 0))
    return range(first, first + int(os.environ["EARMARK_SEEDS"]))


def plan(scenario):
    documents = [*CATALOGUE, *short_nodes(scenario.cluster), *scenario.manifests]
    planned = what_if([Document("scenario", documents)], b.NOW, Settings())
    assert planned.given.errors == []
    return planned


def spare_offerings(planned, seed):
    """Choose one way to rent each type in each pool, apart from the types that the daemons alone could fill."""
    by_type = {}
    for pool in planned.plan.snapshot.supply.pools.values():
        for offering in pool.offerings:
            if not offering.reservation and MACHINES[offering.instance_type].cpus > 2:
                by_type.setdefault((pool, offering.instance_type), []).append(offering)
    return list(map(random.Random(seed).choice, by_type.values()))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pinned(binaries, tmp_path_factory):
    async with pinned_cluster.running(binaries, tmp_path_factory.mktemp("pinned")) as cluster:
        yield cluster


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("seed", seeds(_PINNED_SEEDS))
async def test_the_scheduler_accepts_the_node_that_the_plan_gave_each_pod(pinned, seed):
    scenario = generate(seed)
    planned = plan(scenario)
    report = planned.report()
    assert [entry for entry in report["unplaced"] if "Unsupported" in entry["reason"]] == []
    homes = {(pod["namespace"], pod["name"]): pod["node"] for pod in report["pods"]}
    refused = [pod for pod in scenario.pods if key_of(pod) not in homes]
    independent = [pod for pod in refused if app_of(pod) not in scenario.interdependent]

    await pinned.clear()
    nodes = await pinned.launch(planned, spare_offerings(planned, seed) if independent else [])
    for node in report["nodes"]:
        real = MACHINES[node["instanceType"]].labels(node["zone"], node["capacityType"])
        assert {key: labels_of(nodes[node["name"]]).get(key) for key in real} == real
    await pinned.prepare(scenario)
    assert await pinned.run_daemons(scenario) == {}
    assert await pinned.feasible_nodes(independent) == {}, "refused, and yet they fit an empty node"

    await pinned.keep_only(map(name_of, nodes.values()))
    pins = {key: name_of(nodes[home]) for key, home in homes.items()}
    assert await pinned.bind([pod for pod in scenario.pods if key_of(pod) in pins], pins) == {}
    assert await pinned.feasible_nodes(refused) == {}, "refused, and yet they fit beside the others"

    used = {pod["spec"]["nodeName"] for pod in await pinned.items(apis.PODS) if key_of(pod) in pins}
    assert used == set(map(name_of, nodes.values()))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def live(fleet):
    async with live_cluster.running(fleet) as cluster:
        yield cluster


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("seed", seeds(_LIVE_SEEDS))
async def test_the_controller_ends_with_the_pods_bound_and_no_node_empty(live, seed):
    await comes_to_rest(live, generate(seed))


@pytest.mark.asyncio(loop_scope="module")
async def test_the_controller_recovers_from_buying_a_type_that_it_overestimated(live):
    """In a generated cluster such pods tend to find room on other nodes, so here they are alone."""
    pool = b.choosing("general", requirements=[{"key": FACT + "category", "operator": "In", "values": ["c"]}])
    pods = b.pods(2, "large", cpu="100m", memory="2700Mi", namespace="alone", labels={"app": "large"})
    await comes_to_rest(live, Scenario(0, b.cluster("east", pool), [b.namespace("alone")], pods=pods))
    assert set(live.launched.values()) == {SHORT_TYPE, "c5.2xlarge"}


async def comes_to_rest(live, scenario):
    """Start a scenario, wait until it is as good as its plan, and print how many nodes that took."""
    report = plan(scenario).report()
    planned, homes = len(report["nodes"]), {pod["name"]: pod["node"] for pod in report["pods"]}
    expected = Counter(app_of(pod) for pod in scenario.pods if name_of(pod) in homes)
    # The scheduler can also fill the reservation with other pods, and no new node helps a pod that needs it.
    reserved = {node["name"] for node in report["nodes"] if node["reservation"]}
    may_wait = scenario.interdependent | {app_of(pod) for pod in scenario.pods if homes.get(name_of(pod)) in reserved}
    await live.start(scenario)

    async def unsettled():
        seen = await live.look()
        assert len(live.launched) <= 2 * planned + 3, f"{planned} were planned"
        bound = Counter(map(app_of, seen.bound))
        found = dict.fromkeys(seen.empty_nodes, "empty") | dict.fromkeys(seen.preempted, "preempted")
        found |= dict.fromkeys(seen.pending_daemons, "a pending daemon")
        for pod, reason in seen.pending:
            app = app_of(pod)
            if reason is None or (bound[app] < expected[app] and app not in may_wait):
                found[name_of(pod)] = {"scheduler": refusal_of(pod), "earmark": reason}
        return found, bound

    _, bound = await until(unsettled, lambda result: not result[0], pause=0.5)
    short = list(live.launched.values()).count(SHORT_TYPE)
    print(
        f"seed {scenario.seed}: {planned} nodes planned, {len(live.launched)} launched ({short} of the short type),"
        f" {len(await live.nodes())} kept; {(expected - bound).total()} of {expected.total()} planned pods not bound"
    )


def test_the_default_seeds_have_a_placed_pod_of_every_kind():
    """A planner that refused a whole kind of pod would launch no node to be judged by."""
    kinds = set()
    for scenario in map(generate, _PINNED_SEEDS):
        placed = {pod["name"] for pod in plan(scenario).report()["pods"]}
        names = [*(app_of(pod) for pod in scenario.pods if name_of(pod) in placed), *map(name_of, scenario.daemons)]
        kinds.update(kind for name in names for kind in scenario.kinds[name])
    assert kinds == KINDS

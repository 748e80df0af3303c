"""Packing nodes again adds and removes topology domains, and a pending pod's spread counts the ones that result."""

from tests import builders as b
from tests.planner.mixed_pods import ZONES
from tests.planner.planning import Planned
from tests.planner.topologies import CAPACITY, TYPES, app, on_nodes_of

A, _, C = ZONES
BATCH = {"taints": [{"key": "batch", "effect": "NoSchedule"}]}
TOLERANT = {"tolerations": [{"key": "batch", "operator": "Exists"}]}
WITH_SPOT = b.cluster("east", b.choosing(), b.choosing("batch", capacityTypes=["spot"], **BATCH))


def test_no_move_opens_a_domain_that_would_strand_pending_pods():
    before = on_nodes_of(TYPES, b.cluster("east", b.choosing()), app("job", 1, cpu=8, **TOLERANT))
    assert before.then(WITH_SPOT, started=True).hosts("capacityType") == {"spot": 1}

    after = before.then(WITH_SPOT, app("web", 2, b.spread("web", CAPACITY)), started=True)
    assert after.hosts("capacityType", "web") == {"on-demand": 2}
    assert {node["capacityType"] for node in after.nodes.values()} == {"on-demand"}


def test_a_spread_is_tried_again_once_the_domain_that_held_it_back_has_gone():
    cluster = b.cluster("east", b.choosing(zones=[A]), b.choosing("batch", zones=[C], **BATCH))
    planned = Planned(
        TYPES, cluster, app("job", 2, b.spread("job", skew=2), **TOLERANT), app("web", 3, b.spread("web"))
    )
    assert planned.hosts("zone") == {A: 5}


def test_a_domain_that_only_an_abandoned_packing_opened_holds_nothing_back():
    web, job = app("web", 2, b.spread("web", CAPACITY), cpu=1), app("job", 1, cpu="500m", **TOLERANT)
    assert Planned(TYPES, WITH_SPOT, web, job).hosts("capacityType") == {"on-demand": 3}

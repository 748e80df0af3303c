"""Invariants of random fleets that are played through the starts and ends of their reservations."""

import dataclasses
import random
from collections import Counter
from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.planner.refusals import Reason
from earmark.planner.settings import Settings
from earmark.planner.timeline import play
from tests import builders as b
from tests.planner.blocks import block, marked, started_in
from tests.planner.live_fleet import gpu_pods
from tests.planner.planning import Planned
from tests.planner.random_fleets import TYPES, a_fleet

UNTIL = b.NOW + timedelta(days=4)


def a_fleet_with_blocks(rng):
    fleet = a_fleet(rng)
    for index, document in enumerate(fleet):
        if document["kind"] == "ModelDeployment":
            document["spec"]["replicas"] = min(5, document["spec"]["replicas"])
            fleet[index] = rng.choice([document] * 6 + [marked(document), started_in(document, 25)])
    for index in range(rng.randint(2, 5)):
        starts = rng.choice([-1, -1, 10, 20, 30])
        fleet.append(
            block(f"b{index}", starts, starts + rng.choice([11, 21, 30]), rng.randint(1, 3), rng.choice(TYPES))
        )
    owned = {"ownerReferences": [{"kind": "ReplicaSet"}]}
    template, *pods = gpu_pods(rng.choice([0, 3, 3]), rng.choice([1, 4, 8]), labels={"modelplane.ai/cluster": "c0"})
    return [*fleet, template, *(pod | {"metadata": pod["metadata"] | owned} for pod in pods)]


def assert_played_safely(rng):
    planned = Planned(a_fleet_with_blocks(rng))
    snapshot = dataclasses.replace(planned.plan.snapshot, settings=Settings(), to_the_end=False)
    serving = Counter()
    for count, (_, step) in enumerate(play(snapshot, b.NOW, UNTIL)):
        result = step.plan
        assert count < 400, "it never comes to rest"
        assert (result.written, result.removed) == ({}, {}), "plans at one time never agree"
        assert all(min(node.free) >= 0 for node in result.nodes)
        for reservation in snapshot.supply.reservations.values():
            status, used = reservation.status, sum(node.reservation == reservation.place for node in result.nodes)
            has_started = status.state != "Scheduled" or (status.start_time and status.start_time <= result.now)
            is_reclaimed = status.end_time and result.now >= status.end_time - timedelta(minutes=40)
            assert used <= (status.total if has_started and not is_reclaimed else 0)

        # A replica stops without a successor only if the cloud takes it, it is preempted, or it has to leave anyway.
        excused = Counter()
        for replica, why in step.removed.items():
            demand = result.deployments[replica.deployment_key].demand
            excused[demand.key] += why.reason in (Reason.WITHDRAWN, Reason.PREEMPTED, Reason.RESERVATION_DRAINING)
            assert why.reason is not Reason.PREEMPTED or replica.preemptible
            is_by_choice = why.reason in (Reason.DISPLACED, Reason.MAKING_ROOM, Reason.CHEAPER_ELSEWHERE)
            assert not (is_by_choice and demand.do_not_disrupt)
        before, serving = serving, Counter(replica.deployment_key for replica in result.replicas if replica.ready)
        for key, deployment in result.deployments.items():
            assert serving[key] + excused[key] >= min(before[key], deployment.demand.replicas)


@given(st.integers(0, 10**6))
@settings(max_examples=25)
def test_a_fleet_is_never_overbooked_and_loses_no_replica_to_a_move(seed):
    assert_played_safely(random.Random(seed))

"""What is stored, and what each team is told, when a plan takes GPUs from a replica."""

from datetime import timedelta

import pytest

from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.model.deployments import Deployments
from earmark.controllers.planning.plans import Planning
from earmark.kube import apis
from tests import builders as b

QUOTA = b.quota("owner", {"bought": 1}, reclaimWithin="10m")
OWNER = b.deployment(namespace="owner")


async def lend(world, *documents, **options):
    """Have the team's one replica run on the only reserved GPU, and return its key."""
    world.sold["reservations"] = [b.purchase(count=1)]
    fleet = b.machine(), b.cluster("east", b.reserved_first()), b.reservation(count=1)
    await world.start(fleet, documents, b.deployment(**options))
    (replica,) = world.store.all(ModelReplica)
    pod = {"name": "engine", "engine": "main", "rank": 0}
    await world.set_status(
        ModelReplica, replica.key, {"pods": [pod | {"node": replica.spec.engines[0].members[0].nodes[0]}]}
    )
    return replica.key


async def entries(world, **wait):
    """Plan, and return the reason and the time left of each stored entry."""
    world.clock.advance(**wait)
    await world.plan()
    stored = (entry for group in world.store.all(NodeGroup) for entry in group.spec.evictions or ())
    return [(entry.reason, entry.deadline - world.clock.now()) for entry in stored]


async def events(world):
    found = sorted(await world.items(apis.EVENTS, namespace="team"), key=lambda event: event["lastTimestamp"])
    assert all(event["involvedObject"]["kind"] == "ModelDeployment" and "owner" not in str(event) for event in found)
    return [(event["type"], event["reason"]) for event in found]


async def scheduled(world, namespace):
    await world.reconcile(Deployments, (namespace, "model"))
    return await world.condition(ModelDeployment, (namespace, "model"), "ReplicasScheduled")


async def test_a_deadline_outlasts_a_restart_and_is_kept_until_the_replica_has_gone(world):
    borrower = await lend(world, QUOTA)
    await world.apply(OWNER)
    assert await entries(world) == [("Reclaimed", timedelta(minutes=10))]
    assert await events(world) == [("Normal", "Reclaimed")]
    waiting = await scheduled(world, "owner")
    assert (waiting["reason"], "being freed" in waiting["message"]) == ("WaitingForGPUs", True)

    await world.restart()
    assert await entries(world, minutes=9, seconds=59) == [("Reclaimed", timedelta(seconds=1))]
    assert await world.reconcile(Planning) <= 1
    assert await entries(world, seconds=1) == [("Reclaimed", timedelta(0))]
    assert world.store.get(ModelReplica, borrower).deleting
    assert await events(world) == [("Normal", "Reclaimed"), ("Warning", "Reclaimed")]
    assert await entries(world, minutes=1) == [("Reclaimed", timedelta(minutes=-1))]
    await world.erase(ModelReplica, borrower)
    assert await entries(world) == []


async def test_a_replica_that_is_stopped_at_once_is_listed_first_and_its_team_learns_why_it_waits(world):
    borrower = await lend(world, QUOTA, capacity="RequireReserved")
    await world.apply(OWNER)
    world.fails = lambda method, path: "nodegroups" in path
    await world.plan()
    assert not world.store.get(ModelReplica, borrower).deleting
    world.fails = lambda method, path: False
    assert await entries(world) == [("Reclaimed", timedelta(minutes=10))]
    assert await events(world) == [("Warning", "Reclaimed")]
    waiting = await scheduled(world, "team")
    assert (waiting["status"], "owner" in waiting["message"]) == ("False", False)


@pytest.mark.parametrize(("arrival", "expected"), [("owner", [("Reclaimed", timedelta(minutes=10))]), ("third", [])])
async def test_a_replica_that_its_own_team_removed_gets_a_deadline_only_if_an_owner_waits(world, arrival, expected):
    await lend(world, QUOTA)
    await world.apply(b.deployment(replicas=0))
    assert await entries(world) == []
    await world.apply(b.deployment(namespace=arrival))
    assert await entries(world) == expected


async def test_a_preempted_replica_has_half_an_hour_to_drain(world):
    await lend(world, capacity="RequireReserved")
    urgent = {"capacity": "RequireReserved", "priority": 10, "preemptionPolicy": "PreemptLowerPriority"}
    await world.apply(b.deployment(namespace="owner", **urgent))
    assert await entries(world) == [("Preempted", timedelta(minutes=30))]
    assert await events(world) == [("Warning", "Preempted")]


async def test_a_deployment_at_its_quotas_limit_says_so(world):
    await lend(world, b.quota(limits={"gpus": 1}), replicas=2)
    await world.plan()
    waiting = await scheduled(world, "team")
    assert (waiting["reason"], "limits.gpus" in waiting["message"]) == ("QuotaLimitReached", True)

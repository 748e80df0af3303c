"""A node that work has to leave is held with a taint, and its listed pods are evicted and at last deleted.

The entries are written by hand after a plan, so these tests do not depend on whom the planner would choose.
"""

import pytest

from earmark.api import labels
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.model.replicas import Replicas
from earmark.controllers.planning.evictions import PlannedEvictions
from earmark.kube import apis
from earmark.kube.errors import ApiError
from tests import builders as b
from tests.controllers.machine_steps import A_DAY, group, protect_with_a_budget
from tests.controllers.steps import WORKLOAD_NAMESPACE, make_pod

POD = "batch", "job"
OTHER_TAINT = {"key": "theirs", "effect": "PreferNoSchedule"}


@pytest.fixture
async def node(world):
    """A node of two GPUs with one replica, and a pod of another team."""
    await world.start(b.machine(gpus=2), b.cluster("east", b.pool(most=1)), b.deployment())
    (name,) = world.machines
    await world.patch(apis.NODES, name, {"spec": {"taints": [OTHER_TAINT]}})
    await world.run_pod("job", name, namespace="batch", terminationGracePeriodSeconds=A_DAY)
    await world.plan()
    return name


async def list_pod(world, **fields):
    entry = {"kind": "Pod", "namespace": "batch", "name": "job", "node": group(world).spec.nodes[0]}
    entry |= {"reason": "Backfill", "deadline": world.clock.stamp(minutes=30), "isDue": True} | fields
    await world.patch(NodeGroup, group(world).key, {"spec": {"evictions": [entry]}})


async def step(world, **wait):
    world.clock.advance(**wait)
    return await world.reconcile(PlannedEvictions, "east")


async def evict(world, **fields):
    await list_pod(world, **fields)
    await step(world)
    await step(world, seconds=1)


async def grace(world):
    """The grace period with which the pod is terminating, or None while it runs."""
    return (await world.get(apis.PODS, POD))["metadata"].get("deletionGracePeriodSeconds")


async def hold(world, node):
    other, *held = (await world.get(apis.NODES, node))["spec"]["taints"]
    assert other == OTHER_TAINT
    return held[0] if held else None


async def events(world):
    return [(event["reason"], event["message"]) for event in await world.items(apis.EVENTS, namespace="batch")]


async def test_the_node_is_held_before_the_pod_is_evicted_with_its_own_grace_period(world, node):
    await list_pod(world)
    await step(world)
    assert ((await hold(world, node))["key"], await grace(world)) == (labels.HELD, None)
    await step(world, seconds=1)
    assert await grace(world) == A_DAY
    ((reason, message),) = await events(world)
    assert (reason, "is being evicted, because its priority is negative" in message) == ("Backfill", True)
    world.writes.clear()
    await step(world, minutes=29)
    assert world.writes == []
    await step(world, minutes=1)
    assert await grace(world) <= 30


async def test_nothing_is_evicted_from_a_node_that_could_not_be_held(world, node):
    world.fails = lambda method, path: "/nodes/" in path
    await list_pod(world)
    for _ in range(2):
        with pytest.raises(ApiError):
            await step(world, seconds=5)
    assert await grace(world) is None


async def test_an_event_that_is_refused_does_not_stop_the_eviction(world, node):
    world.fails = lambda method, path: "/events/" in path
    await evict(world)
    assert await grace(world) == A_DAY


async def test_a_budget_is_asked_again_until_it_goes(world, node):
    await protect_with_a_budget(world, "batch")
    await evict(world)
    await world.delete(apis.DISRUPTION_BUDGETS, ("batch", "all"))
    await step(world, seconds=4)
    assert await grace(world) is None
    await step(world, seconds=1)
    assert await grace(world) == A_DAY


@pytest.mark.parametrize("is_due", [True, None])
async def test_the_stored_deadline_overrides_a_budget_even_after_a_restart(world, node, is_due):
    await protect_with_a_budget(world, "batch")
    await evict(world, isDue=is_due, reason="Reclaimed")
    plan = world.context.latest_plan.value
    await world.restart()
    await step(world, minutes=31)
    assert (bool(await hold(world, node)), await grace(world)) == (True, None)  # It has not planned yet.
    world.context.latest_plan.publish(plan)
    await step(world)
    assert await grace(world) == 30
    assert "is stopped, because its GPUs were borrowed" in (await events(world))[0][1]


async def test_a_pod_that_is_not_due_is_only_told(world, node):
    await evict(world, isDue=None)
    await step(world, minutes=29)
    assert await grace(world) is None
    assert "has to leave its node" in (await events(world))[0][1]


async def test_a_short_grace_period_is_not_lengthened_at_the_deadline(world, node):
    await world.delete(apis.PODS, POD)
    await world.run_pod("job", node, namespace="batch", terminationGracePeriodSeconds=7)
    await evict(world, deadline=world.clock.stamp())
    assert await grace(world) == 7


async def test_a_pod_of_that_name_on_another_node_is_left_alone(world, node):
    await world.delete(apis.PODS, POD)
    await world.run_pod("job", "elsewhere", namespace="batch")
    await evict(world)
    await step(world, hours=1)
    assert (await grace(world), await events(world)) == (None, [])


async def place_a_replica(world, node):
    """Let the pod go, and plan a second replica onto the held node. Return that replica's key."""
    await evict(world)
    await world.delete(apis.PODS, POD)
    await world.apply(b.deployment("waiting"))
    await world.plan()
    assert not group(world).spec.evictions  # The plan's write takes away a list that another manager wrote.
    await step(world, seconds=1)
    assert await hold(world, node)
    return next(replica.key for replica in world.store.all(ModelReplica) if replica.name.startswith("waiting"))


async def test_the_node_is_held_until_the_planned_pod_is_bound_and_only_that_pod_tolerates_it(world, node):
    await world.reconcile(Replicas, await place_a_replica(world, node))
    (workload,) = await world.items(apis.DEPLOYMENTS, namespace=WORKLOAD_NAMESPACE)
    assert labels.HELD not in str(workload)
    engine = await make_pod(world, workload, None, status={"phase": "Pending"})
    await world.apply(b.pod("job-again", namespace="batch", cpu=1000))
    await step(world, seconds=1)
    toleration = await hold(world, node) | {"operator": "Equal"}
    assert toleration in (await world.get(apis.PODS, engine))["spec"]["tolerations"]
    assert labels.HELD not in str(await world.get(apis.PODS, ("batch", "job-again")))
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": engine[1]}, "target": {"name": node}}
    await world.client.request("POST", apis.PODS.path(*engine, "binding"), binding)
    await step(world, seconds=1)
    assert await hold(world, node) is None
    assert await step(world, seconds=1) is None


async def test_work_that_is_never_bound_holds_the_node_for_two_minutes(world, node):
    await place_a_replica(world, node)
    await step(world, seconds=118)
    assert await hold(world, node)
    await step(world, seconds=1)
    assert await hold(world, node) is None


async def test_a_node_that_is_freed_first_is_held_while_work_that_was_listed_with_its_own_remains(world):
    await world.start(b.machine(gpus=2), b.cluster("east", b.pool(minNodeCount=2)))
    await world.plan()
    await list_pod(world)
    (entry,) = (await world.get(NodeGroup, group(world).key))["spec"]["evictions"]
    slow = entry | {"name": "slow", "node": group(world).spec.nodes[1]}
    for entries, held in (([entry, slow], 2), ([slow], 2), (None, 0)):
        await world.patch(NodeGroup, group(world).key, {"spec": {"evictions": entries}})
        await step(world, minutes=10)
        assert sum(labels.HELD in str(node["spec"]) for node in await world.items(apis.NODES)) == held


async def test_a_pod_that_is_nominated_for_the_node_tolerates_the_hold(world, node):
    unschedulable = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    await world.set_status(apis.NODES, node, {"allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110"}})
    await world.apply(
        b.pod("small", tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists"}]) | {"status": unschedulable}
    )
    assert (await world.plan()).nominated["east"]
    await evict(world)
    assert labels.HELD in str((await world.get(apis.PODS, ("team", "small")))["spec"]["tolerations"])


async def test_a_pod_that_tolerates_every_taint_is_repelled_and_a_new_leader_leaves_nothing_behind(world, node):
    await world.apply(
        b.namespace(labels.SYSTEM_NAMESPACE), apis.SERVICE_ACCOUNTS.new((labels.SYSTEM_NAMESPACE, "default"))
    )
    await world.delete(apis.PODS, POD)
    await world.run_pod("job", node, namespace="batch", labels={"app": "train"}, tolerations=[{"operator": "Exists"}])
    await evict(world)
    (repelling,) = await world.items(apis.PODS, namespace=labels.SYSTEM_NAMESPACE)
    ((term,),) = repelling["spec"]["affinity"]["podAntiAffinity"].values()
    assert (repelling["spec"]["nodeName"], term["namespaces"]) == (node, ["batch"])
    assert term["labelSelector"]["matchLabels"]["app"] == "train"
    await world.restart()
    await world.plan()
    await step(world)
    assert (await hold(world, node), await world.items(apis.PODS, namespace=labels.SYSTEM_NAMESPACE)) == (None, [])


async def test_the_entries_change_nothing_in_the_cloud(world, node, monkeypatch):
    await world.reconcile_groups()
    before, changes = group(world).status, []
    monkeypatch.setattr(world.cloud, "_save", changes.append)
    await evict(world)
    await world.reconcile_groups()
    assert (group(world).status.revisions, group(world).status.nodes, changes) == (before.revisions, before.nodes, [])

"""No write of a plan goes ahead when one that it depends on has failed, and no other write is held up."""

from unittest.mock import Mock

import pytest

from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.planning.write_order import ApplyGroup, write_order
from earmark.kube import apis
from earmark.planner.state import fleet_state
from tests import builders as b

CLOSED = [{"key": "closed", "effect": "NoSchedule"}]
each_way = pytest.mark.parametrize("fails", [False, True], ids=["accepted", "refused"])


def refusing(name, fails=True, methods=("POST", "PATCH", "DELETE", "DRY")):
    return lambda method, path: fails and method in methods and name in path


def sizes(world, field="pool_name"):
    return {getattr(group.spec, field): group.spec.size for group in world.store.all(NodeGroup) if group.spec.size}


def replicas(world):
    return {replica.name for replica in world.store.all(ModelReplica) if not replica.deleting}


async def set_cluster(world, *pools):
    await world.apply(cluster := b.cluster("east", *pools))
    await world.mark_ready(cluster, "east")


async def move_a_slot_between_pools(world, slots):
    """Have pool `a` hold one slot, and then ask for a replica that only pool `b` takes. Return a's group."""
    world.sold["reservations"] = [b.purchase(count=slots)]
    first, second = b.strict("bought", "a", "small"), b.strict("bought", "b", "small")
    await world.start(b.machine(), b.reservation(count=slots), b.cluster("east", first, second), b.deployment())
    (holder,) = world.store.all(NodeGroup)
    assert holder.spec.pool_name == "a"
    await world.apply(b.reservation(count=slots, available=slots - 1, used=1))
    await set_cluster(world, first | {"taints": CLOSED}, second)
    await world.apply(b.deployment(replicas=0), b.deployment("next"))
    return holder


@each_way
async def test_a_slot_is_given_out_only_once_it_has_been_given_up(world, fails):
    holder = await move_a_slot_between_pools(world, slots=1)
    world.fails = refusing(holder.name, fails)
    await world.plan()
    assert (sizes(world), len(replicas(world))) == (({"a": 1}, 0) if fails else ({"b": 1}, 1))


async def test_growth_does_not_wait_for_a_shrink_whose_slot_it_does_not_need(world):
    holder = await move_a_slot_between_pools(world, slots=2)
    world.fails = refusing(holder.name)
    await world.plan()
    assert (sizes(world), len(replicas(world))) == ({"a": 1, "b": 1}, 1)


async def move_to_the_other_type(world, most):
    """Have one pool of two types run a replica on `small`, and then ask for one that needs `big`."""
    types = b.sized("small", 2, 4), b.sized("big", 16, 64, price=1)
    await world.start(types, b.cluster("east", b.choosing(most=most)))
    await world.apply(b.pod("first"))
    await wait_for_a_node(world, "first")
    await world.plan()
    (holder,) = world.store.all(NodeGroup)
    await world.delete(apis.PODS, ("team", "first"))
    await world.apply(b.pod("second", cpu=8))
    await wait_for_a_node(world, "second")
    return holder


async def wait_for_a_node(world, pod):
    unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    await world.set_status(apis.PODS, ("team", pod), {"conditions": [unschedulable]})


@each_way
async def test_a_full_pool_grows_in_one_group_only_once_it_has_shrunk_in_another(world, fails):
    holder = await move_to_the_other_type(world, most=1)
    world.fails = refusing(holder.name, fails)
    await world.plan()
    assert sizes(world, "instance_type") == {"small" if fails else "big": 1}


@pytest.mark.parametrize("refused", [(), ("PATCH",), ("DELETE",)], ids=["accepted", "emptying", "deletion"])
async def test_at_the_quota_a_group_is_made_only_once_another_is_emptied_and_deleted(world, monkeypatch, refused):
    monkeypatch.setitem(fleet_state.GROUP_QUOTAS, "EKS", 1)
    holder = await move_to_the_other_type(world, most=10)
    world.fails = refusing(holder.name, methods=refused)
    await world.plan()
    remaining = [group.spec.instance_type for group in world.store.all(NodeGroup) if not group.deleting]
    assert remaining == ["small" if refused else "big"]


@pytest.mark.parametrize("refused", ["nothing", "modelreplicas", "-b-"])
async def test_a_replica_and_its_node_stay_if_their_replacement_in_place_is_refused(world, refused):
    """The only slot has to be freed first, so a dry run is all that can come before."""
    world.sold["reservations"] = [b.purchase(count=1)]
    pools = b.strict("bought", "a", "small"), b.strict("bought", "b", "small")
    await world.start(b.machine(), b.reservation(count=1), b.cluster("east", *pools), b.deployment())
    before = replicas(world)
    await world.apply(b.reservation(count=1, available=0, used=1), b.deployment(image="another"))
    await set_cluster(world, pools[0] | {"taints": CLOSED}, pools[1])
    world.fails = refusing(refused, methods=("PATCH", "DRY"))
    await world.plan()
    if refused == "nothing":
        assert (sizes(world), len(replicas(world) - before), replicas(world) & before) == ({"b": 1}, 1, set())
    else:
        assert (sizes(world), replicas(world)) == ({"a": 1}, before)


@each_way
async def test_a_replica_on_a_full_node_is_removed_only_once_its_replacement_is_written(world, fails):
    await world.start(b.machine(), b.cluster("east", b.pool(most=1)), b.deployment())
    before = replicas(world)
    await world.apply(b.deployment(image="another"))
    world.fails = refusing("modelreplicas", fails, methods=("POST",))
    await world.plan()
    assert (len(replicas(world)), replicas(world) == before) == (1, fails)


@each_way
async def test_a_node_is_neither_dropped_nor_given_away_while_its_replica_cannot_be_deleted(world, fails):
    await world.start(b.machine(), b.cluster("east", b.pool()), b.deployment("old", 2))
    await world.apply(b.deployment("old", 0), b.deployment("new"))
    world.fails = refusing("modelreplicas/old", fails)
    await world.plan()
    deployments = sorted(name.partition("-")[0] for name in replicas(world))
    assert (sizes(world), deployments) == (({"small": 2}, ["old", "old"]) if fails else ({"small": 1}, ["new"]))


@each_way
async def test_a_node_of_ordinary_pods_is_dropped_only_once_their_next_node_is_written(world, fails):
    await world.start(b.sized("small", 4, 8), b.cluster("east", b.choosing("a")))
    await world.apply(b.pod("web"))
    await wait_for_a_node(world, "web")
    await world.start()
    await world.delete(apis.PODS, ("team", "web"))
    await world.run_pod("web", *world.machines)
    await set_cluster(world, b.choosing("b"))
    world.fails = refusing("-b-", fails)
    await world.plan()
    assert sizes(world) == {"a" if fails else "b": 1}


async def test_a_group_that_cannot_be_written_holds_up_only_the_replicas_on_its_new_nodes(world):
    await world.start(b.machine(gpus=2), b.cluster("east", b.pool()), b.deployment("first"))
    await world.apply(b.deployment("beside"), b.deployment("whole", gpus=2))
    world.fails = refusing("nodegroups")
    await world.plan()
    assert {name.partition("-")[0] for name in replicas(world)} == {"first", "beside"}


def test_a_group_that_swaps_one_node_for_another_waits_for_a_slot_too():
    def group(stored, planned):
        return Mock(reservation_id="full", offering=None, nodes=planned, evictions=[], **{"stored.spec.nodes": stored})

    shrinking, swapping = group(["a-0"], []), group(["b-0"], ["b-1"])
    shrinking.stored.status.nodes = swapping.stored.status.nodes = []
    state = Mock(ceilings={"full": 2}, slots=lambda _: 0)
    plan = Mock(state=state, groups=[], deployments={}, written={}, removed={}, nominated={})
    order = write_order(plan, [shrinking, swapping], [])
    (barrier,) = order[ApplyGroup(swapping)]
    assert order[barrier] == {ApplyGroup(shrinking)}

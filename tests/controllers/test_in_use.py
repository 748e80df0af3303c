"""What is in use cannot finish deleting, and says what uses it."""

import pytest

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_cache import ModelCache
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.capacity.classes import Classes
from earmark.controllers.capacity.reservations import Reservations
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.model.caches import Caches
from tests import builders as b
from tests.controllers.steps import place


async def blocker(world, controller, kind, key):
    """Reconcile, and return what the deletion waits for, or None if the object is gone."""
    await world.reconcile(controller, key)
    if await world.get(kind, key) is None:
        return None
    deleting = await world.condition(kind, key, "Deleting")
    assert (deleting["status"], deleting["reason"]) == ("True", "InUse")
    return deleting["message"].removeprefix("Deletion waits until it is no longer used by ").removesuffix(".")


@pytest.mark.parametrize(
    ("controller", "kind", "name"), [(Classes, InferenceClass, "small"), (Reservations, CapacityReservation, "bought")]
)
async def test_a_class_or_a_reservation_waits_for_its_pool_and_then_its_nodes(world, controller, kind, name):
    world.sold["reservations"] = [b.purchase()]
    await place(world, b.machine(), b.reservation(), b.cluster("east", b.strict("bought")), b.deployment())
    (group,) = world.store.all(NodeGroup)
    await world.reconcile(controller, name)
    await world.delete(kind, name)
    assert "pool east/small" in await blocker(world, controller, kind, name)
    await world.apply(b.cluster("east", b.pool("other")))
    assert await blocker(world, controller, kind, name) == f"NodeGroup {group.name}"
    await world.erase(NodeGroup, group.key)
    assert await blocker(world, controller, kind, name) is None


async def test_a_cluster_waits_for_its_gateway_and_replicas_and_names_no_team(world):
    (replica,) = await place(world, b.machine(), b.cluster("east", b.pool()), b.deployment(), b.gateway())
    await world.reconcile(Clusters, "east")
    await world.delete(InferenceCluster, "east")
    users = await blocker(world, Clusters, InferenceCluster, "east")
    assert users.startswith("1 ModelReplica (")
    assert users.endswith("InferenceGateway public")
    assert "team" not in users
    assert len(world.machines) == 1
    await world.erase(ModelReplica, replica)
    assert await blocker(world, Clusters, InferenceCluster, "east") == "InferenceGateway public"
    await world.erase(b.gateway(), "public")
    assert await blocker(world, Clusters, InferenceCluster, "east") is None
    assert (world.machines, await world.items(NodeGroup)) == (set(), [])


async def test_a_cache_waits_for_its_replicas(world):
    source = {"source": "HuggingFace", "huggingFace": {"repo": "some/model", "sizeGiB": 1}}
    key, user = ("team", "weights"), b.deployment(spec={"modelCacheRef": {"name": "weights"}})
    cache = b.manifest("ModelCache", "weights", source, "team")
    (replica,) = await place(world, b.machine(), b.cluster("east", b.pool()), cache, user)
    await world.reconcile(Caches, key)
    await world.delete(ModelCache, key)
    assert await blocker(world, Caches, ModelCache, key) == "1 ModelReplica"
    await world.erase(ModelReplica, replica)
    assert await blocker(world, Caches, ModelCache, key) is None

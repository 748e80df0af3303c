"""Admission policies are not watched, so they are checked each minute against what their cluster has."""

from earmark.api.capacity_reservation import CapacityReservation
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.cluster.policies import Policies
from earmark.kube.apis import api_for, key_of
from earmark.workloads.access import access_policy
from earmark.workloads.runtime_policy import VERSIONS, runtime_policy
from tests import builders as b

ACCESS = access_policy({})
RUNTIME = [document for version in VERSIONS for document in runtime_policy(version)]


async def restrict(world):
    world.sold["reservations"] = [b.purchase()]
    reservation = b.reservation(namespaces=["team"])
    await world.start(b.machine(), reservation, b.cluster("east", b.strict("bought")), b.deployment())
    await world.reconcile(Policies, "east")


async def stored(world, documents):
    found = [await world.get(api_for(document), key_of(document)) for document in documents]
    return [document for document in found if document]


async def test_policies_that_a_restore_has_lost_are_put_back(world):
    await restrict(world)
    await world.reconcile(Clusters, "east")
    installed = await stored(world, ACCESS + RUNTIME)
    assert len(installed) == 4
    world.writes.clear()
    world.clock.advance(minutes=1)
    assert await world.reconcile(Policies, "east") == 60
    assert world.writes == []

    for document in installed:
        await world.delete(document, key_of(document))
    world.clock.advance(minutes=1)
    await world.reconcile(Policies, "east")
    assert len(await stored(world, ACCESS + RUNTIME)) == 4


async def test_an_old_policy_that_a_restore_brings_back_is_removed(world):
    await world.start(b.machine(), b.cluster("east", b.pool()))
    await world.reconcile(Policies, "east")
    await world.apply(access_policy({"bought": ({"old-node"}, {"team"})}))
    world.clock.advance(minutes=1)
    await world.reconcile(Policies, "east")
    assert await stored(world, ACCESS) == []


async def test_the_policy_stays_while_its_reservation_cannot_be_read(world):
    await restrict(world)
    await world.erase(CapacityReservation, "bought")
    world.clock.advance(hours=1)
    await world.reconcile(Policies, "east")
    assert len(await stored(world, ACCESS)) == 2

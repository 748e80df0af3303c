"""What a live cluster's pods say and refer to is read, followed, and done without where it is denied."""

import asyncio
import dataclasses

from earmark.api.model_replica import ModelReplica
from earmark.controllers.cluster.daemon_sets import daemon_sets_of
from earmark.controllers.cluster.referenced import referenced_of, references_read
from earmark.controllers.model.replicas import Replicas
from earmark.controllers.planning.pods import Pods
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.kube.informer import Informer, all_synced
from earmark.planner.demand.cluster_pods import pod_of
from earmark.planner.demand.daemons import daemon_record
from tests import builders as b
from tests.controllers import machine_steps
from tests.referenced import (
    UNSCHEDULABLE,
    bound_claim,
    claim_template,
    daemon_set,
    ephemeral,
    limit_range,
    mounting,
    storage_class,
    volume,
    volume_claim,
    with_claim,
)

ZONES = ["us-east-1a", "us-east-1b"]
POOL = b.sized("small", 4, 16, 0.2), b.sized("large", 8, 32, 0.4), b.cluster("east", b.choosing(zones=ZONES))
IN_SECOND_ZONE = {"topology.ebs.csi.aws.com/zone": ZONES[1:]}
FOR_AN_HOUR = {"karpenter.sh/do-not-disrupt": "1h"}
WATCH = Informer.run
"""The harness replaces this during a test."""


def pods_of(plan):
    return {pod.name: pod for pod in plan.snapshot.cluster_pods["east"].pods}


def nodes_of(plan, field):
    return [getattr(node.group.offering, field) for node in plan.nodes]


async def test_a_limit_range_reaches_a_daemon_set_and_its_record(world):
    await world.start(POOL, daemon_set(namespace="agents"), limit_range("agents", max={"cpu": "2"}))
    await world.apply(b.pod(cpu=3) | UNSCHEDULABLE)
    assert nodes_of(await world.plan(), "instance_type") == ["large"]
    (needs,) = daemon_sets_of(world.connection).values()
    assert '"cpu":"2000m"' in daemon_record(needs)


async def test_a_limit_range_does_not_reach_a_pod_that_was_admitted_before_it(world):
    await world.start(POOL, b.pod(containers=[{"name": "main", "image": "any"}]) | UNSCHEDULABLE)
    await world.apply(limit_range("team", defaultRequest={"cpu": "6"}))
    await world.restart()
    assert pods_of(await world.plan())["pod"].needs.shape.resources == ()


async def test_a_pod_is_digested_again_only_when_what_it_refers_to_changes(world):
    pods = [b.pod(name, **with_claim(name)) | UNSCHEDULABLE for name in ("first", "second")]
    await world.start(POOL, pods, claim_template("first"))
    before = pods_of(await world.plan())
    assert before["second"].needs.problem
    await world.apply(claim_template("second"), claim_template("unused"))
    after = pods_of(await world.plan())
    assert after["first"] is before["first"]
    assert not after["second"].needs.problem


async def test_a_pod_waits_for_its_volume_and_then_gets_a_node_in_its_zone(world):
    claim = volume_claim(storageClassName="fast")
    await world.start(POOL, storage_class(mode="Immediate"), claim, b.pod(**mounting()) | UNSCHEDULABLE)
    await world.reconcile(Pods, "east")
    (event,) = await world.items(apis.EVENTS, namespace="team")
    assert (world.machines, event["reason"], "not bound yet" in event["message"]) == (set(), "NoNode", True)
    await world.apply(volume("disk", IN_SECOND_ZONE))
    await world.patch(apis.VOLUME_CLAIMS, ("team", "data"), {"spec": {"volumeName": "disk"}})
    assert nodes_of(await world.plan(), "zone") == ZONES[1:]


async def test_an_ephemeral_volume_follows_a_default_class_that_is_made_later(world):
    await world.start(POOL, b.pod(**ephemeral()) | UNSCHEDULABLE)
    assert not world.machines
    await world.apply(storage_class("fast", IN_SECOND_ZONE, default=True))
    assert nodes_of(await world.plan(), "zone") == ZONES[1:]


async def start_a_node(world, cpu):
    """Return a Node that was launched for a pod which has gone again."""
    await world.start(POOL, b.pod("first", cpu=cpu) | UNSCHEDULABLE)
    await world.delete(apis.PODS, ("team", "first"))
    (node,) = world.machines
    return node


async def test_a_node_stays_for_the_pod_whose_local_volume_it_has(world):
    node = await start_a_node(world, cpu=6)
    await world.patch(apis.NODES, node, {"metadata": {"labels": {"kubernetes.io/hostname": node}}})
    local = bound_claim("data", {"kubernetes.io/hostname": [node]}, local={"path": "/mnt/disk"})
    await world.apply(local, b.pod(**mounting()) | UNSCHEDULABLE)
    plan = await world.plan()
    assert ([planned.node_name for planned in plan.nodes], plan.unschedulable["east"]) == ([node], {})


async def test_a_resize_is_counted_until_the_kubelet_has_carried_it_out(world):
    key = await world.run_pod("shrinking", await start_a_node(world, cpu=3), cpu=1)
    for cpu in (3, 1):
        status = {"name": "main", "allocatedResources": {"cpu": 1}, "resources": {"requests": {"cpu": cpu}}}
        await world.set_status(apis.PODS, key, {"containerStatuses": [status]})
        await world.plan()
        await world.reconcile_groups()
        (node,) = machine_steps.group(world).status.nodes
        assert node.pod_requests["cpu"] == 1000 * cpu


async def test_a_pod_is_evicted_to_save_money_only_once_its_protection_has_ended(world):
    key = await world.run_pod("report", large := await start_a_node(world, cpu=6), annotations=FOR_AN_HOUR)
    await world.set_status(apis.PODS, key, {"startTime": world.clock.stamp()})
    for minutes, evicted in ((55, set()), (10, {large})):
        world.clock.advance(minutes=minutes)
        await world.start()
        await world.plan()
        await world.reconcile_groups()
        assert await machine_steps.evicted(world) == evicted


async def test_a_repair_waits_until_a_pods_protection_has_ended(world):
    sick, _ = await machine_steps.start(world, 2)
    key = await world.run_pod("job", sick, annotations=FOR_AN_HOUR)
    await world.set_status(apis.PODS, key, {"startTime": world.clock.stamp()})
    await machine_steps.lose_devices(world, sick)
    await machine_steps.outlast_the_repair_time(world)
    assert machine_steps.says(world) == "RepairBlocked"
    await world.reconcile_groups(minutes=40)
    assert machine_steps.says(world) == "Repairing"


async def test_a_replica_says_that_it_is_protected_until_its_pod_no_longer_is(world):
    await world.start(machine_steps.SMALL, b.deployment())
    (pod,), (replica,) = await world.items(apis.PODS), world.store.all(ModelReplica)
    await world.patch(apis.PODS, apis.key_of(pod), {"metadata": {"annotations": FOR_AN_HOUR}})
    await world.set_status(apis.PODS, apis.key_of(pod), {"startTime": world.clock.stamp()})
    await world.reconcile(Replicas, replica.key)  # The first only makes its workload.
    for minutes, is_protected in ((59, True), (1, None)):
        world.clock.advance(minutes=minutes)
        await world.reconcile(Replicas, replica.key)
        assert (await world.get(ModelReplica, replica.key))["status"].get("doNotDisrupt") == is_protected


async def test_a_role_that_denies_volumes_is_reported_and_leaves_the_cluster_connected(world, monkeypatch):
    kinds = [api.plural for api in (*world.connection.informers, apis.LIMIT_RANGES, apis.STORAGE_CLASSES)]
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "older"}}
    role = rbac | {
        "kind": "ClusterRole",
        "rules": [{"apiGroups": ["*"], "resources": kinds, "verbs": ["list", "watch"]}],
    }
    binding = rbac | {
        "kind": "ClusterRoleBinding",
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "older"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "team", "name": "default"}],
    }
    await world.apply(bound_claim(), pod := b.pod(**mounting()), role, binding)
    reply = await world.client.request("POST", apis.SERVICE_ACCOUNTS.path("team", "default", "token"), {"spec": {}})
    monkeypatch.setattr(Informer, "run", WATCH)
    connection = Connection(
        dataclasses.replace(world.config, certificate=None, key=None, token=reply["status"]["token"]), []
    )
    connection.reachable = True
    volumes = connection.referenced.informers[apis.VOLUMES]
    try:
        async with asyncio.timeout(120):
            allowed = [
                informer for informer in connection.referenced.informers.values() if informer.api.plural in kinds
            ]
            await all_synced([*connection.informers.values(), *allowed])
            await connection.referenced.until_tried()
            condition = references_read(connection)
            assert (connection.trusted, condition.reason) == (True, "UnreadableKind")
            assert "persistentvolumes" in condition.message
            assert pod_of(pod, referenced_of(connection), what_if=False).needs.problem.reason == "UnreadableKind"
            role["rules"][0]["resources"] = ["*"]
            await world.apply(role)
            await all_synced(connection.referenced.informers.values())
        assert (references_read(connection), list(volumes.objects)) == (None, [("", "disk-data")])
    finally:
        await connection.close()
        for document in (binding, role):
            await world.delete(document, "older")

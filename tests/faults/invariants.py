"""What must hold, read straight from the API servers and the cloud's books. Each yields what is wrong."""

import asyncio
from collections import Counter

from earmark.api import labels
from earmark.api.core import is_deleting, is_ready
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.model_service import ModelService
from earmark.api.node_group import NodeGroup
from earmark.kube import apis
from earmark.kube.apis import api_of, key_of
from earmark.kube.client import Client
from tests.driving import condition
from tests.faults.world import CLUSTERS, GPUS, POOL_SIZE, persistently, until


async def listed(world, kind):
    return (await persistently(lambda: world.client.list(api_of(kind))))[0]


async def on_clusters(world, api):
    found = []
    for name in CLUSTERS:
        async with Client(world.wires.configs[name]) as client:
            found += (await persistently(lambda client=client: client.list(api, labelSelector=labels.MODEL_REPLICA)))[0]
    return found


async def steady_parts(world):
    """What no change touches, so that nothing may take it away but the death of its node."""
    replicas = (each for each in await listed(world, ModelReplica) if each["metadata"]["name"].startswith("steady"))
    pods = (each for each in await on_clusters(world, apis.PODS) if each["metadata"]["name"].startswith("steady"))
    return {(e["kind"], e["metadata"]["uid"], is_deleting(e), e["spec"].get("nodeName")) for e in (*replicas, *pods)}


async def always(world):
    groups = await listed(world, NodeGroup)
    if (reserved := sum(each["spec"]["size"] for each in groups if "reservation" in each["spec"])) > 2:
        yield f"{reserved} nodes are planned on a reservation of 2"
    for name, own in world.books.clusters.items():
        if (machines := sum(len(each.machines) for each in own.values())) > 2 * POOL_SIZE:
            yield f"cluster {name} has {machines} machines"
    if world.books.clusters.keys() != set(CLUSTERS):
        yield f"the cloud has clusters {sorted(world.books.clusters)}"
    for each in (*world.leaks, *world.wires.usurped, *world.destroyed):
        yield each


def _gpus_by_node(replicas):
    members = (member for each in replicas for engine in each["spec"]["engines"] for member in engine["members"])
    bound = {key_of(each): [pod["node"] for pod in each.get("status", {}).get("pods", [])] for each in replicas}
    held = Counter()
    for replica, member in zip(replicas, members, strict=True):
        held.update(dict.fromkeys(bound[key_of(replica)] or member["nodes"], member["deviceRequests"][0]["count"]))
    return held


async def once_converged(world):
    deployments, replicas, groups = (world.objects(each) for each in (ModelDeployment, ModelReplica, NodeGroup))
    wanted = {key_of(each): each["spec"]["replicas"] for each in deployments if each["metadata"]["name"] != "behemoth"}
    for each in (*deployments, *replicas, *world.objects(ModelService)):
        if (each["metadata"]["name"] != "behemoth" and condition(each)["status"] != "True") or is_deleting(each):
            yield f"{each['kind']} {key_of(each)} is not ready: {condition(each)}"
    made = Counter((key_of(each)[0], each["metadata"]["labels"][labels.DEPLOYMENT]) for each in replicas)
    if made != +Counter(wanted):
        yield f"replicas are {made}, not {wanted}"
    held = _gpus_by_node(replicas)
    if max(held.values(), default=0) > GPUS:
        yield f"a node is overcommitted: {held}"
    if held.keys() != (planned := {node for each in groups for node in each["spec"].get("nodes", [])}):
        yield f"nodes {planned} are planned, and {set(held)} are used"
    machines = {name: set(each.machines) for own in world.books.clusters.values() for name, each in own.items()}
    known = {key_of(each)[1]: {node["nodeName"] for node in each.get("status", {}).get("nodes", [])} for each in groups}
    if any(known.get(name) != each for name, each in machines.items()) or sum(map(len, machines.values())) != len(
        planned
    ):
        yield f"the cloud has {machines}, the groups have {known}, and {planned} are planned"
    if set(map(key_of, world.objects(ModelEndpoint))) != set(map(key_of, replicas)):
        yield "the endpoints are not those of the replicas"
    pods, workloads = await on_clusters(world, apis.PODS), await on_clusters(world, apis.DEPLOYMENTS)
    if not len(replicas) == len(workloads) == len(pods) == sum(map(is_ready, pods)):
        yield f"{len(replicas)} replicas have {len(workloads)} Deployments and {len(pods)} pods"
    if not {each["spec"].get("nodeName") for each in pods} <= set().union(*machines.values()):
        yield "a pod is on a machine that is gone"


async def check_always(world):
    assert not (broken := [problem async for problem in always(world)]), broken


async def converged(world, meanwhile=None):
    async def problem():
        await check_always(world)
        if not all(informer.synced.is_set() for informer in world.informers.values()):
            return "the control plane is away"
        if meanwhile:
            await meanwhile(world)
        return await anext(once_converged(world), None)

    await asyncio.sleep(0.3)
    await until(problem)

"""Karpenter and Cluster Autoscaler are found and reported, and the cluster stays ready."""

import asyncio

import pytest

from earmark.accounting.observed import waiting
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.provisioning import PodProvisioning
from earmark.controllers.cluster import policies
from earmark.controllers.cluster.clusters import Clusters
from earmark.kube import apis
from earmark.kube.autoscalers import find_autoscalers
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.workloads import pinning
from tests import builders as b

NODE_POOLS = apis.Api("karpenter.sh/v1", "NodePool", "nodepools")
POLICIES = [pinning.pinning_policy(version, PodProvisioning())[0] for version in policies.VERSIONS]


async def reported(world, **after):
    world.clock.advance(**after)
    await world.reconcile(Clusters, "east")
    assert world.store.get(InferenceCluster, "east").is_ready()
    found = await world.condition(InferenceCluster, "east", "SoleAutoscaler")
    return found["status"], found["reason"]


async def install_karpenters_kind(world):
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    names = {"kind": "NodePool", "plural": "nodepools"}
    spec = {"group": "karpenter.sh", "scope": "Cluster", "names": names, "versions": [version]}
    await world.apply(apis.CRDS.new(("", "nodepools.karpenter.sh"), spec=spec))
    async with asyncio.timeout(60):
        while not await world.client.serves(NODE_POOLS):
            await asyncio.sleep(0.05)


async def test_karpenter_and_a_clash_of_names_are_reported(world):
    await world.apply(b.machine(), b.cluster("east", b.pool()))
    assert await reported(world) == ("True", "NoneFound")
    await install_karpenters_kind(world)
    await world.apply(NODE_POOLS.new(("", "general")))
    assert await reported(world, minutes=1) == ("False", "OtherAutoscaler")
    await world.apply(b.cluster("east", b.pool() | {"name": "general"}))
    assert await reported(world) == ("False", "PoolNameClash")


@pytest.mark.parametrize(
    ("status", "minutes_old", "is_found"),
    [
        ("autoscalerStatus: Running\nnodeGroups:\n- name: a\n", 0, True),
        ("Cluster-wide:\n  Health: Healthy\nNodeGroups:\n  Name: a\n", 0, True),
        ("autoscalerStatus: Running\nclusterWide: {}\n", 0, False),
        ("nodeGroups:\n- name: a\n", 60, False),
        (None, 0, True),
        (None, 60, False),
    ],
)
async def test_cluster_autoscaler_is_found_by_its_status_or_else_its_lease(world, status, minutes_old, is_found):
    time = world.clock.stamp(minutes=-minutes_old).removesuffix("Z")
    await world.apply(apis.LEASES.new(("scaling", "cluster-autoscaler"), spec={"renewTime": f"{time}.000000Z"}))
    if status:
        config_map = apis.CONFIG_MAPS.new(("scaling", "cluster-autoscaler-status"), data={"status": status})
        as_go_prints = f"{time.replace('T', ' ')}.354884346 +0000 UTC m=+43.6"
        config_map["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/last-updated": as_go_prints}
        await world.apply(config_map)
    found = await find_autoscalers(world.client, world.clock.now())
    assert (found.found, found.unknown) == (["Cluster Autoscaler"] * is_found, {})


async def test_a_denied_read_is_unknown(world, monkeypatch):
    list_objects = Client.list

    async def deny_leases(client, api, *namespace, **selectors):
        if api == apis.LEASES:
            raise ApiError(403, "leases.coordination.k8s.io is forbidden")
        return await list_objects(client, api, *namespace, **selectors)

    monkeypatch.setattr(Client, "list", deny_leases)
    await world.apply(b.cluster("east"))
    assert await reported(world) == ("Unknown", "Unknown")


SELECTED = {"provision": "Selected", "podSelector": {"matchLabels": {"moved": "yes"}}}


async def pins_pods(world):
    return any([await world.get(apis.api_for(policy), pinning.NAME) for policy in POLICIES])


async def beside_karpenter(world, **spec):
    """Return the reason of `PodsKeptApart`, and whether a policy pins pods."""
    await install_karpenters_kind(world)
    await world.apply(NODE_POOLS.new(("", "general")), b.machine(), b.cluster("east", b.pool(), **spec))
    await reported(world, minutes=1)
    return (await world.condition(InferenceCluster, "east", "PodsKeptApart"))["reason"], await pins_pods(world)


async def test_pods_are_pinned_only_while_they_are_selected_beside_another_autoscaler(world):
    assert await beside_karpenter(world) == ("PoolRequired", False)
    assert await beside_karpenter(world, pods=SELECTED) == ("SelectedPodsPinned", True)
    world.writes.clear()
    await reported(world, minutes=1)
    assert [path for _, path in world.writes if pinning.NAME in path] == []
    await world.restart()
    assert await beside_karpenter(world, pods={"provision": "All"}) == ("OtherAutoscaler", False)
    assert await beside_karpenter(world, pods=SELECTED) == ("SelectedPodsPinned", True)
    await world.delete(NODE_POOLS, "general")
    assert await reported(world, minutes=1) == ("True", "NoneFound")
    assert not await pins_pods(world)


async def test_a_cluster_that_cannot_pin_pods_says_what_to_do(world, monkeypatch):
    monkeypatch.setattr(policies, "VERSIONS", ("v0",))
    assert await beside_karpenter(world, pods=SELECTED) == ("Unsupported", False)
    (row,) = (row for row in waiting([world.store.get(InferenceCluster, "east")]) if row["reason"] == "Unsupported")
    assert "Give them that node selector" in row["message"]


async def test_karpenter_is_not_forgotten_when_it_cannot_be_looked_for(world, monkeypatch):
    await beside_karpenter(world)

    async def unavailable(client, api):
        if api.api_version.startswith("karpenter.sh"):
            raise ApiError(503, "the server is currently unable to handle the request")
        return False

    monkeypatch.setattr(Client, "serves", unavailable)
    assert await reported(world, minutes=1) == ("False", "OtherAutoscaler")


@pytest.mark.parametrize(("spec", "reason"), [({}, "PoolRequired"), ({"pods": SELECTED}, "PolicyRefused")])
async def test_a_cluster_that_denies_admission_policies_stays_ready(world, monkeypatch, spec, reason):
    send = Client.request

    async def deny_policies(client, method, path, *args, **options):
        if client is not world.client and "mutatingadmissionpolic" in path:
            raise ApiError(403, "mutatingadmissionpolicies is forbidden")
        return await send(client, method, path, *args, **options)

    monkeypatch.setattr(Client, "request", deny_policies)
    assert await beside_karpenter(world, **spec) == (reason, False)

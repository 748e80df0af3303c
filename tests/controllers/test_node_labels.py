"""The labels and devices that the planner expects, on the Nodes that really register."""

import orjson
import pytest

from earmark.api.inference_cluster import MAX_CATALOGUE, InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.platform_labels import CSI_ZONES
from earmark.clouds.aws.catalogue import spec_of
from earmark.controllers.cluster.clusters import Clusters
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.local.kubernetes import Site, running_api_server, running_etcd
from earmark.local.supervisor import install_api
from tests import builders as b
from tests.controllers.harness import World
from tests.planner.supply.test_node_labels import SHAPES, ZONE_IDS

GPU = "nvidia.com/gpu"
L4 = {"karpenter.k8s.aws/instance-gpu-count": "1", "cloud.google.com/gke-accelerator": "nvidia-l4"}


@pytest.mark.parametrize(
    ("source", "zone", "machine"),
    [
        ("EKS", "us-east-1b", b.sized("g6.xlarge", **{GPU: 1})),
        ("GKE", "us-central1-b", b.sized("g2-standard-4", labels=L4, **{GPU: 1})),
    ],
)
async def test_a_node_has_every_label_that_the_plan_expected(world, source, zone, machine):
    pool = b.choosing(zones=[zone], minNodeCount=1, capacityTypes=["spot"])
    await world.start(machine, b.cluster("east", pool, source=source, region=zone[:-1].rstrip("-")))
    (offering,) = world.context.latest_plan.value.snapshot.supply.offerings
    (name,) = world.machines
    # Leave the Node with what a real cloud adds, or is asked to add, by itself.
    removed = [*offering.type_labels, *CSI_ZONES.values()]
    await world.patch(apis.NODES, name, {"metadata": {"labels": dict.fromkeys(removed)}})
    await world.reconcile_groups()

    on_node = (await world.get(apis.NODES, name))["metadata"]["labels"]
    assert offering.labels.items() <= on_node.items()
    assert world.templates[name].taints == [taint.dump() for taint in offering.taints]
    unknown = {key for key, label in offering.labels.unknown.items() if label.exists} - {"kubernetes.io/hostname"}
    assert on_node.keys() - offering.labels.keys() == unknown


async def test_the_largest_catalogue_leaves_a_third_of_an_object_free(world):
    optimized = {"EbsOptimizedSupport": "default", "EbsOptimizedInfo": {"MaximumBandwidthInMbps": 10000}}
    entry = spec_of(SHAPES[3] | {"EbsInfo": optimized}, 1.234, 0.456, zone_ids=ZONE_IDS).shortened().dump()
    catalogue = {f"m{number}idn.24xlarge": entry for number in range(MAX_CATALOGUE)}
    await world.apply(b.cluster("east") | {"status": {"catalogue": catalogue}})
    assert len(orjson.dumps(await world.get(InferenceCluster, "east"))) < 2**20


async def test_a_cluster_without_dra_is_ready_and_keeps_its_gpu_nodes(binaries, tmp_path, monkeypatch):
    async with (
        running_etcd(Site(binaries, tmp_path / "etcd", tmp_path)) as etcd,
        running_api_server(
            Site(binaries, tmp_path / "api", tmp_path), etcd, "--runtime-config=resource.k8s.io/v1=false"
        ) as config,
    ):
        async with Client(config) as client:
            await install_api(client)
        async with World(config).running(monkeypatch) as world:
            for informer in (*world.connection.informers.values(), *world.connection.referenced.informers.values()):
                await informer.refresh()
            waiting = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
            pod = b.pod(extended={GPU: 1}) | {"status": waiting}
            await world.apply(b.machine(), b.cluster("east", b.pool()), b.deployment(), pod)
            await world.reconcile(Clusters, "east")
            assert (await world.condition(InferenceCluster, "east", "ClusterReady"))["status"] == "True"
            assert (await world.condition(InferenceCluster, "east", "DraServed"))["status"] == "False"

            assert not (await world.plan()).replicas
            await world.reconcile_groups()
            ((name, template),) = world.templates.items()
            await world.add_node(name, template.labels, template.capacity)
            for _ in range(3):
                await world.reconcile_groups(minutes=20)
            (group,) = await world.items(NodeGroup)
            assert (world.machines, group["status"]["ready"], template.capacity[GPU]) == ({name}, 1, 1)

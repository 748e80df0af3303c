"""Where a pod's persistent volumes let it run, and when no new node would help it."""

import pytest

from earmark.planner.demand.cluster_pods import pod_of
from tests import builders as b
from tests.planner.planning import Planned
from tests.referenced import bound_claim, ephemeral, mounting, storage_class, volume_claim, with_metadata

ZONE, HOST, EBS_ZONE = "topology.kubernetes.io/zone", "kubernetes.io/hostname", "topology.ebs.csi.aws.com/zone"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
A, B, C = ZONES = "us-east-1a", "us-east-1b", "us-east-1c"
POOL = b.sized("small", 2, 4, 0.1), b.sized("large", 16, 32, 1), b.cluster("east", b.choosing(zones=list(ZONES)))
POD = b.pod(**mounting())
LOCAL = {"local": {"path": "/mnt/disk"}}
OLD, NEW = "2025-01-01T00:00:00Z", "2026-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("documents", "zone"),
    [
        ([POD, bound_claim("data", {ZONE: [B]})], B),
        ([POD, bound_claim("data", {EBS_ZONE: [C]})], C),
        ([POD, bound_claim("data", {"topology.gke.io/zone": ["elsewhere"]}, {"topology.gke.io/zone": [B]})], B),
        ([POD, bound_claim("data", {OLD_ZONE: [C], "failure-domain.beta.kubernetes.io/region": ["us-east-1"]})], C),
        ([POD, bound_claim(labels={OLD_ZONE: B}, awsElasticBlockStore={"volumeID": "vol-1"})], B),
        ([POD, bound_claim(labels={ZONE: f"elsewhere__{C}"})], C),
        ([POD, bound_claim(modes=["ReadWriteMany"])], A),
        ([b.pod(**mounting("x", "y")), bound_claim("x", {ZONE: [A, C]}), bound_claim("y", {EBS_ZONE: [B, C]})], C),
        ([b.pod(**mounting(), nodeSelector={ZONE: C}), bound_claim("data", {ZONE: [B, C]})], C),
        ([POD, volume_claim(storageClassName="fast"), storage_class("fast", {EBS_ZONE: [B]})], B),
        ([POD, volume_claim(storageClassName="fast"), storage_class("fast")], A),
        ([POD, volume_claim(), storage_class("fast", {ZONE: [C]}, default=True), storage_class("b", {ZONE: [B]})], C),
        (
            [
                POD,
                volume_claim(),
                with_metadata(storage_class("a", {ZONE: [B]}, default=True), creationTimestamp=OLD),
                with_metadata(storage_class("b", {ZONE: [C]}, default=True), creationTimestamp=NEW),
            ],
            C,
        ),
        (
            [
                POD,
                volume_claim(annotations={"volume.beta.kubernetes.io/storage-class": "old"}),
                storage_class("old", {ZONE: [B]}),
            ],
            B,
        ),
        ([b.pod(**ephemeral(storageClassName="fast")), storage_class("fast", {ZONE: [C]})], C),
        ([b.pod(**ephemeral(storageClassName="fast")), bound_claim("pod-scratch", {ZONE: [B]})], B),
    ],
)
def test_a_pod_gets_a_node_where_its_volumes_can_be(documents, zone):
    assert Planned(POOL, documents).hosts("zone") == {zone: 1}


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([], "PersistentVolumeClaim data does not exist"),
        ([volume_claim(volume="lost")], "PersistentVolume lost does not exist"),
        ([bound_claim(), with_metadata(volume_claim(volume="disk-data"), deletionTimestamp=NEW)], "is being deleted"),
        ([volume_claim(storageClassName="absent")], "StorageClass absent does not exist"),
        ([volume_claim(), storage_class()], "no StorageClass"),
        ([volume_claim(storageClassName=""), storage_class(default=True)], "no StorageClass"),
        ([volume_claim(), storage_class(default=True, mode="Immediate")], "volumeBindingMode Immediate"),
        ([volume_claim(), storage_class(default=True, provisioner="kubernetes.io/no-provisioner")], "Unsupported"),
        (
            [volume_claim(annotations={"volume.kubernetes.io/selected-node": "chosen"}), storage_class(default=True)],
            f"{HOST} In chosen",
        ),
        ([bound_claim("data", {HOST: ["old"]}, **LOCAL)], f"{HOST} In old"),
        ([bound_claim("data", {ZONE: [A]}, **LOCAL)], "names no host"),
        ([bound_claim("data", {EBS_ZONE: ["us-east-1f"]})], f"{ZONE} In us-east-1f"),
        ([bound_claim("data", {ZONE: [A]}, labels={ZONE: B})], "different zones"),
    ],
)
def test_no_node_is_bought_that_would_not_let_the_pod_start(documents, words):
    planned = Planned(POOL, POD, documents)
    assert not planned.nodes
    assert words in planned.reasons["pod"]


@pytest.mark.parametrize(
    ("provisioner", "volumes", "pods", "nodes"),
    [
        ("ebs.csi.aws.com", 1, 25, 1),
        ("ebs.csi.aws.com", 1, 26, 2),
        ("kubernetes.io/aws-ebs", 3, 9, 2),
        ("nfs", 3, 26, 1),
    ],
)
def test_a_node_is_given_no_more_disks_than_it_can_attach(provisioner, volumes, pods, nodes):
    (scratch,) = ephemeral()["volumes"]
    small = b.pods(pods, cpu="10m", memory="1Mi", volumes=[scratch | {"name": f"v{n}"} for n in range(volumes)])
    planned = Planned(POOL, small, storage_class(default=True, provisioner=provisioner))
    assert (len(planned.nodes), planned.unplaced) == (nodes, {})


def test_a_volumes_zone_does_not_narrow_the_zones_that_a_spread_counts():
    claims = [bound_claim(name, {ZONE: [C]}) for name in "xy"]
    pods = [b.pod(name, labels={"app": "db"}, **b.spread("db"), **mounting(name)) for name in "xy"]
    node = with_metadata({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}, labels={ZONE: A})
    planned = Planned(POOL, node, claims, pods)
    assert (planned.hosts("zone"), len(planned.unplaced)) == ({C: 1}, 1)


def test_a_malformed_volume_is_named_with_its_field():
    (error,) = Planned(POOL, POD, bound_claim("data", {ZONE: "us-east-1a"})).errors
    assert "Pod team/pod: PersistentVolume disk-data: spec.nodeAffinity.required.nodeSelectorTerms[0]" in error


def test_pods_whose_volumes_are_in_one_zone_share_a_digest():
    documents = b.flattened(bound_claim(name, {ZONE: [zone]}) for name, zone in zip("xyz", (A, A, B), strict=True))
    referenced = {
        (found["kind"], found["metadata"].get("namespace", ""), found["metadata"]["name"]): found for found in documents
    }
    x, y, z = (pod_of(b.pod(name, **mounting(name)), referenced, what_if=True).needs for name in "xyz")
    assert x is y is not z


def alone_on_a_large_node(*documents):
    """Plan again after the large pod that the others shared a node with has gone."""
    first = Planned(POOL, b.pod("large", cpu=12, nodeSelector={ZONE: C}))
    (node,) = first.nodes

    def running(pod):
        return with_metadata(pod, ownerReferences=[{"kind": "StatefulSet"}]) | {
            "spec": pod["spec"] | {"nodeName": node}
        }

    given = [running(found) if found["kind"] == "Pod" else found for found in b.flattened(documents)]
    return first.then(given, without=["Pod"], started=True)


@pytest.mark.parametrize(
    ("documents", "zone"),
    [
        ([POD, bound_claim("data", {EBS_ZONE: [C]})], C),
        (
            [
                b.pod(**ephemeral()),
                bound_claim("pod-scratch", {ZONE: [C]}),
                storage_class("b", {ZONE: [B]}, default=True),
            ],
            B,
        ),
    ],
)
def test_a_move_to_save_money_goes_where_the_replacement_finds_its_volume(documents, zone):
    moved = alone_on_a_large_node(documents)
    assert (moved.types, moved.hosts("zone")) == ({"small": 1}, {zone: 1})


@pytest.mark.parametrize(
    "documents",
    [
        [POD],
        [POD, bound_claim("data", {HOST: ["any"]}, **LOCAL)],
        [POD, bound_claim(hostPath={"path": "/data"})],
        [b.pod(volumes=[{"name": "disk", "gcePersistentDisk": {"pdName": "disk"}}])],
        [b.pods(2, cpu="500m", **mounting()), bound_claim("data", {ZONE: [C]})],
    ],
)
def test_a_pod_that_might_lose_its_data_is_not_moved_to_save_money(documents):
    kept = alone_on_a_large_node(documents)
    assert (kept.types, kept.report["pods"]) == ({"large": 1}, [])


@pytest.mark.parametrize(("mode", "placed"), [("ReadWriteOnce", 1), ("ReadWriteOncePod", 1), ("ReadWriteMany", 3)])
def test_one_node_is_bought_for_a_claim_that_one_node_can_use(mode, placed):
    planned = Planned(POOL, b.pods(3, cpu=2, **mounting()), bound_claim(modes=[mode]))
    assert len(planned.nodes) == placed
    assert [f"{mode} claim" in reason for reason in planned.reasons.values()] == [True] * (3 - placed)


@pytest.mark.parametrize(("metadata", "waits"), [({}, True), ({"deletionTimestamp": NEW}, False)])
def test_a_pod_waits_for_a_claim_that_is_in_use_unless_its_user_is_stopping(metadata, waits):
    user = with_metadata(b.pod("user", nodeName="elsewhere", **mounting()), **metadata)
    planned = Planned(POOL, POD, user, bound_claim(modes=["ReadWriteOncePod"]))
    assert (bool(planned.unplaced), bool(planned.nodes)) == (waits, not waits)


def test_a_pod_with_a_local_volume_does_not_keep_its_neighbours_on_a_node_that_has_to_go():
    kept = alone_on_a_large_node(POD, bound_claim("data", {HOST: ["any"]}, **LOCAL), b.pod("neighbour"))
    renamed = b.cluster("east", b.choosing("renamed", zones=list(ZONES)))
    assert [pod["name"] for pod in kept.then(renamed, started=True).report["pods"]] == ["neighbour"]

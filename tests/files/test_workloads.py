"""Deployments, ReplicaSets, StatefulSets and Jobs are planned as their pods, and whatever is skipped is listed."""

import json

import pytest

from earmark.files.cluster_pods import read_pods
from earmark.files.documents import Document
from earmark.files.manifests import read_manifests
from earmark.files.what_if import what_if
from earmark.planner.settings import Settings
from tests import builders as b
from tests.driving import as_list, earmark
from tests.planner.planning import Planned

ZONE = "topology.kubernetes.io/zone"
EAST = {"modelplane.ai/cluster": "east"}
SPEC = {"containers": [{"name": "main", "resources": {"requests": {"cpu": "3"}}}]}
MACHINE = {
    "apiVersion": "earmark.dev/v1alpha1",
    "kind": "InstanceType",
    "metadata": {"name": "c7i.xlarge"},
    "spec": {"price": "0.25", "capacity": {"cpu": 4, "memory": "8Gi", "pods": 58}},
}
POOL = {
    "name": "general",
    "maxNodeCount": 50,
    "zones": ["us-east-1a", "us-east-1b", "us-east-1c"],
    "requirements": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}],
}


def cluster(name="east"):
    spec = {"cluster": {"source": "EKS", "eks": {"region": "us-east-1"}}, "nodePools": [POOL]}
    return made("modelplane.ai/v1alpha1", "InferenceCluster", name, spec=spec) | {"metadata": {"name": name}}


def made(version, kind, name, labels=None, owner=None, **fields):
    metadata = {"name": name, "namespace": "shop", "labels": labels or {}}
    if owner:
        metadata["ownerReferences"] = [dict(zip(("kind", "name"), owner.split("/"), strict=True))]
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | fields


def workload(kind, name="api", labels=EAST, owner=None, status=None, pod_spec=None, **spec):
    template = {"metadata": {"labels": {"app": "api"}}, "spec": SPEC | (pod_spec or {})}
    spec = {"selector": {"matchLabels": {"app": "api"}}, "template": template} | spec
    return made("batch/v1" if kind == "Job" else "apps/v1", kind, name, labels, owner, spec=spec, status=status or {})


def pod(name, owner=None, labels=EAST, phase="Pending", **spec):
    return made("v1", "Pod", name, labels | {"app": "api"}, owner, spec=SPEC | spec, status={"phase": phase})


def planned(*documents):
    return what_if([Document("test", [MACHINE, cluster(), *documents])], b.NOW, Settings()).report()


def names(*documents):
    report = planned(*documents)
    assert (report["errors"], report["unplaced"]) == ([], [])
    return sorted(placed["name"] for placed in report["pods"])


@pytest.mark.parametrize("kind", ["Deployment", "ReplicaSet", "StatefulSet"])
def test_replicas_become_pods(kind):
    report = planned(workload(kind, replicas=4))
    assert (len(report["pods"]), report["addedHourlyCost"], report["unread"]) == (4, 1, [])
    assert (len(names(workload(kind))), len(names(workload(kind, replicas=0)))) == (1, 0)


@pytest.mark.parametrize(
    ("spec", "status", "count"),
    [
        ({}, {}, 1),
        ({"parallelism": 5}, {}, 5),
        ({"completions": 9}, {}, 1),
        ({"parallelism": 5, "completions": 2}, {}, 2),
        ({"parallelism": 5, "completions": 9}, {"succeeded": 6}, 3),
        ({"parallelism": 5}, {"succeeded": 1}, 0),
        ({"parallelism": 5, "suspend": True}, {}, 0),
        ({"parallelism": 5}, {"conditions": [{"type": "Failed", "status": "True"}]}, 0),
        ({"parallelism": 5}, {"conditions": [{"type": "Failed", "status": "False"}]}, 5),
    ],
)
def test_a_job_wants_the_pods_that_it_would_run_at_once(spec, status, count):
    assert len(names(workload("Job", status=status, **spec))) == count


def test_work_that_kueue_holds_back_is_no_demand_and_draws_no_warning():
    queued = EAST | {"kueue.x-k8s.io/queue-name": "batch"}
    gates = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    held = [
        workload("Job", "held", queued, suspend=True),
        workload("Job", "gated", pod_spec=gates),
        pod("one", **gates),
    ]
    report = planned(*held, workload("Job", "admitted", queued, parallelism=2, suspend=False))
    assert [placed["name"] for placed in report["pods"]] == ["admitted-0", "admitted-1"]
    assert (report["unplaced"], report["warnings"], report["errors"]) == ([], [], [])


def test_kueues_own_kinds_are_skipped_with_what_that_means():
    kinds = "ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass"
    report = planned(*(made("kueue.x-k8s.io/v1beta2", kind, "any") for kind in kinds))
    reasons = [entry["reason"] for entry in report["unread"]]
    for reason, advice in zip(reasons, ["planned as admitted", "nodeSelector", "priorityClassName"], strict=True):
        assert advice in reason


@pytest.mark.parametrize("labels", [EAST, {}], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("with_replica_sets", [True, False])
def test_a_dump_counts_each_pod_once(labels, with_replica_sets):
    replica_sets = [
        workload("ReplicaSet", "api-old", labels, "Deployment/api", replicas=1),
        workload("ReplicaSet", "api-new", labels, "Deployment/api", replicas=3),
    ]
    pods = [
        pod("api-old-a", "ReplicaSet/api-old", labels, "Running", nodeName="somebody-elses"),
        pod("api-new-a", "ReplicaSet/api-new", labels),
        pod("api-new-b", "ReplicaSet/api-new", labels, "Failed"),
    ]
    dump = [workload("Deployment", labels=labels, replicas=3), *pods, *replica_sets * with_replica_sets]
    assert names(*dump) == ["api-0", "api-new-a"]
    assert "leaves 1 running pod on nodes that no NodeGroup reports" in planned(*dump)["warnings"][0]


def test_a_replica_set_adopts_a_bare_pod_and_a_deployment_does_not():
    assert names(workload("ReplicaSet", replicas=2), pod("api-0")) == ["api-0", "api-1"]
    assert names(workload("Deployment", replicas=2), pod("api-0")) == ["api-0", "api-1", "api-2"]


def test_a_stateful_set_makes_only_the_ordinals_that_are_missing():
    held = pod("api-6", "StatefulSet/api", phase="Running", nodeName="somebody-elses")
    assert names(workload("StatefulSet", replicas=3, ordinals={"start": 5}), held) == ["api-5", "api-7"]


def test_a_stateful_sets_pods_go_where_their_volumes_are_or_can_be():
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": ["us-east-1b"]}]}]
    zone = {"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["us-east-1c"]}]}]}
    fields = {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer"}
    storage = [
        made("storage.k8s.io/v1", "StorageClass", "fast", allowedTopologies=allowed, **fields),
        made("v1", "PersistentVolumeClaim", "data-api-1", spec={"volumeName": "kept"}),
        made("v1", "PersistentVolume", "kept", spec={"nodeAffinity": {"required": zone}}),
    ]
    claims = [{"metadata": {"name": "data"}, "spec": {"storageClassName": "fast"}}]
    stateful_set = workload("StatefulSet", replicas=2, volumeClaimTemplates=claims)
    report = planned(stateful_set, *storage)
    zones = {node["name"]: node["zone"] for node in report["nodes"]}
    assert [zones[placed["node"]] for placed in report["pods"]] == ["us-east-1b", "us-east-1c"]
    alone = planned(stateful_set)
    assert len(alone["pods"]) == 2
    assert "lacks the StorageClass" in alone["warnings"][0]


def test_a_workload_without_a_cluster_goes_to_the_only_one_and_a_bare_pod_does_not():
    given = workload("Deployment", labels={}), pod("bare", labels={})
    one, two = planned(*given), planned(*given, cluster("west"))
    assert ([placed["cluster"] for placed in one["pods"]], two["pods"]) == (["east"], [])
    assert [entry["name"] for entry in one["unread"]] == ["bare"]
    assert {entry["name"] for entry in two["unread"]} == {"api", "bare"}


def test_the_template_can_name_the_cluster():
    deployment = workload("Deployment", labels={})
    deployment["spec"]["template"]["metadata"]["labels"]["modelplane.ai/cluster"] = "west"
    assert [placed["cluster"] for placed in planned(cluster("west"), deployment)["pods"]] == ["west"]


def test_classes_give_a_priority_and_an_overhead():
    classes = [
        made("scheduling.k8s.io/v1", "PriorityClass", "usual", value=10, globalDefault=True),
        made("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=90),
        made("node.k8s.io/v1", "RuntimeClass", "kata", overhead={"podFixed": {"cpu": "250m"}}),
    ]
    pods = pod("a"), pod("b", priorityClassName="urgent", runtimeClassName="kata"), pod("c", runtimeClassName="other")
    given = read_manifests([Document("test", [*classes, *pods])])
    needs = [found.needs for found in read_pods(given)[0]["east"].pods]
    assert [(one.priority, dict(one.shape.resources)["cpu"]) for one in needs] == [(10, 3000), (90, 3250), (10, 3000)]
    assert "lacks RuntimeClass other" in given.warnings[0]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"replicas": 2_000_000_000}, "spec.replicas: 2,000,000,000 more pods are too many"),
        ({"replicas": -1}, "spec.replicas"),
        ({"replicas": "3"}, "spec.replicas: must be a whole number"),
        ({"template": []}, "spec.template: must be a mapping"),
        ({"pod_spec": {"containers": [{"resources": {"requests": {"cpu": "lots"}}}]}}, "resources.requests.cpu"),
    ],
)
def test_a_bad_workload_is_named_and_the_rest_is_planned(spec, words):
    report = planned(workload("Deployment", "bad", **spec), workload("Job"))
    (error,) = report["errors"]
    assert "Deployment shop/bad" in error
    assert words in error
    assert len(report["pods"]) == 1


def test_a_workloads_pod_with_malformed_labels_is_an_error():
    bad = pod("api-a", "Job/api")
    bad["metadata"]["labels"] = 7
    assert "metadata.labels: must be a mapping" in planned(workload("Job"), bad)["errors"][0]


def test_a_patch_that_names_no_cluster_is_skipped():
    report = planned(made("apps/v1", "Deployment", "patch", spec={"replicas": 2}))
    assert (report["errors"], [entry["reason"] for entry in report["unread"]]) == ([], ["spec.template: required"])


def test_the_items_of_the_api_servers_own_list_take_its_kind():
    item = {key: value for key, value in workload("Deployment", replicas=2).items() if key in ("metadata", "spec")}
    assert len(names({"apiVersion": "apps/v1", "kind": "DeploymentList", "items": [item]})) == 2


def test_what_is_skipped_is_in_the_json_and_in_the_text():
    skipped = [
        made("karpenter.k8s.aws/v1", "EC2NodeClass", "graviton"),
        made("batch/v1", "CronJob", "nightly", spec={"jobTemplate": {}}),
        made("extensions/v1beta1", "Deployment", "old"),
        made("example.com/v1", "AllowList", "partners"),
    ]
    given = as_list(MACHINE, cluster(), *skipped)
    report = json.loads(earmark("plan", "-o", "json", "-f", "-", input=given).stdout)
    assert [entry["name"] for entry in report["unread"]] == ["graviton", "nightly", "old", "partners"]
    assert "earmark import" in report["unread"][0]["reason"]
    for run in earmark("plan", "-f", "-", input=given), earmark("explain", "cluster/east", "-f", "-", input=given):
        assert "1 CronJob skipped" in run.stderr
        assert "shop/nightly" in run.stderr


def test_a_node_in_a_file_does_not_hide_what_the_statuses_record():
    fresh = Planned(MACHINE, cluster(), pod("first"))
    (group,) = fresh.state()
    (name,) = group["spec"]["nodes"]
    status = {"name": name, "nodeName": "a", "ready": True, "hasPods": True, "podRequests": {"cpu": 3000}}
    node = made("v1", "Node", "a", status={"allocatable": {"cpu": 4, "memory": "8Gi", "pods": 58}})
    report = planned(group | {"status": {"nodes": [status]}}, node, workload("Deployment", status={"replicas": 1}))
    assert (report["errors"], len(report["nodes"])) == ([], 2)
    assert "NodeGroups may count them too" in report["warnings"][0]

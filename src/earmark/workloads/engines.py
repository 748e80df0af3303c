"""A ModelReplica's Standalone engines, as one Deployment for each copy."""

import hashlib
import math
from collections.abc import Iterator, Mapping

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import CPU_DRIVER
from earmark.api.kinds import Stored
from earmark.api.model_replica import ModelReplica, ReplicaEngine, ReplicaMember
from earmark.api.pod_template import Container

SERVED_MODEL_NAME = "MODELPLANE_SERVED_MODEL_NAME"

_CLAIM = "devices"


def served_model(replica: Stored) -> str:
    return f"{replica.namespace}/{replica.labels.get(labels.DEPLOYMENT, replica.name)}"


def workload_name(replica: str, engine: str, copy: int) -> str:
    return labels.derived_name(replica, f"{replica}/{engine}/{copy}", limit=46)


def owner_label(namespace: str, replica: str) -> str:
    """Unique across namespaces, and short enough for a label's value."""
    return labels.derived_name(replica, f"{namespace}/{replica}", digits=10)


def namespace_for(namespace: str) -> Json:
    marks = {labels.MANAGED: "true", labels.NAMESPACE: namespace}
    metadata = {"name": labels.workload_namespace(namespace), "labels": marks}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def workloads(replica: ModelReplica, hints: Mapping[str, str | None], *, own_nodes: bool) -> Iterator[Json]:
    """`hints` gives the Node to prefer for each Deployment. `own_nodes` means that they carry our group's label."""
    for engine in replica.spec.engines:
        (member,) = engine.members
        for copy in range(engine.copies):
            name = workload_name(replica.name, engine.name, copy)
            claim = _claim_template(replica, name, member)
            yield claim
            yield _deployment(replica, engine, copy, claim["metadata"]["name"], hints.get(name), own_nodes)


def hint_of(deployment: Json) -> str | None:
    affinity = deployment["spec"]["template"]["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("preferredDuringSchedulingIgnoredDuringExecution", [])
    return next((field["values"][0] for term in terms for field in term["preference"].get("matchFields", [])), None)


def _metadata(replica: ModelReplica, name: str) -> Json:
    marks = {
        labels.MANAGED: "true",
        labels.MODEL_REPLICA: owner_label(*replica.key),
        labels.NAMESPACE: replica.namespace,
    }
    annotations = {labels.OWNER: replica.name}
    namespace = labels.workload_namespace(replica.namespace)
    return {"name": name, "namespace": namespace, "labels": marks, "annotations": annotations}


def _engine_container(member: ReplicaMember) -> Container:
    return next(each for each in member.template.spec.containers if each.name == "engine")


def _claim_template(replica: ModelReplica, workload: str, member: ReplicaMember) -> Json:
    requests = []
    for index, each in enumerate(member.device_requests or []):
        exactly: Json = {"deviceClassName": each.device_class_name, "allocationMode": "ExactCount", "count": each.count}
        exactly["selectors"] = [{"cel": {"expression": selector.cel}} for selector in each.selectors]
        if each.device_class_name == CPU_DRIVER:
            cores = math.ceil(_engine_container(member).requested.get("cpu", 0) / 1000)
            exactly["capacity"] = {"requests": {f"{CPU_DRIVER}/cpu": str(cores)}}
        requests.append({"name": f"request-{index}", "exactly": exactly})
    # A template cannot be changed, so other content gets another name.
    digest = hashlib.sha256(orjson.dumps(requests)).hexdigest()[:8]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": _metadata(replica, f"{workload}-{digest}"),
        "spec": {"spec": {"devices": {"requests": requests}}},
    }


def _deployment(
    replica: ModelReplica, engine: ReplicaEngine, copy: int, claim: str, hint: str | None, own_nodes: bool
) -> Json:
    (member,) = engine.members
    metadata = _metadata(replica, workload_name(replica.name, engine.name, copy))
    given = member.template.metadata.dump() if member.template.metadata else {}
    theirs = {
        field: {key: value for key, value in given.get(field, {}).items() if not key.startswith("earmark.dev/")}
        for field in ("labels", "annotations")
    }
    selector = {labels.WORKLOAD: metadata["name"]}
    marks = {
        labels.SERVING: replica.name,
        labels.DEPLOYMENT: replica.metadata.labels.get(labels.DEPLOYMENT, ""),
        labels.REPLICA: replica.metadata.labels.get(labels.REPLICA_INDEX, ""),
        labels.ROLE: member.role,
    } | ({labels.ENGINE: engine.name} if labels.is_value(engine.name) else {})
    pod = {
        "labels": theirs["labels"] | metadata["labels"] | selector | marks,
        "annotations": theirs["annotations"] | metadata["annotations"] | {labels.PORT: str(replica.spec.port)},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata,
        "spec": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},  # The plan holds devices for one pod.
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": pod,
                "spec": _pod_spec(replica, member, claim) | _placement(member, hint, own_nodes),
            },
        },
    }


def _pod_spec(replica: ModelReplica, member: ReplicaMember, claim: str) -> Json:
    containers = [
        _engine(replica, each) if each.name == "engine" else each.dump() for each in member.template.spec.containers
    ]
    return member.template.spec.dump() | {
        "containers": containers,
        "resourceClaims": [{"name": _CLAIM, "resourceClaimTemplateName": claim}],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which the engine reads.
    }


def _engine(replica: ModelReplica, container: Container) -> Json:
    engine = container.dump()
    ports = engine.get("ports", [])
    if not any(each.get("name") == "http" for each in ports):
        ports = [each for each in ports if each["containerPort"] != replica.spec.port]
        ports.append({"name": "http", "containerPort": replica.spec.port})
    model = served_model(replica)
    theirs = [each for each in engine.get("env", []) if each["name"] != SERVED_MODEL_NAME]
    probe = {"httpGet": {"path": "/health", "port": "http"}, "initialDelaySeconds": 30, "timeoutSeconds": 5}
    return engine | {
        "ports": ports,
        "env": [{"name": SERVED_MODEL_NAME, "value": model}, *theirs],  # First, so that $(NAME) expands in theirs.
        "resources": engine.get("resources", {}) | {"claims": [{"name": _CLAIM}]},
        "readinessProbe": engine.get("readinessProbe", probe),
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }


def _placement(member: ReplicaMember, hint: str | None, own_nodes: bool) -> Json:
    """The group is required and the node only preferred, so a pod outlives its node without the control plane."""
    node_selector = {labels.POOL: member.node_pool_name}
    if own_nodes and member.node_group_name:
        node_selector[labels.NODE_GROUP] = member.node_group_name
    ours = {"matchLabels": {labels.MANAGED: "true"}}
    term: Json
    if hint:
        field = {"key": "metadata.name", "operator": "In", "values": [hint]}
        kind, term = "nodeAffinity", {"preference": {"matchFields": [field]}}
    else:
        together = {"topologyKey": labels.HOSTNAME, "labelSelector": ours, "namespaceSelector": {}}
        kind, term = "podAffinity", {"podAffinityTerm": together}
    # Any constraint of a pod's own turns off the scheduler's default spreading, which would undo the plan's packing.
    no_spread = {"maxSkew": 1000, "topologyKey": labels.HOSTNAME, "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "nodeSelector": node_selector,
        "affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100} | term]}},
        "topologySpreadConstraints": [no_spread],
        "tolerations": [
            *({"key": key, "operator": "Exists"} for key in (*labels.ACCELERATOR_TAINTS, labels.RESTRICTED)),
            *(each.dump() for each in member.tolerations),
        ],
    }

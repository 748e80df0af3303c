"""The pod of one member of an engine, and the claim on its devices."""

import hashlib
import math
from collections.abc import Sequence

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import CPU_DRIVER
from earmark.api.kinds import Stored
from earmark.api.model_replica import ModelReplica, ReplicaEngine, ReplicaMember
from earmark.api.pod_template import Container
from earmark.workloads.caches import MOUNT, claim_name

_CLAIM = "devices"


def served_model(replica: Stored) -> str:
    return f"{replica.namespace}/{replica.labels.get(labels.DEPLOYMENT, replica.name)}"


def owner_label(namespace: str, replica: str) -> str:
    """Unique across namespaces, and short enough for a label's value."""
    return labels.derived_name(replica, f"{namespace}/{replica}", digits=10)


def metadata_of(replica: ModelReplica, name: str) -> Json:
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


def claim_template(replica: ModelReplica, workload: str, member: ReplicaMember) -> Json:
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
    marks = {"labels": {labels.MODEL_REPLICA: owner_label(*replica.key)}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata_of(replica, f"{workload}-{digest}"),
        "spec": {"metadata": marks, "spec": {"devices": {"requests": requests}}},
    }


def pod_template(
    replica: ModelReplica,
    engine: ReplicaEngine,
    member: ReplicaMember,
    workload: str,
    hints: Sequence[str],
    *,
    own_nodes: bool,
    gang_env: Sequence[Json] = (),
) -> Json:
    """`hints` are the Nodes to prefer. `own_nodes` means that they carry our group's label."""
    metadata, given = (
        metadata_of(replica, workload),
        member.template.metadata.dump() if member.template.metadata else {},
    )
    theirs = {
        field: {key: value for key, value in given.get(field, {}).items() if not key.startswith("earmark.dev/")}
        for field in ("labels", "annotations")
    }
    marks = {
        labels.WORKLOAD: workload,
        labels.DEPLOYMENT: replica.metadata.labels.get(labels.DEPLOYMENT, ""),
        labels.REPLICA: replica.metadata.labels.get(labels.REPLICA_INDEX, ""),
        labels.ROLE: member.role,
    } | ({labels.ENGINE: engine.name} if labels.is_value(engine.name) else {})
    marks |= {} if member.role == "Worker" else {labels.SERVING: replica.name}
    spec: Json = member.template.spec.dump() | {
        "containers": [
            _engine(replica, member, gang_env) if each.name == "engine" else each.dump()
            for each in member.template.spec.containers
        ],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which the engine reads.
    }
    if member.device_requests:
        claim = claim_template(replica, workload, member)["metadata"]["name"]
        spec["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": claim}]
    if cache := replica.spec.model_cache_ref:
        spec["volumes"].append({"name": "models", "persistentVolumeClaim": {"claimName": claim_name(cache.name)}})
    return {
        "metadata": {
            "labels": theirs["labels"] | metadata["labels"] | marks,
            "annotations": theirs["annotations"] | metadata["annotations"] | {labels.PORT: str(replica.spec.port)},
        },
        "spec": spec | _placement(member, hints, own_nodes),
    }


def hints_in(template: Json) -> list[str]:
    affinity = template["spec"].get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("preferredDuringSchedulingIgnoredDuringExecution", [])
    return [field["values"][0] for term in terms for field in term["preference"].get("matchFields", [])]


def _engine(replica: ModelReplica, member: ReplicaMember, gang_env: Sequence[Json]) -> Json:
    engine, cached = _engine_container(member).dump(), replica.spec.model_cache_ref is not None
    # Ours come first, so that $(NAME) expands in theirs.
    ours = [{"name": "MODELPLANE_SERVED_MODEL_NAME", "value": served_model(replica)}, *gang_env]
    ours += [{"name": "HF_HUB_CACHE", "value": MOUNT}] * cached
    engine["env"] = ours + [each for each in engine.get("env", []) if each["name"] not in {e["name"] for e in ours}]
    engine["volumeMounts"] = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    engine["volumeMounts"] += [{"name": "models", "mountPath": MOUNT}] * cached
    if member.device_requests:
        engine["resources"] = engine.get("resources", {}) | {"claims": [{"name": _CLAIM}]}
    if member.role == "Worker":
        return engine
    ports = engine.get("ports", [])
    if not any(each.get("name") == "http" for each in ports):
        ports = [each for each in ports if each["containerPort"] != replica.spec.port]
        ports.append({"name": "http", "containerPort": replica.spec.port})
    probe = {"httpGet": {"path": "/health", "port": "http"}, "initialDelaySeconds": 30, "timeoutSeconds": 5}
    return {"readinessProbe": probe} | engine | {"ports": ports}


def _placement(member: ReplicaMember, hints: Sequence[str], own_nodes: bool) -> Json:
    """The group is required and the node only preferred, so a pod outlives its node without the control plane."""
    node_selector = {labels.POOL: member.node_pool_name}
    if own_nodes and member.node_group_name:
        node_selector[labels.NODE_GROUP] = member.node_group_name
    ours = {"matchLabels": {labels.MANAGED: "true"}}
    terms: list[Json]
    if hints:
        fields = ({"key": "metadata.name", "operator": "In", "values": [each]} for each in hints)
        kind, terms = "nodeAffinity", [{"preference": {"matchFields": [each]}} for each in fields]
    else:
        together = {"topologyKey": labels.HOSTNAME, "labelSelector": ours, "namespaceSelector": {}}
        kind, terms = "podAffinity", [{"podAffinityTerm": together}]
    # Any constraint of a pod's own turns off the scheduler's default spreading, which would undo the plan's packing.
    no_spread = {"maxSkew": 1000, "topologyKey": labels.HOSTNAME, "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "nodeSelector": node_selector,
        "affinity": {
            kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100} | each for each in terms]}
        },
        "topologySpreadConstraints": [no_spread],
        "tolerations": [
            *({"key": key, "operator": "Exists"} for key in (*labels.ACCELERATOR_TAINTS, labels.RESTRICTED)),
            *(each.dump() for each in member.tolerations),
        ],
    }

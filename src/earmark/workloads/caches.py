"""A ModelCache on one cluster: a claim, and a Job that downloads into it in the Hugging Face layout."""

import hashlib

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import annotations_of, condition_of, why_not_ready
from earmark.api.model_cache import CachePhase, ModelCache

MOUNT = "/mnt/models"
STORAGE_CLASS = "earmark-cache"

_RBAC = "rbac.authorization.k8s.io"


def claim_name(cache: str) -> str:
    return labels.derived_name(f"cache-{cache}".replace(".", "-"), cache, limit=40)


def job_name(cache: ModelCache, token: str | None) -> str:
    """Another source, or a new token, is another Job."""
    assert cache.spec.hugging_face
    source = cache.spec.hugging_face.repo, cache.spec.hugging_face.revision, cache.uid, token
    return f"{claim_name(cache.name)}-{hashlib.sha256(orjson.dumps(source)).hexdigest()[:8]}"


def _object(namespace: str, cache: str, api_version: str, kind: str, name: str = "", **body: object) -> Json:
    marks = {labels.MANAGED: "true", labels.NAMESPACE: namespace, labels.CACHE: claim_name(cache)}
    metadata = {"name": name or claim_name(cache), "namespace": labels.workload_namespace(namespace), "labels": marks}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata | {"annotations": {labels.OWNER: cache}},
        **body,
    }


def storage_class(driver: Json) -> Json:
    return {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": STORAGE_CLASS}} | driver


def claim(cache: ModelCache, storage_class: str) -> Json:
    assert cache.spec.hugging_face
    size = {"requests": {"storage": f"{cache.spec.hugging_face.size_gib}Gi"}}
    spec = {"accessModes": ["ReadWriteMany"], "storageClassName": storage_class, "resources": size}
    return _object(*cache.key, "v1", "PersistentVolumeClaim", spec=spec)


def permissions(namespace: str, cache: str, job: str) -> list[Json]:
    """The Job may note its progress on itself, and do nothing else."""
    rule = {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": [job], "verbs": ["patch"]}
    subject = {"kind": "ServiceAccount", "name": claim_name(cache), "namespace": labels.workload_namespace(namespace)}
    role = {"apiGroup": _RBAC, "kind": "Role", "name": claim_name(cache)}
    return [
        _object(namespace, cache, "v1", "ServiceAccount"),
        _object(namespace, cache, f"{_RBAC}/v1", "Role", rules=[rule]),
        _object(namespace, cache, f"{_RBAC}/v1", "RoleBinding", subjects=[subject], roleRef=role),
    ]


def job(cache: ModelCache, name: str, image: str) -> Json:
    source, document = cache.spec.hugging_face, _object(*cache.key, "batch/v1", "Job", name)
    assert source
    env: list[Json] = [{"name": "HF_HUB_CACHE", "value": MOUNT}]
    if secret := source.auth_secret:
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": secret.name, "key": secret.key}}})
    given = [f"--repo={source.repo}", f"--revision={source.revision or 'main'}", f"--size-gib={source.size_gib}"]
    container = {
        "name": "stage",
        "image": image,
        "command": ["earmark"],
        "args": [
            "stage",
            *(each.replace("$", "$$") for each in given),
            f"--job={document['metadata']['namespace']}/{name}",
        ],
        "env": env,
        "volumeMounts": [{"name": "models", "mountPath": MOUNT}],
        "resources": {"requests": {"cpu": "250m", "memory": "1Gi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "restartPolicy": "Never",
        "serviceAccountName": claim_name(cache.name),
        "securityContext": {"fsGroup": 65532},
        "tolerations": [{"key": labels.SYSTEM_TAINT, "operator": "Exists"}],
        "containers": [container],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": claim_name(cache.name)}}],
    }
    metadata = {each: document["metadata"][each] for each in ("labels", "annotations")}
    refused = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}}  # Another try would not help.
    return document | {
        "spec": {
            "backoffLimit": 6,
            "podFailurePolicy": {"rules": [refused]},
            "template": {"metadata": metadata, "spec": pod},
        }
    }


def progress(job: Json, pods: list[Json]) -> tuple[CachePhase, str]:
    latest = max(pods, key=lambda each: each["metadata"]["creationTimestamp"], default=None)
    said = annotations_of(job).get(labels.PROGRESS, "")
    if condition_of(job, "Complete").get("status") == "True":
        return "Ready", said
    if (failed := condition_of(job, "Failed")).get("status") == "True":
        return "Failed", why_not_ready(latest) if latest else failed.get("message", "")
    if latest and latest["status"].get("phase") == "Running":
        return "Hydrating", said
    return (
        "Hydrating" if said else "Pending",
        f"its pod is {why_not_ready(latest)}" if latest else "its pod is not made yet",
    )

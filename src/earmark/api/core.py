"""What the built-in kinds, such as Pod and Node, say about themselves."""

from functools import lru_cache

from earmark.api import labels
from earmark.api.base import Json


def condition_of(document: Json, type: str) -> Json:
    """Return the object's condition of this type, or an empty mapping if it has none."""
    conditions = document.get("status", {}).get("conditions") or []
    return next((condition for condition in conditions if condition["type"] == type), {})


def is_deleting(document: Json) -> bool:
    return "deletionTimestamp" in document["metadata"]


def is_ready(document: Json) -> bool:
    """Return whether the object is Ready and is not being deleted."""
    return condition_of(document, "Ready").get("status") == "True" and not is_deleting(document)


def is_finished(pod: Json) -> bool:
    """Return whether the pod has succeeded or failed, so that it holds no resources."""
    status = pod.get("status")
    return isinstance(status, dict) and status.get("phase") in ("Succeeded", "Failed")


def labels_of(document: Json) -> dict[str, str]:
    return document["metadata"].get("labels") or {}


def annotations_of(document: Json) -> dict[str, str]:
    return document["metadata"].get("annotations") or {}


def routes_served(proxy_pod: Json) -> frozenset[str]:
    """Return the routes that a gateway's or an edge's pod says that it serves."""
    return _words(annotations_of(proxy_pod).get(labels.ROUTES_SERVED, ""))


@lru_cache(maxsize=128)
def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def why_not_ready(pod: Json) -> str:
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("status") != "True":
        return f"not scheduled: {scheduled.get('message', 'waiting for the scheduler')}"
    for container in pod["status"].get("containerStatuses") or []:
        if stopped := container["state"].get("waiting") or container["state"].get("terminated"):
            return ": ".join(
                filter(None, (container["name"], stopped.get("reason"), stopped.get("message", "").strip()[-500:]))
            )
    return "starting"

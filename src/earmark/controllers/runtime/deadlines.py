"""Stops a pod that is past the deadline of its entry in a NodeGroup's `spec.evictions`."""

from datetime import datetime, timedelta

from earmark.api.base import Json
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.kube.client import Client

LAST_GRACE_SECONDS = 30
"""The most that a pod gets to stop in, after the deadline. It is Kubernetes' default."""


def ends_promptly(pod: Json, now: datetime) -> bool:
    """Return whether a pod is terminating, and has no more than the last grace period left."""
    end = pod["metadata"].get("deletionTimestamp")
    return end is not None and datetime.fromisoformat(end) - now <= timedelta(seconds=LAST_GRACE_SECONDS)


def last_grace_seconds(pod: Json) -> int:
    """Return the grace period of a pod that is past its deadline. With 0 it would be gone while it still ran."""
    own: int = pod["spec"].get("terminationGracePeriodSeconds", LAST_GRACE_SECONDS)
    return max(1, min(own, LAST_GRACE_SECONDS))


async def delete_promptly(client: Client, pod: Json) -> None:
    """Delete a pod whatever its PodDisruptionBudget says, or shorten the grace period of one that is terminating."""
    await client.delete(apis.PODS, key_of(pod), pod["metadata"]["uid"], gracePeriodSeconds=last_grace_seconds(pod))

"""Reads the objects that a workload cluster's pods refer to, and reports the kinds that cannot be read."""

from earmark.api.base import Condition
from earmark.api.reasons import ConditionReason
from earmark.controllers.runtime.conditions import unmet
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.planner.demand.referenced import RecordingIndex

CLAIM_KINDS = (apis.RESOURCE_CLAIMS, apis.RESOURCE_CLAIM_TEMPLATES)


def referenced_of(connection: Connection) -> RecordingIndex:
    """Return the cached objects as they are now."""
    informers = (*(connection.informers[api] for api in CLAIM_KINDS), *connection.referenced.readable)
    objects = {
        (informer.api.kind, *key): document for informer in informers for key, document in informer.objects.items()
    }
    return RecordingIndex(objects, unreadable_kinds(connection))


def unreadable_kinds(connection: Connection) -> frozenset[str]:
    return frozenset(informer.api.kind for informer in connection.referenced.unreadable)


def references_read(connection: Connection) -> Condition | None:
    """Return `PodReferencesRead`, if a kind cannot be listed."""
    if not (unreadable := connection.referenced.unreadable):
        return None
    message = (
        f"Earmark cannot read {', '.join(informer.api.plural for informer in unreadable)}, and plans ordinary pods"
        f" without them. Allow its user to list and watch them in the whole cluster: {unreadable[0].error}"
    )
    return unmet("PodReferencesRead", ConditionReason.UNREADABLE_KIND, message)

"""What each role may do on the control plane. The chart's RBAC is made from this, and the local fleet runs by it."""

from collections.abc import Iterable

from earmark.accounting import usage
from earmark.api import labels
from earmark.api.base import Json, Resource
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.kinds import KINDS
from earmark.api.model_cache import ModelCache
from earmark.api.model_endpoint import ModelEndpoint
from earmark.api.model_replica import ModelReplica
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.identities import AUTHORITIES

LEASE = labels.SYSTEM_NAMESPACE, "earmark-controller"

_READ, _EDIT = ("get", "list", "watch"), ("create", "update", "patch", "delete", "deletecollection")


def _ours(kinds: Iterable[type[Resource]], *verbs: str, subresource: str = "") -> list[Json]:
    by_group: dict[str, list[str]] = {}
    for each in kinds:
        by_group.setdefault(each.names.group, []).append(each.names.plural + subresource)
    return [{"apiGroups": [group], "resources": names, "verbs": list(verbs)} for group, names in by_group.items()]


def _rule(resource: str, *verbs: str, name: str | None = None, group: str = "") -> Json:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)} | (
        {"resourceNames": [name]} if name else {}
    )


_TEAMS = [each for each in KINDS if each.names.namespaced]

ROLES: dict[str, list[Json]] = {
    # Teams' Secrets and ConfigMaps are copied to the clusters where their pods run.
    "controllerReads": [
        *_ours(KINDS, "list", "watch"),
        *(_rule(each, "list", "watch") for each in ("secrets", "configmaps")),
    ],
    "controllerReadsInSystem": [_rule("secrets", "get")],
    "controllerWrites": [
        *_ours(KINDS, "patch", subresource="/status"),
        *_ours([InferenceClass, InferenceCluster, InferenceGateway, ModelCache], "patch"),  # For finalizers.
        *_ours([CapacityReservation, ModelReplica, ModelEndpoint, NodeGroup], "create", "patch", "delete"),
    ],
    "controllerWritesInSystem": [
        _rule("secrets", "create", "patch", name=AUTHORITIES[1]),
        _rule("configmaps", "create", "patch", name=usage.KEY[1]),
        _rule("leases", "get", "update", name=LEASE[1], group="coordination.k8s.io"),
        _rule("leases", "create", group="coordination.k8s.io"),
    ],
    "viewer": [*_ours(KINDS, *_READ), _rule("configmaps", "get", name=usage.KEY[1])],
    "platform": [
        *_ours((each for each in KINDS if each not in (*_TEAMS, NodeGroup)), *_EDIT),
        *_ours([NodeGroup, ModelReplica], "delete"),
    ],
    "ml": [
        *_ours(_TEAMS, *_READ),
        *_ours((each for each in _TEAMS if each is not ModelReplica), *_EDIT),
        *_ours((each for each in _TEAMS if each.names.scalable), "get", "update", "patch", subresource="/scale"),
        *_ours([ModelReplica], "delete"),
    ],
}

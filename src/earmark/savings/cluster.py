"""What is known of a cluster that Earmark does not manage, from files or from its API server."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from earmark.api.base import Json, ObjectMeta, Resource
from earmark.api.instance_type import InstanceType, InstanceTypeSpec, NodeOverlay
from earmark.inventory.account import Account
from earmark.planner.demand.referenced import ReferenceKey

R = TypeVar("R", bound=Resource)


@dataclass
class ObservedCluster:
    """The input of an estimate."""

    objects: dict[ReferenceKey, tuple[str, Json]] = field(default_factory=dict)
    """Kubernetes' and Karpenter's objects, each with where it was read."""
    catalogue: dict[str, InstanceTypeSpec] = field(default_factory=dict)
    """What the cloud lists in the cluster's region, if it was asked."""
    instance_types: list[InstanceType] = field(default_factory=list)
    overlays: list[NodeOverlay] = field(default_factory=list)
    """Those in Earmark's own API group."""
    prices: dict[str, float] = field(default_factory=dict)
    """The user's on-demand prices by instance type, which have the last word."""
    account: Account = field(default_factory=Account)
    has_every_pod: bool = False
    """The Pods were listed from the API server, so a node that has none is empty."""
    unlisted_kinds: set[str] = field(default_factory=set)
    """The kinds that the API server would not list."""
    unread: list[str] = field(default_factory=list)

    def all_of(self, kind: str) -> Iterator[tuple[ReferenceKey, str, Json]]:
        """Yield the key, the source and the content of each object of a kind, in the order of their keys."""
        for key in sorted(key for key in self.objects if key[0] == kind):
            yield key, *self.objects[key]


def unstored(kind: type[R], name: str, annotations: Mapping[str, str] | None = None, **fields: Any) -> R:
    """Return an object for the planner alone. The API's bounds on names and sizes do not apply to it."""
    metadata = ObjectMeta.model_construct(name=name, annotations=dict(annotations or {}))
    found = kind.model_construct(api_version=kind.names.api_version, kind=kind.__name__, metadata=metadata, **fields)
    return cast(R, found)

"""The objects of a cluster, other than a pod itself, that decide what the pod needs."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from earmark.api.base import Json
from earmark.api.kinds import InvalidError, parse
from earmark.api.part import Part

P = TypeVar("P", bound=Part)

ReferenceKey = tuple[str, str, str]
"""An object's kind, namespace and name. The namespace of a cluster-scoped one is empty."""

Referenced = Mapping[ReferenceKey, Json]

NAMESPACED_KINDS = {
    "ResourceClaim": "resource.k8s.io",
    "ResourceClaimTemplate": "resource.k8s.io",
    "PersistentVolumeClaim": "",
    "LimitRange": "",
}
"""Each kind with its API group."""

CLUSTER_SCOPED_KINDS = {"PersistentVolume": "", "StorageClass": "storage.k8s.io", "Namespace": ""}


class ReferencedIndex(Mapping[ReferenceKey, Json]):
    """Referenced objects that can also be listed by kind. Make one for all of a cluster's pods, since it scans once."""

    def __init__(self, objects: Referenced, unreadable: Collection[str] = ()) -> None:
        self._objects = objects
        self._parsed: dict[tuple[type[Part], str], dict[str, Any]] = {}
        self.unreadable = frozenset(unreadable)
        """The kinds that could not be listed, so that an object which is absent here may still exist."""

    def __getitem__(self, key: ReferenceKey) -> Json:
        return self._objects[key]

    def __iter__(self) -> Iterator[ReferenceKey]:
        return iter(self._objects)

    def __len__(self) -> int:
        return len(self._objects)

    def all_of(self, kind: str, namespace: str = "") -> Mapping[str, Json]:
        """Return a namespace's objects of one kind, by name."""
        return self._by_scope.get((kind, namespace), {})

    def parsed(self, model: type[P], namespace: str, name: str) -> P | None:
        """Return an object as `parse_referenced` does, or None if it is absent."""
        document = self.get((model.__name__, namespace, name))
        return None if document is None else parse_referenced(model, name, document)

    def all_parsed(self, model: type[P], namespace: str = "") -> dict[str, P]:
        """Do the same for all of a kind, by name. Many pods read such a list, so it is parsed once."""
        documents = self.all_of(model.__name__, namespace)
        if (key := (model, namespace)) not in self._parsed:
            self._parsed[key] = {name: parse_referenced(model, name, found) for name, found in documents.items()}
        return self._parsed[key]

    @cached_property
    def _by_scope(self) -> dict[tuple[str, str], dict[str, Json]]:
        by_scope: dict[tuple[str, str], dict[str, Json]] = {}
        for (kind, namespace, name), document in self._objects.items():
            by_scope.setdefault((kind, namespace), {})[name] = document
        return by_scope


def indexed(referenced: Referenced) -> ReferencedIndex:
    return referenced if isinstance(referenced, ReferencedIndex) else ReferencedIndex(referenced)


class RecordingIndex(ReferencedIndex):
    """An index that notes what is looked up in it, found or not. A list is noted as a key with an empty name."""

    def __init__(self, objects: Referenced, unreadable: Collection[str] = ()) -> None:
        super().__init__(objects, unreadable)
        self._lookups: list[ReferenceKey] = []

    def __getitem__(self, key: ReferenceKey) -> Json:
        self._lookups.append(key)
        return super().__getitem__(key)

    def all_of(self, kind: str, namespace: str = "") -> Mapping[str, Json]:
        self._lookups.append((kind, namespace, ""))
        return super().all_of(kind, namespace)

    def take_lookups(self) -> tuple[ReferenceKey, ...]:
        """Return what has been looked up since the last call."""
        lookups, self._lookups = self._lookups, []
        return tuple(lookups)


def parse_referenced(model: type[P], name: str, document: Json) -> P:
    """Parse an object as the model that has its kind's name. Raises InvalidError, which names the object."""
    try:
        return parse(model, document)
    except InvalidError as error:
        error.args = (f"{model.__name__} {name[:253]}: {error}",)
        raise


def lookups_finding(key: ReferenceKey) -> tuple[ReferenceKey, ReferenceKey]:
    """Return the lookups whose result changes with an object: the one by its name, and the list that has it."""
    return key, (key[0], key[1], "")

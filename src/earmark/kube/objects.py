"""A control plane's objects of Earmark's kinds, parsed and kept current."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import orjson

from earmark.api.base import Json, Resource
from earmark.api.kinds import KINDS, Stored, Unreadable, kind_of, parse_stored
from earmark.kube.apis import Key, api_of, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer

R = TypeVar("R", bound=Resource)


class Objects:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.informers = {kind: Informer(client, api_of(kind)) for kind in KINDS}
        self._parsed: dict[type[Resource], dict[Key, Stored]] = {kind: {} for kind in KINDS}
        self._handlers: dict[type[Resource], list[Callable[[Stored], object]]] = {kind: [] for kind in KINDS}
        for kind, informer in self.informers.items():
            informer.trim = partial(self._digest, kind)
            informer.on_change(partial(self._changed, kind))

    def _digest(self, kind: type[Resource], document: Json) -> Json:
        """The model, and the document as text, which takes a tenth of the room."""
        text, metadata = orjson.dumps(document).decode(), document["metadata"]
        last = self._parsed[kind].get(key_of(document))
        is_same_spec = isinstance(last, Resource) and (last.uid, last.generation) == (
            metadata["uid"],
            metadata["generation"],
        )
        stored = parse_stored(kind, document | {"spec": vars(last)["spec"]} if is_same_spec else document)
        if isinstance(stored, Unreadable):
            stored = dataclasses.replace(stored, document=document)
        head = {"namespace": stored.namespace, "name": stored.name, "labels": stored.labels}
        return {"metadata": head | {"resourceVersion": metadata["resourceVersion"]}, "stored": stored, "text": text}

    def _changed(self, kind: type[Resource], old: Json | None, new: Json | None) -> None:
        before = self._parsed[kind].pop(key_of(old), None) if old else None
        after = new["stored"] if new else None
        if after:
            self._parsed[kind][after.key] = after
        for handler in self._handlers[kind]:
            for each in filter(None, (before, after)):
                handler(each)

    def on(self, kinds: Iterable[type[Resource]], handler: Callable[[Stored], object]) -> None:
        """The handler sees each object as it was and as it is."""
        for kind in kinds:
            self._handlers[kind].append(handler)

    def stored(self, kind: type[R], key: Key | str) -> R | Unreadable | None:
        found = self._parsed[kind].get(("", key) if isinstance(key, str) else key)
        assert found is None or isinstance(found, kind | Unreadable)
        return found

    def get(self, kind: type[R], key: Key | str) -> R | None:
        """None also for an object that does not parse. Where absence would delete something, use `stored`."""
        found = self.stored(kind, key)
        return found if isinstance(found, kind) else None

    def all(self, kind: type[R]) -> list[R]:
        return [each for each in self._parsed[kind].values() if isinstance(each, kind)]

    def everything(self, *kinds: type[Resource]) -> Iterator[Stored]:
        for kind in kinds:
            yield from self._parsed[kind].values()

    def labelled(self, kind: type[Resource], label: str, value: str) -> list[Stored]:
        return [each["stored"] for each in self.informers[kind].labelled(label, value)]

    def document(self, stored: Stored) -> Json | None:
        """The latest, which may be newer than the object given. None once that object is gone."""
        latest = self.informers[kind_of(stored)].objects.get(stored.key)
        return orjson.loads(latest["text"]) if latest and latest["stored"].uid == stored.uid else None

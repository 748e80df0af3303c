"""The control plane's objects, parsed, and the few ways in which controllers change them."""

import base64
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from earmark.api import labels
from earmark.api.base import Condition, Json, Resource
from earmark.api.kinds import KINDS, Stored, Unreadable, kind_of, parse_stored
from earmark.kube import apis
from earmark.kube.apis import Key, api_of, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer

R = TypeVar("R", bound=Resource)

_NOT_FOR_PODS = "type!=helm.sh/release.v1,type!=kubernetes.io/service-account-token"


class Store:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.informers = {kind: Informer(client, api_of(kind)) for kind in KINDS}
        self.secrets = Informer(client, apis.SECRETS, fieldSelector=_NOT_FOR_PODS)
        self.config_maps = Informer(client, apis.CONFIG_MAPS)
        self._parsed: dict[type[Resource], dict[Key, Stored]] = {kind: {} for kind in KINDS}
        self._handlers: dict[type[Resource], list[Callable[[Stored], object]]] = {kind: [] for kind in KINDS}
        for kind, informer in self.informers.items():
            informer.on_change(partial(self._changed, kind))

    @property
    def caches(self) -> list[Informer]:
        return [*self.informers.values(), self.secrets, self.config_maps]

    def secret(self, namespace: str, name: str) -> dict[str, str] | None:
        """Its values as text."""
        found = self.secrets.objects.get((namespace, name))
        return found and {
            key: base64.b64decode(each).decode(errors="replace") for key, each in (found.get("data") or {}).items()
        }

    def _changed(self, kind: type[Resource], old: Json | None, new: Json | None) -> None:
        before = self._parsed[kind].pop(key_of(old), None) if old else None
        after = parse_stored(kind, new) if new else None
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
        return [self._parsed[kind][key_of(each)] for each in self.informers[kind].labelled(label, value)]

    def document(self, stored: Stored) -> Json | None:
        """The latest, which may be newer than the object given. None once that object is gone."""
        latest = self.informers[kind_of(stored)].objects.get(stored.key)
        return latest if latest and latest["metadata"]["uid"] == stored.uid else None

    async def apply(self, kind: type[Resource], document: Json) -> None:
        self.informers[kind].remember(await self.client.apply(document))

    async def patch(self, stored: Stored, patch: object, subresource: str = "") -> None:
        informer = self.informers[kind_of(stored)]
        informer.remember(await self.client.patch(informer.api, stored.key, patch, subresource))

    async def delete(self, stored: Stored) -> None:
        informer = self.informers[kind_of(stored)]
        if not stored.deleting:
            informer.remember(await self.client.delete(informer.api, stored.key, stored.uid))

    async def hold(self, stored: Stored) -> None:
        """Make its deletion wait for `let_go`."""
        if not stored.deleting:
            await self._set_finalizer(stored, held=True)

    async def let_go(self, stored: Stored) -> None:
        await self._set_finalizer(stored, held=False)

    async def _set_finalizer(self, stored: Stored, *, held: bool) -> None:
        if (document := self.document(stored)) is None:
            return
        metadata = document["metadata"]
        if (labels.FINALIZER in metadata.get("finalizers", [])) != held:
            others = [each for each in metadata.get("finalizers", []) if each != labels.FINALIZER]
            finalizers = [*others, labels.FINALIZER] if held else others
            await self.patch(
                stored, {"metadata": {"finalizers": finalizers, "resourceVersion": metadata["resourceVersion"]}}
            )

    async def report(self, stored: Stored, conditions: Iterable[Condition], fields: Json | None = None) -> None:
        """Write the status if it differs. Without `fields`, only the conditions given change."""
        if (document := self.document(stored)) is None:
            return
        old = document.get("status", {})
        before = {each.get("type"): each for each in old.get("conditions", [])}
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        merged = dict(before) if fields is None else {}
        for each in conditions:
            previous = before.get(each.type, {})
            since = previous.get("lastTransitionTime", now) if previous.get("status") == each.status else now
            merged[each.type] = each.dump() | {"lastTransitionTime": since, "observedGeneration": stored.generation}
        status = (old if fields is None else fields) | {"conditions": list(merged.values())}
        if status != old:
            same_object = {"op": "test", "path": "/metadata/uid", "value": stored.uid}
            await self.patch(stored, [same_object, {"op": "add", "path": "/status", "value": status}], "status")

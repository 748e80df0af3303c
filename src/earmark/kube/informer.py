"""A cache of one kind, kept current by listing and then watching.

A watch that expires or drops loses deletions, so recovery is always a new list, compared with the cache.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

from earmark.api.base import Json
from earmark.kube.apis import Api, Key, key_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeError

log = logging.getLogger(__name__)

Handler = Callable[[Json | None, Json | None], None]
"""Called with the old and the new object. None stands for one that did not, or does not, exist."""


def _version(document: Json) -> int:
    return int(document["metadata"]["resourceVersion"])


class Informer:
    def __init__(self, client: Client, api: Api, namespace: str = "", **selectors: str) -> None:
        self.api = api
        self.objects: dict[Key, Json] = {}
        self.synced = asyncio.Event()
        """Set while the cache can be trusted: after a list, and until contact is lost."""
        self.error: KubeError | None = None
        self.trim: Callable[[Json], Json] = lambda document: document
        """Drops what nobody reads, before an object is cached."""
        self._client = client
        self._namespace = namespace
        self._selectors = selectors
        self._handlers: list[Handler] = []
        self._by_label: dict[str, dict[str, set[Key]]] = {}
        self._seen = 0

    def on_change(self, handler: Handler) -> None:
        self._handlers.append(handler)

    def on_object(self, handler: Callable[[Json], object]) -> None:
        """For handlers that need not know what changed. They see the object as it was and as it is."""

        def both(old: Json | None, new: Json | None) -> None:
            for document in filter(None, (old, new)):
                handler(document)

        self.on_change(both)

    def labelled(self, label: str, value: str) -> list[Json]:
        if label not in self._by_label:
            index = self._by_label[label] = defaultdict(set)
            for key, document in self.objects.items():
                if label in (labels := document["metadata"].get("labels", {})):
                    index[labels[label]].add(key)
        return [self.objects[key] for key in sorted(self._by_label[label].get(value, ()))]

    def remember(self, document: Json | None) -> None:
        """Take in the reply to our own write, so that the next decision does not repeat it while the watch lags."""
        if document and document["kind"] == self.api.kind and _version(document) > self._seen:
            self._observe(document)

    async def run(self) -> None:
        delay = 0.2
        while True:
            try:
                await self._list()
                while True:
                    await self._watch()
                    delay = 0.2
                    await asyncio.sleep(delay)
            except KubeError as error:
                if not (isinstance(error, ApiError) and error.code == 410):
                    if str(error) != str(self.error):
                        log.warning("watch failed kind=%s error=%s", self.api.kind, error)
                    self.error = error
                    self.synced.clear()
            await asyncio.sleep(delay)
            delay = min(delay * 2, 5)

    async def _list(self) -> None:
        listed: set[Key] = set()
        async for items, version in self._client.pages(self.api, self._namespace, **self._selectors):
            self._seen = int(version)
            listed.update(map(key_of, items))
            for item in items:
                self._observe(item)
        for key in [key for key in self.objects if key not in listed]:
            if _version(self.objects[key]) <= self._seen:
                self._replace(key, None)
        self.error = None
        self.synced.set()

    async def _watch(self) -> None:
        events = self._client.watch(self.api, str(self._seen), self._namespace, **self._selectors)
        async with contextlib.aclosing(events):
            async for event in events:
                document = event["object"]
                self._seen = _version(document)
                if event["type"] == "DELETED":
                    cached = self.objects.get(key_of(document))
                    if cached and _version(cached) <= self._seen:
                        self._replace(key_of(document), None)
                elif event["type"] != "BOOKMARK":
                    self._observe(document)

    def _observe(self, document: Json) -> None:
        cached = self.objects.get(key_of(document))
        if cached is None or _version(cached) < _version(document):
            document["metadata"].pop("managedFields", None)
            self._replace(key_of(document), self.trim(document))

    def _replace(self, key: Key, new: Json | None) -> None:
        old = self.objects.pop(key, None)
        if new:
            self.objects[key] = new
        for label, index in self._by_label.items():
            if old and (value := old["metadata"].get("labels", {}).get(label)) is not None:
                index[value].discard(key)
                if not index[value]:
                    del index[value]
            if new and (value := new["metadata"].get("labels", {}).get(label)) is not None:
                index[value].add(key)
        for handler in self._handlers:
            try:
                handler(old, new)
            except Exception:
                log.exception("handler failed kind=%s object=%s", self.api.kind, "/".join(key))


async def all_synced(informers: Iterable[Informer]) -> None:
    waiting = list(informers)
    while behind := next((each for each in waiting if not each.synced.is_set()), None):
        await behind.synced.wait()

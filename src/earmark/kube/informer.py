"""A cache of one kind, kept current by listing and then watching.

A watch that expires or drops loses deletions, so recovery is a new list, compared with the cache. A watch that gets
429 has lost nothing: it is resumed from the same version, and the cache stays trusted for a bounded time meanwhile.

Resource versions go back when etcd is restored from a backup, and are then given out a second time. So a list is
believed whatever the cache holds. A watch from a version that the server has not reached gives no error and no events,
so the server's version is checked before each watch is resumed, and whenever a write's reply contradicts the cache.
"""

import asyncio
import contextlib
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable

from earmark.api.base import Json
from earmark.api.core import is_deleting, labels_of
from earmark.kube.apis import Api, Key, key_of
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeError, ThrottledError

log = logging.getLogger(__name__)

Handler = Callable[[Json | None, Json | None], None]
"""Called with the old and the new object. None stands for one that did not, or does not, exist."""

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.2, 5.0
_CHECK_AFTER_SECONDS = 2.0
"""A reply that contradicts the cache is usually only a race with another writer, so several share one check."""
_TRUSTED_WHILE_THROTTLED_SECONDS = 30.0
_UNSERVED_SECONDS = 60.0
_RELIST_SECONDS = (1800.0, 3600.0)
"""Only a list reveals a restored server whose versions have caught up. The range spreads the lists out."""


class _VersionWentBackError(KubeError):
    """The server is behind the cache."""

    def __init__(self) -> None:
        super().__init__("resource versions went back, as they do when etcd is restored")


def _version(document: Json) -> int:
    return int(document["metadata"]["resourceVersion"])


class Informer:
    """A cache of the objects of one kind that match some selectors, which tells its handlers of each change."""

    def __init__(self, client: Client, api: Api, namespace: str = "", **selectors: str) -> None:
        self.api = api
        self.objects: dict[Key, Json] = {}
        self.synced = asyncio.Event()
        """Set while the cache can be trusted: after a list, and until contact is lost."""
        self.tried = asyncio.Event()
        """Set once the first list has ended, whether or not it succeeded."""
        self.error: KubeError | None = None
        self.trim: Callable[[Json], Json] = lambda document: document
        """Drops what nobody reads, before an object is cached."""
        self.may_be_unserved = False
        """A server that has never had the kind counts as having no object of it."""
        self.is_unserved = False
        self.interruptions = 0
        """How often contact has been lost. Whoever times something that it sees here starts again when this rises."""
        self._client = client
        self._namespace = namespace
        self._selectors = selectors
        self._handlers: list[Handler] = []
        self._by_label: dict[str, dict[str, set[Key]]] = {}
        self._watched_version = 0
        """Every change up to this version is in the cache."""
        self._own_writes: dict[Key, int] = {}
        """The versions that `remember` put in the cache ahead of the watch, since the latest list began."""
        self._watch_deadline: asyncio.Timeout | None = None
        self._throttled_since: float | None = None
        """The loop's time at the first 429 since the cache was last known to be current."""

    def on_change(self, handler: Handler) -> None:
        self._handlers.append(handler)

    def on_object(self, handler: Callable[[Json], object]) -> None:
        """Add a handler that need not know what changed. It is called with the object as it was, and as it is."""

        def call_with_both(old: Json | None, new: Json | None) -> None:
            for document in filter(None, (old, new)):
                handler(document)

        self.on_change(call_with_both)

    def labelled(self, label: str, value: str) -> list[Json]:
        """Return the objects with this label, by name. A label is indexed when it is first asked for."""
        if label not in self._by_label:
            index = self._by_label[label] = defaultdict(set)
            for key, document in self.objects.items():
                if label in (labels := labels_of(document)):
                    index[labels[label]].add(key)
        return [self.objects[key] for key in sorted(self._by_label[label].get(value, ()))]

    def remember(self, document: Json | None) -> None:
        """Take in the reply to our own write, so that the next decision does not repeat it while the watch lags."""
        if not document or document["kind"] != self.api.kind:
            return
        key, version = key_of(document), _version(document)
        cached_version = _version(self.objects[key]) if key in self.objects else 0
        if version > max(self._watched_version, cached_version):
            self._own_writes[key] = version
            self._replace(key, self._trimmed(document))
        elif version != cached_version and not is_deleting(document):
            self._check_version_soon()

    async def run(self) -> None:
        """Keep the cache current until cancelled."""
        loop, delay = asyncio.get_running_loop(), _FIRST_RETRY_SECONDS
        relist_at: float | None = None  # None while there is no version to resume from.
        while True:
            try:
                if relist_at is not None:
                    await self._check_version()
                if relist_at is None or loop.time() >= relist_at:
                    await self.refresh()
                    relist_at = loop.time() + random.uniform(*_RELIST_SECONDS)
                if self.is_unserved:
                    relist_at = None
                await (asyncio.sleep(_UNSERVED_SECONDS) if self.is_unserved else self._watch())
                delay = _FIRST_RETRY_SECONDS
            except KubeError as error:
                if isinstance(error, ThrottledError):
                    delay = max(delay, error.retry_after)
                if not (isinstance(error, ThrottledError) and self._stays_trusted_until(loop.time() + delay)):
                    relist_at = None
                    has_only_expired = isinstance(error, ApiError) and error.code == 410
                    if not has_only_expired:
                        self._lose_contact(error)
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_RETRY_SECONDS)

    def _stays_trusted_until(self, next_try: float) -> bool:
        """Note a 429, and return whether the cache can be trusted until the next try."""
        if self._throttled_since is None:
            self._throttled_since = asyncio.get_running_loop().time()
        return self.synced.is_set() and next_try - self._throttled_since <= _TRUSTED_WHILE_THROTTLED_SECONDS

    def _lose_contact(self, error: KubeError) -> None:
        if str(error) != str(self.error):
            log.warning("watch failed kind=%s error=%s", self.api.kind, error)
        self.error = error
        self.interruptions += 1
        self.synced.clear()
        self.tried.set()

    async def refresh(self) -> None:
        """Make the cache equal to a fresh list, but for our own writes that were made while the list was read."""
        try:
            await self._list()
            self.is_unserved = self.may_be_unserved = False
        except ApiError as error:
            if not (error.code == 404 and self.may_be_unserved):
                raise
            self.is_unserved = True
        self.error = self._throttled_since = None
        self.synced.set()
        self.tried.set()

    async def _list(self) -> None:
        self._own_writes.clear()
        listed: set[Key] = set()
        async for documents, version in self._client.pages(self.api, self._namespace, **self._selectors):
            self._watched_version = int(version)
            for document in documents:
                listed.add(key := key_of(document))
                if not self._is_ahead_of_watch(key) and (trimmed := self._trimmed(document)) != self.objects.get(key):
                    self._replace(key, trimmed)
        for key in [key for key in self.objects if key not in listed]:
            if not self._is_ahead_of_watch(key):
                self._replace(key, None)

    async def _watch(self) -> None:
        """Apply events until the server ends the watch, or until `_check_version_soon` does."""
        events = self._client.watch(self.api, str(self._watched_version), self._namespace, **self._selectors)
        try:
            async with contextlib.aclosing(events), asyncio.timeout(None) as self._watch_deadline:
                async for event in events:
                    self._throttled_since = None
                    self._apply(event["type"], event["object"])
        except TimeoutError:
            pass
        finally:
            self._watch_deadline = None
        self._throttled_since = None

    def _apply(self, event_type: str, document: Json) -> None:
        version = _version(document)
        if version < self._watched_version:
            raise _VersionWentBackError
        self._watched_version = version
        if event_type == "BOOKMARK" or self._is_ahead_of_watch(key := key_of(document)):
            return
        is_own_write = self._own_writes.pop(key, None) == version
        if event_type == "DELETED":
            if key in self.objects:
                self._replace(key, None)
        elif not is_own_write:
            self._replace(key, self._trimmed(document))

    def _is_ahead_of_watch(self, key: Key) -> bool:
        return self._own_writes.get(key, 0) > self._watched_version

    def _check_version_soon(self) -> None:
        if self._watch_deadline and self._watch_deadline.when() is None:
            self._watch_deadline.reschedule(asyncio.get_running_loop().time() + _CHECK_AFTER_SECONDS)

    async def _check_version(self) -> None:
        """Raise if the server has not reached a version that it has already shown us."""
        highest = max([self._watched_version, *self._own_writes.values()])
        if await self._client.current_version(self.api, self._namespace, **self._selectors) < highest:
            raise _VersionWentBackError

    def _trimmed(self, document: Json) -> Json:
        document["metadata"].pop("managedFields", None)
        return self.trim(document)

    def _replace(self, key: Key, new: Json | None) -> None:
        old = self.objects.pop(key, None)
        if new:
            self.objects[key] = new
        for label, index in self._by_label.items():
            if old and (value := labels_of(old).get(label)) is not None:
                index[value].discard(key)
                if not index[value]:
                    del index[value]
            if new and (value := labels_of(new).get(label)) is not None:
                index[value].add(key)
        for handler in self._handlers:
            try:
                handler(old, new)
            except Exception:
                log.exception("handler failed kind=%s object=%s", self.api.kind, "/".join(key))


async def all_synced(informers: Iterable[Informer]) -> None:
    """Wait until all the informers are synced at the same moment."""
    waiting = list(informers)
    while behind := next((informer for informer in waiting if not informer.synced.is_set()), None):
        await behind.synced.wait()

"""The status of objects that no other loop acts on: those that do not parse, and kinds that need no work."""

import logging

from earmark.api.base import condition
from earmark.api.instance_type import InstanceType
from earmark.api.kinds import KINDS, Stored, Unreadable
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key

log = logging.getLogger(__name__)


class Notices(Controller):
    name = "Notices"

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self._warned: dict[str, str] = {}
        self.store.on(KINDS, self._changed)

    def _changed(self, stored: Stored) -> None:
        if isinstance(stored, Unreadable | InstanceType):
            self.queue.add(stored.key)

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> None:
        for stored in filter(None, [self.store.stored(kind, key) for kind in KINDS]):
            if isinstance(stored, Unreadable):
                if self._warned.get(stored.uid) != stored.problem:
                    self._warned[stored.uid] = stored.problem
                    log.warning(
                        "object is invalid kind=%s name=%s problem=%s",
                        stored.kind.__name__,
                        "/".join(key),
                        stored.problem,
                    )
                await self.store.report(stored, [condition("Ready", False, "Invalid", stored.problem)])
            elif isinstance(stored, InstanceType):
                await self.store.report(stored, [condition("Ready", True, "Available")])

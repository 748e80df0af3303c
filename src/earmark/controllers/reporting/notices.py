"""Reports on the objects that no other controller acts on."""

import logging

from earmark.api.instance_type import InstanceType
from earmark.api.kinds import KINDS, Stored, Unreadable
from earmark.api.reasons import ConditionReason
from earmark.controllers.runtime.conditions import met, unmet
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key

log = logging.getLogger(__name__)


class Notices(Controller):
    """The controller that marks an object which does not parse as invalid, and an InstanceType as ready.

    Its key stands for the objects of every kind that have that name.
    """

    name = "Notices"

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self._logged: dict[str, str] = {}
        """By uid: the problem that was last logged."""
        store.on(KINDS, self._changed)

    def _changed(self, stored: Stored) -> None:
        if isinstance(stored, Unreadable | InstanceType):
            self.queue.add(stored.key)

    def worker_pool(self, key: Key) -> None:
        return None

    async def reconcile(self, key: Key) -> None:
        for kind in KINDS:
            stored = self.store.stored(kind, key)
            if isinstance(stored, Unreadable):
                self._log_once(stored)
                await self.store.report(stored, [unmet("Ready", ConditionReason.INVALID, stored.problem)])
            elif isinstance(stored, InstanceType):
                await self.store.report(stored, [met("Ready", "Available")])

    def _log_once(self, stored: Unreadable) -> None:
        if self._logged.get(stored.uid) != stored.problem:
            self._logged[stored.uid] = stored.problem
            kind, name = stored.kind.__name__, "/".join(stored.key)
            log.warning("object is invalid kind=%s name=%s problem=%s", kind, name, stored.problem)

"""InferenceClasses: accepted, and held while a pool uses them."""

from earmark.api.base import condition
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.conditions import with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.in_use import class_users, deletion_blocked
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key


class Classes(Controller):
    name = "Classes"

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.store.on([InferenceClass], lambda each: self.queue.add(each.key))
        self.store.on([InferenceCluster, NodeGroup], self._user_changed)

    def _user_changed(self, _: Stored) -> None:
        for each in self.store.everything(InferenceClass):
            if each.deleting:
                self.queue.add(each.key)

    async def reconcile(self, key: Key) -> None:
        if (stored := self.store.stored(InferenceClass, key)) is None:
            return
        users = class_users(self.store, stored.name) if stored.deleting else []
        if stored.deleting and not users:
            await self.store.remove_finalizer(stored)
            return
        await self.store.add_finalizer(stored)
        conditions = with_ready(condition("Accepted", True, "Available")) if isinstance(stored, InferenceClass) else []
        await self.store.report(stored, conditions + ([deletion_blocked(users)] if users else []))

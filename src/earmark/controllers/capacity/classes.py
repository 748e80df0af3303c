"""Reconciles InferenceClasses."""

from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.controllers.runtime.conditions import met, with_ready
from earmark.controllers.runtime.controller import Controller
from earmark.controllers.runtime.in_use import class_users, deletion_blocked
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key


class Classes(Controller):
    """The controller that accepts each InferenceClass, and blocks its deletion while a pool or a NodeGroup uses it."""

    name = "Classes"

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        store.on([InferenceClass], lambda stored: self.queue.add(stored.key))
        store.on([InferenceCluster, NodeGroup], lambda _: self._enqueue_deleting())

    def _enqueue_deleting(self) -> None:
        for stored in self.store.everything(InferenceClass):
            if stored.deleting:
                self.queue.add(stored.key)

    async def reconcile(self, key: Key) -> None:
        if (stored := self.store.stored(InferenceClass, key)) is None:
            return
        users = class_users(self.store, stored.name) if stored.deleting else []
        if stored.deleting and not users:
            await self.store.remove_finalizer(stored)
            return
        await self.store.add_finalizer(stored)
        conditions = with_ready(met("Accepted", "Available")) if isinstance(stored, InferenceClass) else []
        if users:
            conditions.append(deletion_blocked(users))
        await self.store.report(stored, conditions)

"""InferenceClasses: accepted, and held while a pool uses them."""

from earmark.api.base import condition
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.node_group import NodeGroup
from earmark.controllers.context import Loop, with_ready
from earmark.controllers.in_use import class_users, deletion_blocked
from earmark.kube.apis import Key


class Classes(Loop):
    def watch(self) -> None:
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
            await self.store.let_go(stored)
            return
        await self.store.hold(stored)
        conditions = with_ready(condition("Accepted", True, "Available")) if isinstance(stored, InferenceClass) else []
        await self.store.report(stored, conditions + ([deletion_blocked(users)] if users else []))

"""The admission policies on each workload cluster."""

from earmark.api import labels
from earmark.api.base import Json, condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.api.node_group import NodeGroup
from earmark.controllers.connections import Connection
from earmark.controllers.context import Loop
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError
from earmark.planner.reservations import namespaces_allowed
from earmark.workloads.access import access_policy

_RETRY_SECONDS = 30.0


async def remove_policies(connection: Connection) -> None:
    await connection.delete(access_policy({}))


class Policies(Loop):
    def watch(self) -> None:
        self.store.on([InferenceCluster], lambda each: self.queue.add(each.key))
        self.store.on([NodeGroup], lambda each: self.queue.add(("", each.labels.get(labels.CLUSTER, ""))))
        self.connections.on([apis.NODES], lambda cluster, _: self.queue.add(("", cluster)))
        self.store.on([CapacityReservation], lambda _: self._add_all())

    def _add_all(self) -> None:
        for each in self.store.everything(InferenceCluster):
            self.queue.add(each.key)

    async def reconcile(self, key: Key) -> float | None:
        cluster, connection = self.store.get(InferenceCluster, key), self.connections.get(key[1])
        if cluster is None or connection is None or (cluster.deleting and not connection.informers[apis.NODES].objects):
            return None
        if (restricted := self._restricted(cluster, connection)) is None:
            return None
        documents = access_policy(restricted)
        try:
            await self._keep(connection, documents, wanted=bool(restricted))
            outcome = [condition("AccessEnforced", True, "PolicyInstalled")] if restricted else []
        except ApiError as error:
            outcome = [condition("AccessEnforced", False, "PolicyRefused", str(error))] if restricted else []
        connection.policy_conditions = outcome
        return None if all(each.holds for each in outcome) else _RETRY_SECONDS

    async def _keep(self, connection: Connection, documents: list[Json], *, wanted: bool) -> None:
        name = documents[0]["metadata"]["name"]
        if connection.policies.get(name) != (state := documents if wanted else []):
            await (connection.apply(documents) if wanted else connection.delete(documents))
            connection.policies[name] = state

    def _restricted(
        self, cluster: InferenceCluster, connection: Connection
    ) -> dict[str, tuple[set[str], set[str]]] | None:
        """None while something that it depends on cannot be read, so that the last policy stays."""
        restricted: dict[str, tuple[set[str], set[str]]] = {}
        for group in self.store.labelled(NodeGroup, labels.CLUSTER, cluster.name):
            if isinstance(group, Unreadable):
                return None
            assert isinstance(group, NodeGroup)
            if group.spec.reservation and (nodes := connection.labelled(apis.NODES, labels.NODE_GROUP, group.name)):
                if (reservation := self.store.get(CapacityReservation, group.spec.reservation.name)) is None:
                    return None
                aliases = (each for each in self.store.all(CapacityReservation) if each.place == reservation.place)
                if (allowed := namespaces_allowed(aliases)) is not None:
                    names = restricted.setdefault(reservation.name, (set(), allowed))[0]
                    names.update(each["metadata"]["name"] for each in nodes)
        return restricted

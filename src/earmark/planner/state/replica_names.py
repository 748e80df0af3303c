"""Chooses the index and the name of each new replica."""

import itertools
from collections import defaultdict

from earmark.api import labels
from earmark.planner.snapshot import Snapshot
from earmark.planner.state.deployments import DeploymentState


class ReplicaNames:
    """The names that are in use in each namespace, and the indexes that are in use in each deployment.

    A name is a shortened prefix and a short digest, so replicas of different deployments can derive the same one.
    The newcomer then takes its next index. The choice depends only on the snapshot, so a repeated plan repeats it.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._indexes: dict[DeploymentState, set[int]] = {}
        self._next_index: dict[DeploymentState, int] = {}
        self._taken: defaultdict[str, set[str]] | None = None

    def _taken_in(self, namespace: str) -> set[str]:
        """A name that a move's annotation still refers to counts too, or its new holder would seem to be leaving."""
        if self._taken is None:
            self._taken = defaultdict(set)
            for replica in self._snapshot.replicas:
                self._taken[replica.namespace].add(replica.name)
                if replica.move:
                    self._taken[replica.namespace].add(replica.move.replaces)
            for its_namespace, name in self._snapshot.endpoint_keys:
                self._taken[its_namespace].add(name)
        return self._taken[namespace]

    def claim(self, deployment: DeploymentState, cluster: str) -> tuple[str, int]:
        """Take and return a name and an index for a new replica: the lowest free index whose name is free."""
        namespace, deployment_name = deployment.demand.key
        taken = self._taken_in(namespace)
        if deployment not in self._indexes:
            self._indexes[deployment] = {replica.index for replica in deployment.existing}
        for index in itertools.count(self._next_index.get(deployment, 0)):
            name = labels.replica_name(deployment_name, cluster, index)
            if index not in self._indexes[deployment] and name not in taken:
                break
        self._next_index[deployment] = index + 1
        taken.add(name)
        return name, index

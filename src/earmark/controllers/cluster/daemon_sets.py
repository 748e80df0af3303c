"""Reads what a workload cluster's DaemonSets need of each node."""

import contextlib

from earmark.api.kinds import InvalidError
from earmark.controllers.cluster.referenced import referenced_of
from earmark.controllers.runtime.connections import Connection
from earmark.kube import apis
from earmark.kube.apis import key_of
from earmark.planner.demand.cluster_pods import daemon_of
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.demand.referenced import Referenced


def daemon_sets_of(connection: Connection, referenced: Referenced | None = None) -> dict[str, PodNeeds]:
    """Return the needs of each DaemonSet's pod, by NAMESPACE/NAME. One that cannot be read is left out."""
    daemons, referenced = {}, referenced_of(connection) if referenced is None else referenced
    for daemon_set in sorted(connection.all(apis.DAEMON_SETS), key=key_of):
        with contextlib.suppress(InvalidError):
            daemons["/".join(key_of(daemon_set))] = daemon_of(daemon_set, referenced)
    return daemons

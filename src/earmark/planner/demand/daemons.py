"""DaemonSets, which take their share of every node that they select, and their record in a cluster's status."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import is_deleting, is_finished
from earmark.api.engines import Toleration
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import InvalidError, parse
from earmark.api.pod import PodSpec
from earmark.planner.demand.cluster_pods import is_daemon
from earmark.planner.demand.constraints import Constraints
from earmark.planner.demand.pod_needs import PodNeeds, needs_for, needs_of_record, record_of
from earmark.planner.demand.pod_topology import Namespaces

_ADDED_TOLERATIONS = [
    *(
        Toleration(key=f"node.kubernetes.io/{taint}", operator="Exists", effect="NoExecute")
        for taint in ("not-ready", "unreachable")
    ),
    *(
        Toleration(key=f"node.kubernetes.io/{taint}", operator="Exists", effect="NoSchedule")
        for taint in ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")
    ),
]
_ADDED_ON_HOST_NETWORK = Toleration(
    key="node.kubernetes.io/network-unavailable", operator="Exists", effect="NoSchedule"
)
_SIZE_FIELDS = ("containers", "initContainers", "resources", "overhead")

Daemons = tuple[tuple[str | None, PodNeeds], ...]
"""What each DaemonSet's pod needs, with its cluster or None for all."""


def daemon_record(needs: PodNeeds) -> str:
    """Return a DaemonSet's entry for `status.daemonSets`: those fields of its pod template that placement reads."""
    return record_of(needs)


def daemon_set_name(needs: PodNeeds) -> str:
    return needs.labels.get(labels.DAEMON_SET, "")


def with_recorded(given: Daemons, clusters: Iterable[InferenceCluster]) -> Daemons:
    """Add the DaemonSets that these clusters' statuses record. One that is given replaces the record of its name."""
    daemons = list(given)
    for cluster in clusters:
        replaced = {_identity(needs) for where, needs in given if where in (None, cluster.name)}
        for key, record in cluster.status.daemon_sets.items():
            with contextlib.suppress(orjson.JSONDecodeError, InvalidError):
                if _identity(needs := _recorded(key.rpartition("/")[2], orjson.loads(record))) not in replaced:
                    daemons.append((cluster.name, needs))
    return tuple(daemons)


def _identity(needs: PodNeeds) -> tuple[str, str]:
    return needs.constraints.namespace, daemon_set_name(needs)


def _recorded(name: str, record: object) -> PodNeeds:
    """Digest a record. One of an earlier release lacks the DaemonSet's name. Raises InvalidError."""
    needs = needs_of_record(record if isinstance(record, dict) else {})
    return needs if daemon_set_name(needs) else replace(needs, labels=needs.labels | {labels.DAEMON_SET: name})


@lru_cache(maxsize=4096)
def scheduling_constraints(needs: PodNeeds) -> Constraints:
    """Return the constraints by which the DaemonSet controller chooses nodes.

    It adds tolerations of its own. It does not know of those for extended resources, which a pod gets at admission.
    """
    spec = parse(PodSpec, orjson.loads(record_of(needs))["spec"])
    stated = {(toleration.key, toleration.effect or None) for toleration in spec.tolerations}
    own = [toleration for toleration in needs.constraints.tolerations if (toleration.key, toleration.effect) in stated]
    own += [_ADDED_ON_HOST_NETWORK] if spec.host_network else []
    return needs.constraints._replace(tolerations=(*own, *_ADDED_TOLERATIONS))


def clashes(needs: PodNeeds, daemon: PodNeeds, namespaces: Namespaces) -> bool:
    """Return whether a host port or a required anti-affinity keeps a pod off every node that runs a daemon."""
    return any(
        limit.selector.covers(other, namespaces)
        for one, other in ((needs, daemon), (daemon, needs))
        for limit in one.limits
        if limit.key == labels.HOSTNAME and limit.skew is None and not (limit.is_affinity or limit.weight)
    )


def add_daemon_pod(by_node: dict[str, dict[str, int]], pod: Json) -> None:
    """Count a pod in its node's total if it is a daemon or a static pod that holds room there. Raises InvalidError."""
    spec = pod.get("spec")
    if not (is_daemon(pod) and isinstance(spec, dict) and spec.get("nodeName")) or is_finished(pod) or is_deleting(pod):
        return
    # Each has an affinity to its own node, which would give it a digest of its own.
    sized = {"metadata": {}, "spec": {name: spec[name] for name in _SIZE_FIELDS if name in spec}}
    total = by_node.setdefault(str(spec["nodeName"]), {})
    for name, amount in (*needs_for(sized, {}).shape.resources, ("pods", 1)):
        total[name] = total.get(name, 0) + amount

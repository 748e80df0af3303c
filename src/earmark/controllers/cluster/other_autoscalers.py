"""Finds the other node autoscalers of a cluster in which Earmark launches nodes, and keeps their pods apart."""

import contextlib
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Condition
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.provisioning import KEPT_APART, PINNED, OtherAutoscalersStatus, PodProvisioning
from earmark.api.reasons import ConditionReason, Problem
from earmark.controllers.cluster.policies import install_mutating_policy, is_installed, remove_pinning_policy
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.conditions import met, unmet
from earmark.controllers.runtime.connections import Connection
from earmark.kube.autoscalers import Autoscalers, find_autoscalers
from earmark.kube.errors import ApiError
from earmark.workloads.pinning import pinning_policy

_SOLE = "SoleAutoscaler"
_REREAD_SECONDS = 5.0
_REQUIRE_A_POOL = f"that require one of its pools, by the label {labels.POOL}"
_NOT_SERVED = "The cluster does not serve MutatingAdmissionPolicy"


class Coexistence(NamedTuple):
    """What a cluster's status says of other autoscalers."""

    others: OtherAutoscalersStatus | None
    conditions: list[Condition]


class OtherAutoscalers:
    """What was last found in each cluster. Autoscalers are seldom installed, so they are not watched."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._found: dict[str, tuple[float, Autoscalers]] = {}
        self._unpinned: dict[str, int] = {}
        """By cluster: the connection over which its pinning policy was removed."""

    def forget(self, cluster: str) -> None:
        self._found.pop(cluster, None)
        self._unpinned.pop(cluster, None)

    async def check(self, cluster: InferenceCluster, connection: Connection) -> Coexistence:
        """Look for other autoscalers, and install or remove the policy that pins the selected pods."""
        now, last = self._clock.monotonic(), self._found.get(cluster.name)
        if last is None or now - last[0] >= _REREAD_SECONDS:
            last = self._found[cluster.name] = now, await find_autoscalers(connection.client, self._clock.now())
        others, selection = _status(last[1], cluster), cluster.spec.pods or PodProvisioning()
        not_pinned, adds_nodes = None, bool(cluster.pools) and not cluster.deleting
        if others and adds_nodes and selection.provision == "Selected":
            self._unpinned.pop(cluster.name, None)
            not_pinned = await _pin(connection, selection)
        else:
            await self.unpin(cluster.name, connection)
        conditions = [_sole_autoscaler(others, last[1].unknown, selection)]
        if others and adds_nodes:
            conditions.append(_kept_apart(others, selection, not_pinned))
        return Coexistence(others, conditions)

    async def unpin(self, cluster: str, connection: Connection) -> None:
        """Remove the pinning policy, so that new pods may run on any node."""
        if self._unpinned.get(cluster) == connection.id:
            return
        try:
            await remove_pinning_policy(connection)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:  # Without that right, Earmark could not have installed it.
                raise
        self._unpinned[cluster] = connection.id


async def _pin(connection: Connection, selection: PodProvisioning) -> Problem | None:
    """Install the pinning policy unless the cluster has it. Return why not, if that fails."""
    policy = partial(pinning_policy, selection=selection)
    with contextlib.suppress(ApiError):  # The attempt to install it reports the cause.
        if await is_installed(connection, policy):
            return None
    return await install_mutating_policy(connection, policy, _NOT_SERVED)


def _status(autoscalers: Autoscalers, cluster: InferenceCluster) -> OtherAutoscalersStatus | None:
    """Return the autoscalers that run. One that ran before, and could not be looked for, is taken to run still."""
    before = cluster.status.other_autoscalers or OtherAutoscalersStatus()
    unseen = [name for name in before.names if name in autoscalers.unknown]
    shared = {*autoscalers.clashes(pool.name for pool in cluster.pools), *(before.shared_pool_names if unseen else ())}
    names = sorted({*autoscalers.found, *unseen})
    return OtherAutoscalersStatus(names=names, shared_pool_names=sorted(shared)) if names else None


def _sole_autoscaler(
    others: OtherAutoscalersStatus | None, unknown: dict[str, str], selection: PodProvisioning
) -> Condition:
    findings = [f"Earmark cannot tell whether {name} runs here: {why}" for name, why in unknown.items()]
    if others is None:
        if not findings:
            return met(_SOLE, "NoneFound")
        return unmet(_SOLE, ConditionReason.UNKNOWN, ". ".join(findings)).model_copy(update={"status": "Unknown"})
    provided = {
        None: f"only the pods {_REQUIRE_A_POOL}. Set spec.pods to give it others",
        "All": "all pods",
        "Selected": "the pods that spec.pods selects",
        "None": "no ordinary pod",
    }[selection.provision]
    findings.insert(
        0, f"{' and '.join(others.names)} can also launch nodes here. Earmark provides nodes for {provided}"
    )
    if not others.shared_pool_names:
        return unmet(_SOLE, ConditionReason.OTHER_AUTOSCALER, ". ".join(findings))
    clash = (
        f"Karpenter has a NodePool with the name of pool {', '.join(others.shared_pool_names)}, and counts Earmark's"
        " nodes against its limits. Rename one of the two"
    )
    return unmet(_SOLE, ConditionReason.POOL_NAME_CLASH, ". ".join([clash, *findings]))


def _kept_apart(others: OtherAutoscalersStatus, selection: PodProvisioning, not_pinned: Problem | None) -> Condition:
    if selection.provision == "All":
        message = (
            f"spec.pods.provision is All, so a pending pod may get a node from {' or '.join(others.names)} too."
            " Remove the field, or set it to Selected"
        )
        return unmet(KEPT_APART, ConditionReason.OTHER_AUTOSCALER, message)
    if not_pinned:
        message = (
            f"{not_pinned.message}, so Earmark provides nodes only for the selected pods {_REQUIRE_A_POOL}."
            " Give them that node selector"
        )
        return unmet(KEPT_APART, not_pinned.reason, message)
    return met(KEPT_APART, {"Selected": PINNED, "None": "NoPodsProvided", None: "PoolRequired"}[selection.provision])

"""Divides each team's limit on GPUs among its deployments.

A deployment then rolls out and moves as one that asks for that many replicas would, new replica first.
"""

import itertools
import math
from collections.abc import Callable, Iterable

from earmark.planner.state.deployments import Deployments, DeploymentState
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.load_replicas import count_replacements
from earmark.planner.supply.quotas import Quota


class GpuLimits:
    """Sets `over_limit` on the deployments of the teams that have a limit. No running replica is stopped for it."""

    def __init__(self, state: FleetState, deployments: Deployments, gpus_of: Callable[[DeploymentState], int]) -> None:
        self._state, self._gpus_of = state, gpus_of
        limited = [quota for quota in state.quotas.all if quota.max_gpus < math.inf]
        namespaces = {namespace for quota in limited for namespace in quota.source.spec.namespaces}
        self._deployments = [each for key, each in deployments.items() if key[0] in namespaces] if limited else []
        self._without_room: set[DeploymentState] = set()
        self._left: dict[Quota, float] = {}

    def divide(self) -> list[DeploymentState]:
        """Give out what the limits leave, and return the deployments whose count that changes.

        Replicas that replace running ones come first, and then the others by priority, in turn.
        """
        before = {each: each.over_limit for each in self._deployments if each.over_limit or _lacking(each)}
        self._left = {}
        for deployment in before:
            self._set_old_replicas_aside(deployment)
        for deployment in before:
            running = min(deployment.demand.replicas, max(len(deployment.staying), len(deployment.to_replace)))
            deployment.over_limit = deployment.demand.replicas - running
            self._take(deployment, max(0, running - len(deployment.staying)))
        self._in_turn({each: len(each.staying) + len(each.to_replace) - each.wanted for each in before})
        for _, alike in itertools.groupby(sorted(before, key=self._rank), key=self._rank):
            self._in_turn({deployment: deployment.over_limit for deployment in alike})
        for deployment in before:
            count_replacements(self._state, deployment)
        return [deployment for deployment, over_limit in before.items() if deployment.over_limit != over_limit]

    def pass_over(self, without_room: Iterable[DeploymentState]) -> bool:
        """Put deployments that have found no room last. Returns whether another of their teams' waits for that."""
        quotas_of = self._state.quotas.of
        waiting = [each for each in self._deployments if each.over_limit and each not in self._without_room]
        reached = {quota for deployment in waiting for quota in quotas_of(deployment.demand.key[0])}
        passed_over = {each for each in without_room if not reached.isdisjoint(quotas_of(each.demand.key[0]))}
        is_news = not passed_over <= self._without_room
        self._without_room |= passed_over
        return is_news

    def _rank(self, deployment: DeploymentState) -> tuple[bool, int]:
        return deployment in self._without_room, -deployment.demand.priority

    def _set_old_replicas_aside(self, deployment: DeploymentState) -> None:
        usage, replaced = self._state.usage, set(deployment.replaced)
        counted = (old for old in deployment.to_replace if old not in replaced)
        gpus = sum(usage.charge_for(old.assignments, old.engines).gpus for old in counted)
        for quota in self._state.quotas.of(deployment.demand.key[0]):
            self._left[quota] = self._left.get(quota, quota.max_gpus - usage.total(quota).gpus) + gpus

    def _in_turn(self, asked: dict[DeploymentState, int]) -> None:
        """Let the deployments have up to this many more replicas each, those with the fewest first."""
        counts = {each: min(count, each.over_limit) for each, count in asked.items() if min(count, each.over_limit) > 0}
        needed: dict[Quota, int] = {}
        for deployment, count in counts.items():
            for quota in self._state.quotas.of(deployment.demand.key[0]):
                needed[quota] = needed.get(quota, 0) + count * self._gpus_of(deployment)
        turns = []
        for position, (deployment, count) in enumerate(counts.items()):
            quotas, gpus = self._state.quotas.of(deployment.demand.key[0]), self._gpus_of(deployment)
            if not gpus or all(needed[quota] <= self._left[quota] for quota in quotas):
                self._allow(deployment, count)
                needed |= {quota: needed[quota] - count * gpus for quota in quotas}
            else:
                most = min(count, max(0, min(self._left[quota] for quota in quotas)) // gpus)
                turns += [(deployment.wanted + turn, position, deployment, gpus) for turn in range(int(most))]
        for *_, deployment, gpus in sorted(turns):
            if all(gpus <= self._left[quota] for quota in self._state.quotas.of(deployment.demand.key[0])):
                self._allow(deployment, 1)

    def _allow(self, deployment: DeploymentState, replicas: int) -> None:
        deployment.over_limit -= replicas
        self._take(deployment, replicas)

    def _take(self, deployment: DeploymentState, replicas: int) -> None:
        for quota in self._state.quotas.of(deployment.demand.key[0]) if replicas else ():
            self._left[quota] -= replicas * self._gpus_of(deployment)


def _lacking(deployment: DeploymentState) -> bool:
    return len(deployment.staying) < deployment.demand.replicas

"""What each team holds and loses during a replay of a fleet that has quotas."""

from collections import Counter
from typing import NamedTuple

from earmark.planner.output.evictions import GAVE_WAY
from earmark.planner.output.quotas import needed_gpus, quota_statuses
from earmark.planner.plan import Plan
from earmark.planner.snapshot import Snapshot
from earmark.planner.supply.pricing import is_billed
from earmark.planner.timeline import Step


class TeamName(NamedTuple):
    """A CapacityQuota, or a Namespace that no quota lists."""

    kind: str
    name: str


class TeamAt(NamedTuple):
    """One team at one time. Its GPUs are without those of spare replicas."""

    guaranteed: int
    """In the reservations that have started and not ended."""
    used: int
    borrowed: int
    lent: int
    rented: int
    waiting: int
    """The replicas that it needs and the ordinary pods that have no room."""
    moved: int
    """The replicas so far that gave their GPUs up to other work once their replacement served."""
    stopped: int
    """Those that gave them up before that."""
    evicted: int
    """Its ordinary pods that have been evicted so far."""


class Teams:
    """Follows the teams through the steps of one replay."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._quotas = snapshot.quotas
        namespaces = {demand.key[0] for demand in snapshot.demands}
        namespaces |= {pod.namespace for cluster in snapshot.cluster_pods.values() for pod in cluster.pods}
        self._without_quota = {namespace for namespace in namespaces if not self._quotas.of(namespace)}
        self._moved, self._stopped, self._evicted = Counter[str](), Counter[str](), Counter[str]()

    def after(self, step: Step, before: Snapshot, after: Snapshot) -> dict[TeamName, TeamAt]:
        """Return the teams once a step has taken the fleet between two snapshots. Without quotas there is none."""
        if not self._quotas:
            return {}
        self._count_removals(step, before, after)
        plan, waiting = step.plan, Counter[str]()
        for (namespace, _), unplaced in plan.unplaced.items():
            waiting[namespace] += unplaced.replicas
        waiting.update(pod.namespace for pods in plan.unschedulable.values() for pod in pods)

        def work(namespaces: list[str]) -> list[int]:
            return [
                sum(counts[name] for name in namespaces)
                for counts in (waiting, self._moved, self._stopped, self._evicted)
            ]

        teams, aliases = {}, plan.snapshot.supply.aliases
        for quota, status in quota_statuses(plan).items():
            active = (gpus for place, gpus in quota.guaranteed.items() if is_billed(aliases[place][0].status, plan.now))
            gpus = status.used or 0, status.borrowed or 0, status.lent or 0, status.rented or 0
            teams[TeamName("CapacityQuota", quota.name)] = TeamAt(
                sum(active), *gpus, *work(quota.source.spec.namespaces)
            )
        if self._without_quota:
            held, reserved = _held_by_namespace(plan), needed_gpus(plan).values()
            for name in self._without_quota:
                borrowed = sum(by_team[name] for by_team in reserved)
                teams[TeamName("Namespace", name)] = TeamAt(
                    0, held[name], borrowed, 0, held[name] - borrowed, *work([name])
                )
        return teams

    def _count_removals(self, step: Step, before: Snapshot, after: Snapshot) -> None:
        """Spares do not count, and nor does a replacement that never served, since the old replica serves on."""
        needed = (old for old in step.removed if not (old.spare or (old.move and not old.has_served)))
        gave_way = [old for old in needed if step.removed[old].reason in GAVE_WAY]
        serving = {replica.key for replica in after.replicas if replica.ready} if gave_way else ()
        replaced = {(new.namespace, new.move.replaces) for new in before.replicas if new.move and new.key in serving}
        for old in gave_way:
            (self._moved if old.key in replaced else self._stopped)[old.namespace] += 1
        self._evicted.update(pod.namespace for pods in step.evicted.values() for pod in pods)


def _held_by_namespace(plan: Plan) -> Counter[str]:
    usage, held = plan.state.usage, Counter[str]()
    for node in plan.nodes:
        held.update(node.status.pod_gpus if node.has_unlisted_pods and node.status else {})
        for occupant in node.occupants:
            if occupant not in plan.spares and usage.is_counted(occupant, node):
                held[occupant.namespace] += usage.gpus_on(node, occupant)
    return held

"""Finds nodes for one cluster's ordinary pods, and says why a pod gets none."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable
from operator import attrgetter

from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.cluster_pods import Pod, sharing_claims
from earmark.planner.demand.pod_needs import PodNeeds, unsupported_feature
from earmark.planner.demand.provisioning import Provisioning
from earmark.planner.refusals import QUOTA_LIMITS, Reason, Refusal, counted, plural
from earmark.planner.scheduling.pods.allowance import Allowance
from earmark.planner.scheduling.pods.batches import pack
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.nominations import keep_nominations
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.owners import with_unused_guarantee
from earmark.planner.scheduling.pods.rounds import NewNodes, Preferences
from earmark.planner.scheduling.pods.topology_refusals import topology_refusals, undecided_selector
from earmark.planner.scheduling.pods.turns import ALL_PODS, Turn, turns
from earmark.planner.scheduling.pods.under_quotas import (
    allowance_for,
    allowance_for_move,
    keeping_room,
    pack_guaranteed,
    pack_moved,
    pack_pending,
    quota_refusals,
)
from earmark.planner.state.look_ahead import Claim, LookAhead
from earmark.planner.state.node import Node

_UNMANAGED = Problem(
    ConditionReason.NO_NODE, "Its cluster is not an EKS or GKE InferenceCluster, so Earmark adds no nodes to it"
)
_SHARED_CLAIM = unsupported_feature("a ResourceClaim that several pods share")
_Packing = Callable[[ClusterNodes, list[Pod], NewNodes], list[Pod]]
_TAKEN_BY_THE_CLOUD = (Reason.RESERVATION_DRAINING, Reason.RESERVATION_ENDED, Reason.NODE_INTERRUPTED)


class PodScheduler:
    """Places one cluster's pending pods, and finds new nodes for running pods that a disruption takes off theirs."""

    def __init__(self, nodes: ClusterNodes) -> None:
        self.nodes, self._state = nodes, nodes.state
        cluster = self._state.supply.clusters.get(nodes.cluster)
        self.is_managed = cluster is not None and cluster.spec.cluster.cloud is not None
        """Whether Earmark can add and remove the cluster's nodes."""
        self._waiting: list[Pod] = []
        self._refused: dict[Pod, Problem] = {}
        self.left_to_others: dict[Pod, Problem] = {}
        """The pending pods that `spec.pods` leaves to another autoscaler, or to the nodes that exist."""
        self._claims: list[Claim] = []
        self._left_behind: set[Pod] = set()
        """Running pods, of backfill or under a quota, whose node has to go and that found no other."""
        lowest_priority = min(map(attrgetter("priority"), nodes.all_needs), default=0)
        self._has_quotas_or_backfill = bool(self._state.quotas) or lowest_priority < 0
        pods = nodes.cluster_pods.pods
        sharing = sharing_claims(pods)
        provisioning = Provisioning(cluster, nodes.cluster_pods.namespaces) if cluster else None
        for pod in sorted((pod for pod in pods if not pod.node_name), key=lambda pod: pod.key):
            if provisioning and (why_not := provisioning.why_not(pod.needs)):
                if pod.is_urgent:
                    is_left = why_not.reason is ConditionReason.LEFT_TO_OTHERS
                    (self.left_to_others if is_left else self._refused)[pod] = why_not
                continue
            problem = (
                (pod.needs.problem or (_SHARED_CLAIM if pod in sharing else None)) if self.is_managed else _UNMANAGED
            )
            if not (problem := problem or undecided_selector(nodes, pod.needs)):
                self._waiting.append(pod)
            elif pod.is_urgent:
                self._refused[pod] = problem._replace(message=f"{problem.message}.")

    @property
    def waiting(self) -> list[Pod]:
        """The pending pods that have been given no node so far."""
        return self._waiting

    @property
    def has_backfill(self) -> bool:
        return self._has_quotas_or_backfill and any(map(self.nodes.is_backfill, self._waiting))

    def use_existing_nodes(self) -> None:
        """Put pending pods on nodes that exist. Some idle ones were launched for them, so do this first.

        Backfill pods wait for `add_nodes`, so that they get only what the replicas leave.
        """
        backfill, pods = self._split_backfill(self._waiting)
        pods, later = self._keep_nominations(pods), backfill
        if self._has_quotas_or_backfill and self.nodes.evictions:  # Owners' pods may be what the evictions are for.
            owned = dict.fromkeys(with_unused_guarantee(self.nodes, pods))
            pods, later = [pod for pod in pods if pod not in owned], [*owned, *backfill]
        may_be_contested = pods and self._has_quotas_or_backfill
        with keeping_room(self.nodes, later) if may_be_contested else contextlib.nullcontext():
            self._waiting = pack_pending(self.nodes, pods, NewNodes.NONE) + later

    def take_backfill(self) -> list[Pod]:
        """Return the backfill pods that wait. They get no node until the caller has used `requeue`."""
        backfill, self._waiting = self._split_backfill(self._waiting)
        return backfill

    def use_guarantees(self, but_for: Container[str]) -> None:
        """Give the waiting pods of all other namespaces what is free of their teams' guarantees."""
        pods = [pod for pod in self._waiting if pod.is_urgent and pod.namespace not in but_for]
        if placed := set(pods).difference(pack_guaranteed(self.nodes, pods, NewNodes.FREE)):
            self._waiting = [pod for pod in self._waiting if pod not in placed]

    def _keep_nominations(self, pods: list[Pod], *, takes_back: bool = False) -> list[Pod]:
        return keep_nominations(self.nodes, pods, allowance_for(self.nodes, pods), takes_back=takes_back)

    def _split_backfill(self, pods: list[Pod]) -> tuple[list[Pod], list[Pod]]:
        """Return the backfill pods, and the others."""
        backfill = dict.fromkeys(filter(self.nodes.is_backfill, pods)) if self._has_quotas_or_backfill else {}
        return list(backfill), [pod for pod in pods if pod not in backfill] if backfill else pods

    def add_nodes(self, look_ahead: LookAhead, turn: Turn = ALL_PODS) -> list[Pod]:
        """Add nodes for the pods that still wait. Returns those that were kept off a reservation which is claimed.

        A pod that could not be moved aside later takes claimed room only as its last choice, and only if its priority
        is as high as the claim's.
        """
        waiting = [pod for pod in self._waiting if pod.is_urgent]
        untried, _ = self._split_backfill([pod for pod in self._waiting if not pod.is_urgent])
        if self._has_quotas_or_backfill and self.nodes.cluster_pods.nominated:
            waiting = self._keep_nominations(waiting, takes_back=True)  # Their nodes have been given up as idle.
        if turn == ALL_PODS:
            kept_off = self._add_nodes_for(waiting, look_ahead, pack_pending)
            pack_pending(self.nodes, untried, NewNodes.NONE)
            return kept_off
        priority_of = self._state.quotas.priority_of
        due = dict.fromkeys(pod for pod in waiting if turn.least_priority <= priority_of(pod) < turn.below_priority)
        kept_off = self._add_nodes_for(list(due), look_ahead, pack_guaranteed if turn.only_guaranteed else pack_pending)
        self._waiting += [pod for pod in waiting if pod not in due] + untried
        return kept_off

    def _add_nodes_for(self, pods: list[Pod], look_ahead: LookAhead, place: _Packing) -> list[Pod]:
        fixed = self._unable_to_move(pods) if look_ahead.ending & self._state.occupied else []
        self._claims = list(look_ahead.without_spare_nodes(len(fixed))) if fixed else []
        if not self._claims:
            self._waiting = place(self.nodes, pods, NewNodes.CHEAPEST)
            return []
        with self._state.open_only(~sum(dict(self._kept()))):
            left = place(self.nodes, fixed, NewNodes.CHEAPEST)
        priority, priority_of = max(claim.demand.priority for claim in self._claims), self._state.quotas.priority_of
        refused, elsewhere = [pod for pod in left if priority_of(pod) < priority], set(fixed) - set(left)
        done = elsewhere.union(refused)
        self._waiting = refused + place(self.nodes, [pod for pod in pods if pod not in done], NewNodes.CHEAPEST)
        return [pod for pod in fixed if pod in elsewhere]

    def _unable_to_move(self, pods: list[Pod]) -> list[Pod]:
        """Return the pods that may not be evicted, or that fit no rented node. Backfill need not move to make way."""
        _, pods = self._split_backfill(pods)
        supply, kinds = self._state.supply, {pod.needs for pod in pods}
        index = offering_index_for(supply, self.nodes.cluster, kinds)
        rentable = {needs for needs in kinds if index.allowed(needs) & ~supply.reserved}
        return [pod for pod in pods if not (pod.is_evictable and pod.needs in rentable)]

    def _kept(self) -> list[tuple[int, Refusal]]:
        by_reservation = self._state.supply.by_reservation
        return [(by_reservation[claim.offering.reservation_id], claim.refusal) for claim in self._claims]

    def reschedule(
        self,
        pods: Iterable[Pod],
        new_nodes: NewNodes,
        preferences: Preferences = Preferences.AFTER_PAID_ROOM,
        must_go: Refusal | None = None,
    ) -> bool:
        """Place pods that have been taken off their nodes, and return whether their move can go ahead.

        It can if all that need a node have one. If their node `must_go`, a pod that is backfill or under a quota does
        not hold the others up. A limit on cost does not keep a machine running that only Earmark would remove.
        """
        pods = list(pods)
        waives_cost = must_go is not None and must_go.reason not in _TAKEN_BY_THE_CLOUD
        allowance = allowance_for_move(self.nodes, pods, waives_cost=waives_cost)
        others = keep_nominations(self.nodes, pods, allowance, takes_back=self._has_quotas_or_backfill)
        left = pack_moved(self.nodes, [pod for pod in others if pod.is_urgent], new_nodes, preferences, allowance)
        pack(self.nodes, [pod for pod in others if not pod.is_urgent], NewNodes.NONE)
        if not (left and must_go and new_nodes is NewNodes.CHEAPEST):
            return not left
        binds = self._state.quota_rules.binds
        excused = [pod for pod in left if pod.node_name and (self.nodes.is_backfill(pod) or binds(pod.namespace))]
        self._left_behind.update(excused)
        return len(excused) == len(left) < sum(pod.is_urgent for pod in pods)

    def gpus_left_behind(self) -> Counter[str]:
        """Return, by namespace, the GPUs of pods that run on although their node has left the plan."""
        if not self._left_behind:
            return Counter()
        planned = {pod for node in self.nodes.with_pods() for pod in node.pods}
        return Allowance(self.nodes).added_by(self._left_behind - planned)

    def requeue(self, *pods: Pod) -> None:
        """Have pods that were taken off their nodes wait for others."""
        self._waiting = [*self._waiting, *pods]

    def defer(self, pod: Pod, problem: Problem) -> None:
        """Give a waiting pod no node in this plan."""
        self._waiting, self._refused[pod] = [other for other in self._waiting if other is not pod], problem

    def try_within(self, pod: Pod, offerings: int) -> Node | None:
        """Put a waiting pod on a node of these offerings and return that. It counts as waiting still, for a trial."""
        mark = self._state.mark()
        with self._state.open_only(offerings):
            is_left = pack(self.nodes, keep_nominations(self.nodes, [pod], takes_back=True), NewNodes.FREE)
        self._state.redo(changes := self._state.undo(mark))
        return None if is_left else changes[-1][0]

    def place_within(self, pod: Pod, offerings: int) -> bool:
        """Give a waiting pod a node of these offerings, and return whether there is one."""
        if is_placed := self.try_within(pod, offerings) is not None:
            self._waiting = [other for other in self._waiting if other is not pod]
        return is_placed

    def nodes_for_others(self) -> list[Node]:
        """Return the nodes whose free room would hold the pending pods that are left to others. Changes nothing."""
        pods = [
            pod for pod in self.left_to_others if not (pod.needs.problem or undecided_selector(self.nodes, pod.needs))
        ]
        if not pods:
            return []
        mark = self._state.mark()
        pack(self.nodes, pods, NewNodes.NONE)
        return list(dict.fromkeys(node for node, *_ in self._state.undo(mark)))

    def unschedulable(self) -> dict[Pod, Problem]:
        """Return the pods that have no node, each with the reason. Some may still run, on a node that has to go."""
        problems, by_kind = dict(self._refused), dict[PodNeeds, Problem]()
        for pod in self._waiting:
            if pod.needs not in by_kind:
                by_kind[pod.needs] = self._why_no_node(pod)
            problems[pod] = by_kind[pod.needs]
        for pod in self._left_behind - self.nodes.nominations().keys() if self._left_behind else ():
            reason, message = by_kind[pod.needs] = by_kind.get(pod.needs) or self._why_no_node(pod)
            problems[pod] = Problem(reason, f"Its node has to go. {message}")
        return problems

    def _why_no_node(self, pod: Pod) -> Problem:
        """Count the cluster's offerings by the first thing that rules each out for such a pod."""
        state, cluster, needs = self._state, self.nodes.cluster, pod.needs
        index = offering_index_for(state.supply, cluster, [needs])
        untrusted = [
            (~trusted, Refusal(Reason.RESOURCE_NOT_ADVERTISED, f"a node that was promised {name} never had it"))
            for name, trusted in self.nodes.unadvertised.items()
            if name in dict(needs.shape.resources)
        ]
        by_topology = topology_refusals(self.nodes, needs, index)
        found, remaining = list[tuple[Refusal, int]](), index.everything
        own = (*index.refusals(needs), *untrusted, *self.nodes.barred.refusals(needs))
        by_quota = quota_refusals(self.nodes, needs, index.allowed(needs)) if state.quotas else ()
        for mask, refusal in (*own, *state.closures(), *by_quota, *self._kept(), *by_topology):
            if mask & remaining:
                found.append((refusal, (mask & remaining).bit_count()))
                remaining &= ~mask
        found += [(state.why_no_room(offering, 1), 1) for offering in state.supply.among(remaining)]
        pools = (pool for pool in state.supply.pools.values() if pool.cluster.name == cluster)
        found += [(pool.refusal, 1) for pool in pools if not pool.offerings]
        if not found:
            return Problem(ConditionReason.NO_NODE, f"No node for it: cluster {cluster} has no node pool.")
        message = f"No node for it in {plural(sum(count for _, count in found), 'offering')}: {counted(found)}."
        reasons = {refusal.reason for refusal, _ in found}
        if Reason.RESERVATION_FULL in reasons and self.nodes.is_backfill(pod):
            message = f"It is backfill, so it waits for reserved GPUs to fall idle. {message}"
        return Problem(
            ConditionReason.NO_NODE if reasons.isdisjoint(QUOTA_LIMITS) else ConditionReason.QUOTA_LIMIT_REACHED,
            message,
        )


def in_turns(schedulers: Collection[PodScheduler]) -> Iterable[tuple[Turn, PodScheduler]]:
    """Return the order in which to call `add_nodes`."""
    return itertools.product(turns((scheduler.nodes, scheduler.waiting) for scheduler in schedulers), schedulers)

"""Finds nodes for one cluster's ordinary pods, and says why a pod gets none."""

from collections.abc import Iterable

from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.cluster_pods import Pod, sharing_claims
from earmark.planner.demand.pod_needs import PodNeeds, unsupported_feature
from earmark.planner.demand.provisioning import Provisioning
from earmark.planner.refusals import Reason, Refusal, counted, plural
from earmark.planner.scheduling.pods.batches import pack
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.nominations import keep_nominations
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.rounds import NewNodes, Preferences
from earmark.planner.scheduling.pods.topology_refusals import topology_refusals, undecided_selector
from earmark.planner.state.look_ahead import Claim, LookAhead
from earmark.planner.state.node import Node

_UNMANAGED = Problem(
    ConditionReason.NO_NODE, "Its cluster is not an EKS or GKE InferenceCluster, so Earmark adds no nodes to it"
)
_SHARED_CLAIM = unsupported_feature("a ResourceClaim that several pods share")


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

    def use_existing_nodes(self) -> None:
        """Put pending pods on nodes that exist. Some idle ones were launched for them, so do this first."""
        self._waiting = pack(self.nodes, keep_nominations(self.nodes, self._waiting), NewNodes.NONE)

    def add_nodes(self, look_ahead: LookAhead) -> list[Pod]:
        """Add nodes for the pods that still wait. Returns those that were kept off a reservation which is claimed.

        A pod that could not be moved aside later takes claimed room only as its last choice, and only if its priority
        is as high as the claim's.
        """
        waiting = [pod for pod in self._waiting if pod.is_urgent]
        fixed = self._unable_to_move(waiting) if look_ahead.ending & self._state.occupied else []
        self._claims = list(look_ahead.without_spare_nodes(len(fixed))) if fixed else []
        if not self._claims:
            self._waiting = pack(self.nodes, waiting, NewNodes.CHEAPEST)
            return []
        with self._state.open_only(~sum(dict(self._kept()))):
            left = pack(self.nodes, fixed, NewNodes.CHEAPEST)
        priority = max(claim.demand.priority for claim in self._claims)
        refused, elsewhere = [pod for pod in left if pod.needs.priority < priority], set(fixed) - set(left)
        done = elsewhere.union(refused)
        self._waiting = refused + pack(self.nodes, [pod for pod in waiting if pod not in done], NewNodes.CHEAPEST)
        return [pod for pod in fixed if pod in elsewhere]

    def _unable_to_move(self, pods: list[Pod]) -> list[Pod]:
        """Return the pods that may not be evicted, or that fit no rented node."""
        supply, kinds = self._state.supply, {pod.needs for pod in pods}
        index = offering_index_for(supply, self.nodes.cluster, kinds)
        rentable = {needs for needs in kinds if index.allowed(needs) & ~supply.reserved}
        return [pod for pod in pods if not (pod.is_evictable and pod.needs in rentable)]

    def _kept(self) -> list[tuple[int, Refusal]]:
        by_reservation = self._state.supply.by_reservation
        return [(by_reservation[claim.offering.reservation_id], claim.refusal) for claim in self._claims]

    def reschedule(
        self, pods: Iterable[Pod], new_nodes: NewNodes, preferences: Preferences = Preferences.AFTER_PAID_ROOM
    ) -> bool:
        """Place pods that have been taken off their nodes, and return whether all that need a node have one."""
        pods = keep_nominations(self.nodes, pods)
        left = pack(self.nodes, [pod for pod in pods if pod.is_urgent], new_nodes, preferences)
        pack(self.nodes, [pod for pod in pods if not pod.is_urgent], NewNodes.NONE)
        return not left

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
        """Return the pending pods that have no node, each with the reason."""
        problems, by_kind = dict(self._refused), dict[PodNeeds, Problem]()
        for pod in self._waiting:
            if pod.needs not in by_kind:
                by_kind[pod.needs] = Problem(ConditionReason.NO_NODE, self._why_no_node(pod.needs))
            problems[pod] = by_kind[pod.needs]
        return problems

    def _why_no_node(self, needs: PodNeeds) -> str:
        """Count the cluster's offerings by the first thing that rules each out for such a pod."""
        state, cluster = self._state, self.nodes.cluster
        index = offering_index_for(state.supply, cluster, [needs])
        untrusted = [
            (~trusted, Refusal(Reason.RESOURCE_NOT_ADVERTISED, f"a node that was promised {name} never had it"))
            for name, trusted in self.nodes.unadvertised.items()
            if name in dict(needs.shape.resources)
        ]
        by_topology = topology_refusals(self.nodes, needs, index)
        found, remaining = list[tuple[Refusal, int]](), index.everything
        own = (*index.refusals(needs), *untrusted, *self.nodes.barred.refusals(needs))
        for mask, refusal in (*own, *state.closures(), *self._kept(), *by_topology):
            if mask & remaining:
                found.append((refusal, (mask & remaining).bit_count()))
                remaining &= ~mask
        found += [(state.why_no_room(offering, 1), 1) for offering in state.supply.among(remaining)]
        pools = (pool for pool in state.supply.pools.values() if pool.cluster.name == cluster)
        found += [(pool.refusal, 1) for pool in pools if not pool.offerings]
        if not found:
            return f"No node for it: cluster {cluster} has no node pool."
        return f"No node for it in {plural(sum(count for _, count in found), 'offering')}: {counted(found)}."

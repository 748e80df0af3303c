"""Which pods the quotas allow on a node, on top of what their teams hold in the plan so far."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.state.node import Node
from earmark.planner.state.usage import place_of
from earmark.planner.supply.gpus import node_shares
from earmark.planner.supply.offerings import Offering
from earmark.planner.supply.quotas import Quota, Team

_SLACK = 1e-6

Added = Mapping[str, int]
"""The GPUs of some pods, by namespace. A namespace whose pods ask for none is listed with zero."""


class Terms(NamedTuple):
    """Everything about a node that decides what pods on it count for."""

    place: str | None = None
    price: float = 0
    """Zero unless it is rented, and infinite if it is unknown."""
    gpus: int = 0
    namespaces: frozenset[str] = frozenset()
    """Those that split its price evenly, because no work on it holds a GPU."""
    is_split_by_gpus: bool = False
    borrowable: float = math.inf
    """The idle GPUs of its reservation that teams may have beyond their guarantees."""


@dataclass(frozen=True)
class Allowance:
    """The quotas as they apply to one batch of pods."""

    cluster: ClusterNodes
    only_guaranteed: bool = False
    """Pods may have only the GPUs that their team is guaranteed and does not use."""
    is_move: bool = False
    """The pods were counted until just now, so their teams may stay as far over a limit as the plan found them."""
    left_behind: Counter[str] = field(default_factory=Counter)
    """The GPUs that moving pods held in each reservation. They may have as many there again."""
    waives_cost: bool = False
    """A limit on cost does not apply, unless it is zero."""

    # Nodes

    def terms_of(self, where: Node | Offering) -> Terms:
        """Return the terms on a node, or on a new node of an offering."""
        if isinstance(where, Node):
            return self._terms_on(where)
        if where.reservation_id or not where.cost:
            return self._terms_in(where.reservation_id)
        return Terms(None, math.inf if where.price is None else where.cost, self.cluster.gpus_per_node(where))

    def _terms_on(self, node: Node) -> Terms:
        usage, group = self.cluster.state.usage, node.group
        if not node.is_rented:
            return self._terms_in(place_of(node))
        price, gpus = group.cost if group.is_priced else math.inf, usage.gpus_per_node(group)
        counted = [occupant for occupant in node.occupants if usage.is_counted(occupant, node)]
        if gpus and any(usage.gpus_on(node, occupant) for occupant in counted):
            return Terms(None, price, gpus, is_split_by_gpus=True)
        return Terms(None, price, gpus, frozenset(occupant.namespace for occupant in counted))

    def added_by(self, pods: Iterable[Pod]) -> Counter[str]:
        added: Counter[str] = Counter()
        for pod in pods:
            added[pod.namespace] += self.cluster.gpus_of(pod.needs)
        return added

    # Checks

    def allows_pods(self, node: Node, pods: Iterable[Pod]) -> bool:
        """Return whether all these pods together may be added to a node."""
        added = self.added_by(pods)
        return self.allows(self.terms_of(node), added, added)

    def allows(self, terms: Terms, added: Added, namespaces: Iterable[str]) -> bool:
        """Return whether the teams of some namespaces stay within their quotas if one node gets all that is `added`."""
        quotas = self.cluster.state.quotas
        for namespace in namespaces:
            for quota in quotas.of(namespace):
                if quota.is_limited and not self._is_within_limits(quota, terms, added, namespace):
                    return False
            if not self._may_use(terms, added, namespace):
                return False
        return True

    def within_gpu_limit(self, namespace: str) -> float:
        """Return how many more GPUs a namespace may have."""
        return min(map(self.gpus_left, self.cluster.state.quotas.of(namespace)), default=math.inf)

    def take_excess(self, by_needs: dict[PodNeeds, list[Pod]]) -> list[Pod]:
        """Take out and return the pods of each kind that would pass a limit on GPUs even if no other kind got any.

        A spread is then planned for the pods that will run.
        """
        excess: list[Pod] = []
        for needs, pods in list(by_needs.items()):
            gpus = self.cluster.gpus_of(needs)
            if gpus and gpus * len(pods) > (left := max(0, self.within_gpu_limit(needs.constraints.namespace))):
                excess += pods[int(left // gpus) :]
                del pods[int(left // gpus) :]
                if not pods:
                    del by_needs[needs]
        return excess

    def unless_too_dear(self, pod: Pod, offerings: int) -> int:
        """Return a pod's offerings, without the rented ones if its team can pay for none of them."""
        free = self.cluster.state.supply.costing_at_most(0)
        affordable = self._affordable(pod.namespace, self.cluster.gpus_of(pod.needs))
        return offerings if offerings & affordable & ~free else offerings & free

    def offerings(self, added: Added) -> int:
        """Return the offerings on whose empty node each namespace could have its part of what is `added`."""
        state, mask = self.cluster.state, 0 if self.only_guaranteed else -1
        supply, quotas = state.supply, state.quotas
        if any(gpus > self.within_gpu_limit(namespace) for namespace, gpus in added.items() if gpus):
            return 0
        own = {place for namespace in added for quota in quotas.of(namespace) for place in quota.guaranteed}
        for place in own if self.only_guaranteed else quotas.not_lending:
            offerings = supply.by_reservation.get(place, 0)
            mask = mask | offerings if self.allows(self._terms_in(place), added, added) else mask & ~offerings
        for namespace, gpus in added.items():
            mask &= self._affordable(namespace, gpus)
        return mask

    def _affordable(self, namespace: str, gpus: int) -> int:
        """Return the offerings on which a pod that is alone there keeps its team within its limits on cost."""
        supply, quotas, mask = self.cluster.state.supply, self.cluster.state.quotas.of(namespace), 0
        if (dollars := min(map(self._dollars_left, quotas), default=math.inf)) == math.inf:
            return -1
        for per_node, offerings in self.cluster.by_gpus_per_node.items():
            share = gpus / max(gpus, per_node) if gpus and per_node else 1
            mask |= offerings & supply.costing_at_most((dollars + _SLACK) / share)
        return mask & ~supply.unpriced | supply.costing_at_most(0)

    def gpus_left(self, quota: Quota) -> float:
        return math.inf if self.is_move else quota.max_gpus - self.cluster.state.usage.total(quota).gpus

    def _dollars_left(self, quota: Quota) -> float:
        state, limit = self.cluster.state, quota.max_hourly_cost
        if self.is_move:
            limit = max(limit, state.quota_rules.hourly_cost_at_start(quota))
        return math.inf if self.waives_cost and limit else limit - state.usage.total(quota).hourly_cost

    def _is_within_limits(self, quota: Quota, terms: Terms, added: Added, namespace: str) -> bool:
        own = [name for name in quota.source.spec.namespaces if name in added or name in terms.namespaces]
        gpus = sum(added.get(name, 0) for name in own)
        if added[namespace] and gpus > self.gpus_left(quota):
            return False
        if not terms.price or (dollars := self._dollars_left(quota)) == math.inf:
            return True
        if terms.price == math.inf or not (quota.max_hourly_cost or self.is_move):
            return False
        return (more := terms.price * _added_share(terms, added, own)) <= _SLACK or more <= dollars + _SLACK

    def _may_use(self, terms: Terms, added: Added, namespace: str) -> bool:
        """Return whether a namespace's GPUs are within its guarantee, or else are ones that it may borrow."""
        if not ((place := terms.place) and added[namespace]):
            return not self.only_guaranteed
        if (borrowed := sum(added.values())) <= terms.borrowable:
            return True
        usage, quotas = self.cluster.state.usage, self.cluster.state.quotas
        by_team: dict[Team, int] = {}
        for name, gpus in added.items():
            team = quotas.team_in(place, name)
            by_team[team] = by_team.get(team, 0) + gpus
        team = quotas.team_in(place, namespace)
        if usage.borrowed(place, team) + by_team[team] <= 0:
            return True
        for team, gpus in by_team.items():
            if isinstance(team, Quota) and not team.source.spec.lend:  # Its own were never among the borrowable.
                borrowed -= max(0, min(gpus, -usage.borrowed(place, team)))
        return borrowed <= terms.borrowable and not self.only_guaranteed

    def _terms_in(self, place: str | None) -> Terms:
        if self.only_guaranteed or place is None:
            return Terms(place, borrowable=0)
        usage = self.cluster.state.usage
        used, keeping = usage.used_in(place), self.cluster.state.quotas.not_lending.get(place, ())
        kept = sum(max(0, owner.guaranteed[place] - used.get(owner, 0)) for owner in keeping)
        return Terms(place, borrowable=max(usage.idle_in(place) - kept, self.left_behind[place]) if kept else math.inf)


def _added_share(terms: Terms, added: Added, own: list[str]) -> float:
    """Return by how much the share of a node that some namespaces pay for would grow."""
    if terms.is_split_by_gpus:
        return sum(added[name] for name in own) / terms.gpus
    shares = node_shares(terms.gpus * any(added.values()), dict.fromkeys(terms.namespaces, 0) | dict(added))
    before = len(terms.namespaces.intersection(own)) / max(1, len(terms.namespaces))
    return sum(shares[name] for name in own) - before

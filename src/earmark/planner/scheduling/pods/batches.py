"""Packs pods in rounds, which honour preferences and then relax them, and choose again where a domain is too small."""

import itertools

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.pod_needs import PodNeeds
from earmark.planner.scheduling.pods.census import Domain
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.domains import Findings
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.packer import Packer
from earmark.planner.scheduling.pods.rounds import NewNodes, Preferences, Round
from earmark.planner.scheduling.pods.topology import Rule

_PREFERRING_ROUNDS = 3
_PATIENT_ATTEMPTS = 8
"""After so many attempts at a round, a cell that is given more pods than it takes is given none in the next."""


def pack(
    cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes, preferences: Preferences = Preferences.AFTER_PAID_ROOM
) -> list[Pod]:
    """Place pods, the highest priority first, and return those that are left."""
    left: list[Pod] = []
    priorities = _priorities(cluster, {pod.needs for pod in pods})
    by_priority = sorted(pods, key=lambda pod: -priorities[pod.needs])
    for _, batch in itertools.groupby(by_priority, key=lambda pod: priorities[pod.needs]):
        left += _pack_batch(cluster, list(batch), new_nodes, preferences)
    return sorted(left, key=lambda pod: pod.key)


def _priorities(cluster: ClusterNodes, kinds: set[PodNeeds]) -> dict[PodNeeds, int]:
    """Return the priority at which to place each kind. Pods that require one another go together, at their highest."""
    priorities = {needs: needs.priority for needs in kinds}
    related = _related_by_affinity(cluster, kinds)
    while uneven := [group for group in related if len(set(map(priorities.get, group))) > 1]:
        for group in uneven:
            priorities |= dict.fromkeys(group, max(map(priorities.__getitem__, group)))
    return priorities


def _related_by_affinity(cluster: ClusterNodes, kinds: set[PodNeeds]) -> list[list[PodNeeds]]:
    """Return, for each required affinity among these kinds, those that hold it and those that it matches."""
    related: dict[Rule, list[PodNeeds]] = {}
    for needs in kinds:
        for rule in cluster.selectors.of(needs).held:
            if rule.is_affinity and rule.is_required:
                related.setdefault(rule, []).append(needs)
    for needs in kinds if related else ():
        for rule in cluster.selectors.of(needs).matched:
            related.get(rule, []).append(needs)
    return list(related.values())


def _pack_batch(cluster: ClusterNodes, pods: list[Pod], new_nodes: NewNodes, preferences: Preferences) -> list[Pod]:
    is_pending = not any(pod.node_name for pod in pods)
    first = Round(new_nodes, counts_hosts=is_pending and new_nodes is NewNodes.NONE)
    if preferences is Preferences.IGNORED or not _has_preferences(cluster, pods):
        pods = _pack_round(cluster, pods, first)
    else:
        if preferences is Preferences.AFTER_PAID_ROOM and new_nodes is not NewNodes.NONE:
            pods = _use_paid_room(cluster, pods)
        pods = _pack_relaxing(cluster, pods, first)
    if new_nodes is NewNodes.AT_MOST_ONE:
        return pods
    # What has been placed may be what a pod's affinity or spread was waiting for.
    later = [first._replace(bundles=False)] if _holds(cluster, pods, affinity_only=True) else []
    later += [Round(NewNodes.NONE, bundles=False, counts_hosts=True)] if is_pending else []
    for round_ in later:
        left_before = len(pods) + 1
        while len(pods) < left_before and _holds(cluster, pods, affinity_only=False):
            left_before, pods = len(pods), _pack_round(cluster, pods, round_)
    return pods


def _use_paid_room(cluster: ClusterNodes, pods: list[Pod]) -> list[Pod]:
    """Fill open nodes and free slots, against the pods' preferences if need be, and return the pods that are left.

    A slot could take a pod and have no room for those that require it. So these wait, if nodes can be rented for all.
    """
    supply, kinds = cluster.state.supply, {pod.needs for pod in pods}
    index = offering_index_for(supply, cluster.cluster, kinds)
    waiting = {
        needs
        for related in _related_by_affinity(cluster, kinds)
        if all(index.allowed(needs) & ~supply.reserved for needs in related)
        for needs in related
    }
    left = _pack_relaxing(cluster, [pod for pod in pods if pod.needs not in waiting], Round(NewNodes.FREE))
    return sorted(left + [pod for pod in pods if pod.needs in waiting], key=lambda pod: pod.key)


def _has_preferences(cluster: ClusterNodes, pods: list[Pod]) -> bool:
    return any(map(cluster.selectors.has_preferences, {pod.needs for pod in pods}))


def _holds(cluster: ClusterNodes, pods: list[Pod], *, affinity_only: bool) -> bool:
    """Return whether any of the pods has required affinity, or else a required spread."""
    rules = (rule for needs in {pod.needs for pod in pods} for rule in cluster.selectors.of(needs).held)
    return any(rule.is_required and (rule.is_affinity or (rule.skew and not affinity_only)) for rule in rules)


def _pack_relaxing(cluster: ClusterNodes, pods: list[Pod], round_: Round) -> list[Pod]:
    """Pack by the pods' preferences, again by their next best as room runs out, and then without them."""
    for _ in range(_PREFERRING_ROUNDS):
        left_before, pods = len(pods), _pack_round(cluster, pods, round_._replace(honours_preferences=True))
        if not _has_preferences(cluster, pods):
            return pods
        if len(pods) == left_before:
            break
    return _pack_round(cluster, pods, round_)


def _pack_round(cluster: ClusterNodes, pods: list[Pod], round_: Round) -> list[Pod]:
    """Pack pods, and return those that are left.

    A new domain with little room, such as a small reservation, holds a spread back in all the others. So if pods are
    left, the round is tried without such domains too.
    """
    state, mark, findings = cluster.state, cluster.state.mark(), Findings()
    left = _pack_validly(cluster, pods, round_, findings)
    is_held_back = left and any(findings.capacity.values()) and _holds(cluster, left, affinity_only=False)
    if not (is_held_back and round_.new_nodes is NewNodes.CHEAPEST):
        return left
    changes = state.undo(mark)
    fewer_domains = Findings(dict.fromkeys(findings.capacity, 0))
    if len(left_then := _pack_validly(cluster, pods, round_, fewer_domains)) < len(left):
        return left_then
    state.undo(mark)
    state.redo(changes)
    return left


def _pack_validly(cluster: ClusterNodes, pods: list[Pod], round_: Round, findings: Findings) -> list[Pod]:
    """Pack until every pod that was given a domain has a node there, since the others' domains rely on that."""
    state, mark = cluster.state, cluster.state.mark()
    for attempt in itertools.count(1):
        nodes = cluster.open_nodes()
        if not pods or not (nodes or cluster.may_add(round_.new_nodes)):
            break
        packer = Packer(cluster, pods, nodes, round_, findings)
        skews = {rule: cluster.census().excess_skew(rule) for rule in packer.chooser.unchecked}
        packer.run()
        is_skewed = any(cluster.census().excess_skew(rule) > before for rule, before in skews.items())
        short = {pin: given - len(kind.pods) for kind, (pin, given) in packer.chooser.pins.items() if kind.pods}
        uncounted = _uncounted_domains(cluster, packer.chooser.assumed)
        if not (short or uncounted or is_skewed):
            return packer.left
        state.undo(mark)
        if short and round_.new_nodes is NewNodes.AT_MOST_ONE:
            break
        findings.bundles_take_turns &= bool(short) or not is_skewed
        findings.capacity |= short if attempt < _PATIENT_ATTEMPTS else dict.fromkeys(short, 0)
        for rule, domains in uncounted.items():
            findings.domains.setdefault(rule, set()).update(domains)
    return pods


def _uncounted_domains(cluster: ClusterNodes, assumed: dict[Rule, set[Domain]]) -> dict[Rule, set[Domain]]:
    """Return the domains that have got their first node, for the spreads that did not expect it and are now skewed."""
    if not assumed:
        return {}
    census = cluster.census()
    return {
        rule: domains
        for rule, counted in assumed.items()
        if (domains := census.domains(rule) - counted) and census.excess_skew(rule)
    }

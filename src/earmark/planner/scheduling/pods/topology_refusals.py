"""Says which rule of affinity, anti-affinity or spread keeps a pod from getting a node."""

from earmark.api import labels
from earmark.api.reasons import Problem
from earmark.planner.demand.pod_needs import PodNeeds, unsupported_feature
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.scheduling.pods.cluster_nodes import ClusterNodes
from earmark.planner.scheduling.pods.offering_index import OfferingIndex
from earmark.planner.scheduling.pods.topology import Rule
from earmark.planner.supply.filters import Refused

_UNREAD_NAMESPACE = unsupported_feature(
    "a namespaceSelector without the Namespaces' labels. Add the Namespaces to the input, or let Earmark list them"
)


def undecided_selector(cluster: ClusterNodes, needs: PodNeeds) -> Problem | None:
    """Return a problem if it is not known which pods one of a pod's required rules selects."""
    is_undecided = needs.limits and any(rule in cluster.undecided_rules for rule in cluster.selectors.of(needs).held)
    return _UNREAD_NAMESPACE if is_undecided else None


def topology_refusals(cluster: ClusterNodes, needs: PodNeeds, index: OfferingIndex) -> Refused:
    """Yield the reasons against the offerings that could otherwise take such a pod. None names another pod."""
    held, matched, _ = cluster.selectors.of(needs)
    counts = cluster.census().counts if held or matched else {}
    rules = [rule for rule in held if rule.is_required]
    rules += [rule for rule in matched if rule.is_required and rule.is_anti_affinity and counts[rule].holders]
    wide = [rule for rule in rules if not rule.is_on_host]
    for rule in wide:
        lacking = index.filter.label_index.by_value(rule.key).get(None, 0)
        if rule.is_zonal:
            yield lacking, Refusal(Reason.ZONE_UNKNOWN, "the pool lists no zones")
        elif not rule.is_anti_affinity or cluster.is_set_at_launch(rule):
            yield lacking, Refusal(Reason.TOPOLOGY_LABEL_MISSING, f"{rule.key}; a pool's labels can add it")
    without_daemons = index.everything & ~cluster.selectors.with_required_daemons(needs)
    yield without_daemons, Refusal(Reason.POD_AFFINITY_NOT_MET, "the DaemonSet that it requires does not run there")
    for rule in rules:
        if rule.is_affinity:
            yield from _affinity_refusals(cluster, rule, rule in matched, index)
    keys = sorted({rule.key for rule in wide if not rule.is_affinity})
    if keys and keys != [labels.ZONE]:
        yield cluster.state.growable, Refusal(Reason.DOMAIN_RULED_OUT, f"over {', '.join(keys)}")
    yield cluster.state.growable, Refusal(Reason.ZONE_RULED_OUT)


def _affinity_refusals(cluster: ClusterNodes, rule: Rule, matches_itself: bool, index: OfferingIndex) -> Refused:
    domains = cluster.census().counts[rule].matches.keys() - {None}
    if not domains:
        if not matches_itself:
            detail = "no pod that it requires runs or has a node; a model's pods are not counted"
            yield index.everything, Refusal(Reason.POD_AFFINITY_NOT_MET, detail)
    elif rule.is_on_host:
        detail = "it must join a pod on a node that cannot take it, so no new node would help"
        yield index.everything, Refusal(Reason.POD_AFFINITY_NOT_MET, detail)
    else:
        by_value = index.filter.label_index.by_value(rule.key)
        elsewhere = sum(mask for value, mask in by_value.items() if value not in domains)
        yield elsewhere, Refusal(Reason.POD_AFFINITY_NOT_MET, f"no pod that it requires has the same {rule.key}")

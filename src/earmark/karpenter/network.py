"""The subnets and security groups of EC2NodeClasses, as those of the one cluster."""

from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.inference_cluster import EksCluster
from earmark.karpenter.fields import Field, Outcome, why_refused

_MAX_SUBNETS = 32
_MAX_SECURITY_GROUPS = 4
_LIST_THEM = "Import what kubectl get prints, or list them in cluster.eks."


class Selection(NamedTuple):
    """Selector terms, and the ids that they select. There are none if those are not known."""

    terms: Field
    ids: list[str]


class Network(NamedTuple):
    """Where one EC2NodeClass puts its nodes."""

    subnets: Selection
    security_groups: Selection


def network_of(node_class: Field) -> Network:
    """Read an EC2NodeClass's subnets and security groups. Raises MalformedError."""
    spec, status = node_class["spec"], node_class["status"]
    return Network(
        _selection(spec["subnetSelectorTerms"], status["subnets"], "subnetIds"),
        _selection(spec["securityGroupSelectorTerms"], status["securityGroups"], "securityGroupIds"),
    )


def _selection(terms: Field, resolved: Field, field: str) -> Selection:
    terms.settle_items("id", "name", "tags")
    ids = [item["id"].required_text() for item in resolved.items()]
    by_id = [term["id"].text() for term in terms.items()]
    # The spec is newer than the status, if they differ.
    ids = by_id if by_id and all(by_id) else ids
    for found in ids:
        if why := why_refused(EksCluster, {"region": "any", "name": "any", field: [found]}):
            terms.drop(f"{found[:63]} is not a valid id ({why})", f"List them in cluster.eks.{field}")
            return Selection(terms, [])
    if not ids:
        terms.drop("Earmark takes ids, and only the status says which these select", _LIST_THEM + field)
    elif not all(by_id):
        why = "Earmark takes ids, so it keeps to those that are selected now"
        terms.note(Outcome.APPROXIMATE, why, f"Add later ones to cluster.eks.{field}")
    return Selection(terms, sorted(set(ids)))


def shared_network(networks: list[Network]) -> Json:
    """Return the fields of `cluster.eks`: every class's subnets, and only the security groups that all have."""
    subnets = [network.subnets for network in networks if network.subnets.ids]
    all_subnets = sorted({subnet for selection in subnets for subnet in selection.ids})[:_MAX_SUBNETS]
    for selection in subnets:
        if selection.ids != all_subnets:
            why = f"all pools share one list of up to {_MAX_SUBNETS} subnets, so nodes may start in others than these"
            selection.terms.note(Outcome.APPROXIMATE, why, "Check cluster.eks.subnetIds")
    groups = [network.security_groups for network in networks if network.security_groups.ids]
    common = sorted(set.intersection(*(set(selection.ids) for selection in groups))) if groups else []
    common = common[:_MAX_SECURITY_GROUPS]
    for selection in groups:
        if lost := [group for group in selection.ids if group not in common]:
            why = f"all pools share up to {_MAX_SECURITY_GROUPS} security groups, so nodes do not get {', '.join(lost)}"
            selection.terms.drop(why, "Add any that every node may have to cluster.eks.securityGroupIds")
    if groups:
        why = "Earmark's nodes get the EKS cluster's own security group as well"
        groups[0].terms.note(Outcome.CAUTION, why, "Check that its rules suit them")
    return {name: ids for name, ids in (("subnetIds", all_subnets), ("securityGroupIds", common)) if ids}

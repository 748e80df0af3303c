"""One NodePool, with its EC2NodeClass, as a pool."""

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_pool import NodePool, Taint
from earmark.karpenter import requirements
from earmark.karpenter.fields import Field, Outcome, why_pool_refuses, why_refused
from earmark.karpenter.limits import node_counts
from earmark.karpenter.node_class import NodeClass, kubelet_of

_DEFAULT_LIFETIME = "720h"
_KARPENTERS_TAINTS = ("karpenter.sh/unregistered", "karpenter.sh/disrupted", "karpenter.sh/disruption")


def pool_of(source: Field, name: str, node_class: NodeClass | None, *, runs_spot: bool) -> Json | None:
    """Return the pool for a NodePool, or None if Earmark can run no such nodes. Raises MalformedError."""
    spec = source["spec"]
    template, stated = spec["template"]["spec"], spec["template"]["spec"]["requirements"]
    needs, own_labels = requirements.needs_and_labels(spec["template"])
    is_windows = node_class is not None and node_class.image.family.startswith("windows")
    if is_windows or not requirements.allows(needs, labels.OS, "linux"):
        source.drop("Earmark launches only Linux nodes", "Leave this NodePool to Karpenter")
        return None
    if not requirements.allows(needs, labels.TENANCY, "default"):
        source.drop("Earmark does not rent dedicated instances", "Leave this NodePool to Karpenter")
        return None
    image, needs_of_image = node_class.image.for_pool(needs) if node_class else ({}, [])
    needs += needs_of_image
    zones = requirements.zones(needs, stated, node_class.zones if node_class else [])
    if not zones:
        why = "the input does not say in which zones it has subnets, so the pool starts in one and cannot spread pods"
        stated.note(Outcome.APPROXIMATE, why, "Import what kubectl get prints, or list them in zones")
    taints = _taints(template["taints"], [])
    pool = {
        "name": name,
        "requirements": requirements.pool_requirements(needs, has_zones=bool(zones)),
        "zones": zones,
        **_capacity(requirements.capacity_types(needs, stated, runs_spot=runs_spot), stated, node_class),
        **node_counts(source, needs),
        "labels": own_labels,
        "taints": taints,
        "startupTaints": _taints(template["startupTaints"], taints),
        "expireAfter": _lifetime(template["expireAfter"] or spec["disruption"]["expireAfter"]),
        **image,
        **(node_class.settings if node_class else {}),
    }
    if template["kubelet"]:  # Where v1beta1 has it.
        pool["kubelet"] = kubelet_of(template["kubelet"])
    _name_what_pools_lack(spec)
    pool = {key: value for key, value in pool.items() if value not in (None, [], {})}
    if refusal := why_refused(NodePool, pool):
        raise spec.malformed(f"Earmark would refuse its pool ({refusal})")
    return pool


def _name_what_pools_lack(spec: Field) -> None:
    spec["weight"].drop(
        "pools have no order: reserved capacity comes first, and then the cheapest node of any pool that fits",
        "Steer with a NodeOverlay's price, or with taints",
    )
    spec["template"]["spec"]["terminationGracePeriod"].drop(
        "Earmark does not force a drain, so a disruption budget or do-not-disrupt can hold a node past its expiry",
        "Watch the NodeGroups for DrainBlocked",
    )
    for key, annotation in spec["template"]["metadata"]["annotations"].entries().items():
        if key in ("karpenter.sh/do-not-disrupt", "karpenter.sh/do-not-consolidate"):
            why = "a pool puts no annotations on its nodes, so Earmark may disrupt them"
            annotation.drop(why, 'Annotate the pods, or add the budget nodes: "0" to the cluster')
        else:
            annotation.drop("a pool puts no annotations on its nodes", "Use a label, if what reads it can")


def _capacity(allowed: list[str], stated: Field, node_class: NodeClass | None) -> Json:
    """Return a pool's capacity types and its reservations, which are only those that Karpenter could use too."""
    if node_class and node_class.reservation_terms:
        terms = node_class.source["spec"]["capacityReservationSelectorTerms"]
        if "reserved" not in allowed:
            why = f"{labels.CAPACITY_TYPE} does not allow reserved, so the EC2NodeClass's reservations are not selected"
            stated.note(Outcome.CAUTION, why, "Add reserved to capacityTypes, and add reservationSelectorTerms")
            return {"capacityTypes": allowed}
        terms.note(
            Outcome.CAUTION,
            "Karpenter and Earmark now select the same reservations, and can race for a free slot",
            "Give each reservation to one of them, by removing it from the other's terms",
        )
        return {"capacityTypes": allowed, "reservationSelectorTerms": node_class.reservation_terms}
    if rented := [name for name in allowed if name != "reserved"]:
        if rented != allowed and any(item["key"].value == labels.CAPACITY_TYPE for item in stated.items()):
            why = "it allows reserved capacity, and the input selects no reservation for it, so the pool only rents"
            stated.note(Outcome.APPROXIMATE, why, "Add reserved to capacityTypes, and add reservationSelectorTerms")
        return {"capacityTypes": rented}
    why = f"the input selects no reservation for it, so the pool takes those with the tag {labels.DISCOVERY_TAG}"
    stated.note(Outcome.APPROXIMATE, f"{why}: CLUSTER/CapacityReservation", "Add reservationSelectorTerms")
    return {"capacityTypes": allowed}


def _taints(stated: Field, lasting: list[Json]) -> list[Json]:
    """Return a list's taints. Those with the key and effect of a `lasting` one are left out."""
    taints: dict[tuple[str, str], Json] = {}
    for item in stated.items():
        key, value, effect = item["key"].required_text(), item["value"].text(), item["effect"].required_text()
        taint = {"key": key} | ({"value": value} if value else {}) | {"effect": effect}
        if effect == "PreferNoSchedule":
            item.drop("a pool's taints are NoSchedule or NoExecute, so any pod may use its nodes", "Use NoSchedule")
        elif key in _KARPENTERS_TAINTS:
            item.drop("only Karpenter removes this taint, and only from its own nodes", "Nothing to do")
        elif why := why_refused(Taint, taint):
            raise item.malformed(why)
        elif any((key, effect) == (other["key"], other["effect"]) for other in (*lasting, *taints.values())):
            item.drop("a node has one taint of each key and effect, and an earlier one has these", "Nothing to do")
        else:
            taints[key, effect] = taint
    return list(taints.values())


def _lifetime(stated: Field) -> str:
    lifetime = stated.text() or _DEFAULT_LIFETIME
    if why := why_pool_refuses(expireAfter=lifetime):
        raise stated.malformed(why)
    return lifetime

"""A NodePool's requirements and labels, as a pool's requirements, labels, zones and capacity types."""

from collections.abc import Collection
from typing import NamedTuple, get_args

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_pool import CapacityType, Requirement
from earmark.api.platform_labels import CSI_ZONES, DEPRECATED_KEYS
from earmark.karpenter.fields import Field, Outcome, why_pool_refuses, why_refused
from earmark.matching.requirements import meets

NODE_CLASS = "karpenter.k8s.aws/ec2nodeclass"

_MAX_EKS_KEY = 63
_AUTO_MODE_FACT = "eks.amazonaws.com/instance-"
_SPELLINGS = {
    **{older: key for key, older in DEPRECATED_KEYS.items()},
    CSI_ZONES[labels.EKS_NODE_GROUP]: labels.ZONE,
}
"""Karpenter reads each of these keys as another."""
_FACTS = (
    *("category", "generation", "family", "size", "cpu", "cpu-manufacturer", "cpu-sustained-clock-speed-mhz", "memory"),
    *("hypervisor", "encryption-in-transit-supported", "ebs-bandwidth", "network-bandwidth", "local-nvme"),
    *("gpu-name", "gpu-manufacturer", "gpu-count", "gpu-memory", "capability-flex", "tenancy"),
    *("accelerator-name", "accelerator-manufacturer", "accelerator-count"),
)
_KNOWN = {
    *(labels.INSTANCE_FACT + fact for fact in _FACTS),
    *(labels.ARCH, labels.OS, labels.INSTANCE_TYPE, labels.REGION, labels.ZONE, labels.ZONE_ID),
    *(labels.CAPACITY_TYPE, labels.RESERVATION_ID, labels.RESERVATION_TYPE, labels.RESERVATION_INTERRUPTIBLE),
}
"""The labels that come from a node's machine and place."""


class Need(NamedTuple):
    """One requirement, with the field that states it."""

    key: str
    operator: str
    values: list[str]
    source: Field

    def allows(self, value: str | None) -> bool:
        return meets(value, self.operator, self.values)

    def dump(self) -> Json:
        return {"key": self.key, "operator": self.operator} | ({"values": self.values} if self.values else {})


def read_needs(requirements: Field) -> list[Need]:
    """Return a list of requirements, without those that allow anything. Raises MalformedError."""
    needs = []
    for item in requirements.items():
        values = [value.text() for value in item["values"].items()]
        need = Need(_spelt(item["key"].required_text()), item["operator"].required_text(), values, item)
        item["minValues"].drop(
            "Earmark does not keep a least number of choices open: it takes the cheapest, and another if that is short",
            "Nothing to do unless you rely on a mix of types",
        )
        if need.operator == "NotIn" and not values:
            continue
        if why := why_refused(Requirement, need.dump()):
            raise item.malformed(why)
        needs.append(need)
    return needs


def _spelt(key: str) -> str:
    if key.startswith(_AUTO_MODE_FACT):
        return labels.INSTANCE_FACT + key.removeprefix(_AUTO_MODE_FACT)
    return _SPELLINGS.get(key, key)


def allows(needs: list[Need], key: str, value: str | None) -> bool:
    """Return whether every requirement on a label allows this value."""
    return all(need.allows(value) for need in needs if need.key == key)


def listed(needs: list[Need], key: str) -> list[str] | None:
    """Return the values that a label may have, or None if no requirement lists them."""
    first = next((need for need in needs if (need.key, need.operator) == (key, "In")), None)
    return first and [value for value in dict.fromkeys(first.values) if allows(needs, key, value)]


def needs_and_labels(template: Field) -> tuple[list[Need], dict[str, str]]:
    """Return what a NodePool's template requires of machines, and the labels of its own that it gives to nodes.

    To Karpenter the two are one: a label is a requirement with one value, and a requirement on a key that no
    machine has is a label.
    """
    stated = template["metadata"]["labels"].entries()
    needs = [Need(_spelt(key), "In", [value.text()], value) for key, value in stated.items()]
    needs += read_needs(template["spec"]["requirements"])
    own: dict[str, str] = {}
    for need in needs:
        if need.key not in _KNOWN and need.key not in own:
            own |= _own_label(need, listed(needs, need.key), own)
    return [need for need in needs if need.key in _KNOWN], own


def _own_label(need: Need, values: list[str] | None, others: dict[str, str]) -> dict[str, str]:
    key, source = need.key, need.source
    if key in (NODE_CLASS, labels.NODE_POOL):
        source.drop(f"Karpenter tells its own nodes by {key}", "Select the pool by modelplane.ai/pool")
    elif key.startswith("karpenter.k8s.aws/"):
        source.drop(
            f"Earmark does not know {key}, so the pool allows machines that the NodePool does not",
            f"List the types that you want under {labels.INSTANCE_TYPE}",
        )
    elif values is None and need.operator != "DoesNotExist":
        source.drop(
            f"Karpenter sets {key} to what each pod asks for, and a pool's labels are fixed",
            "Copy the pool for each value, and put the value in its labels",
        )
    elif values == []:
        raise source.malformed(f"no value of {key} meets all of its requirements")
    elif values:
        label = {key: values[0]}
        if why := why_pool_refuses(labels=others | label):
            source.drop(why, "Pods that select it need another label")
        elif len(key) > _MAX_EKS_KEY or not values[0]:
            source.drop("EKS takes no empty value, and no key over 63 characters", "Give the pool another label")
        else:
            if len(values) > 1:
                why = f"a pool's labels are fixed, so its nodes all get {key}={values[0]}"
                source.note(Outcome.APPROXIMATE, why, "Copy the pool for each other value")
            return label
    return {}


def capacity_types(needs: list[Need], requirements: Field, *, runs_spot: bool) -> list[str]:
    """Return the capacity types that a NodePool allows. If it does not say, spot counts only if it runs some."""
    if any(need.key == labels.CAPACITY_TYPE for need in needs):
        allowed = [name for name in get_args(CapacityType) if allows(needs, labels.CAPACITY_TYPE, name)]
        if not allowed:
            raise requirements.malformed(f"{labels.CAPACITY_TYPE} must allow reserved, on-demand or spot")
        return allowed
    why = f"with no requirement on {labels.CAPACITY_TYPE}, Karpenter may launch spot nodes"
    if runs_spot:
        requirements.note(Outcome.GUESSED, f"{why}, as it has here, so the pool may too", "Check capacityTypes")
        return ["reserved", "on-demand", "spot"]
    requirements.note(Outcome.APPROXIMATE, f"{why}, and the pool does not", "Add spot to capacityTypes to allow them")
    return ["reserved", "on-demand"]


def zones(needs: list[Need], requirements: Field, subnet_zones: Collection[tuple[str, str]]) -> list[str]:
    """Return the zones that a NodePool can use, or none if they are not known. A subnet gives a name and an id."""
    names = [name for name, _ in subnet_zones] or listed(needs, labels.ZONE) or []
    ids = dict(subnet_zones)
    allowed = [name for name in dict.fromkeys(names) if allows(needs, labels.ZONE, name)]
    if ids and all(ids.values()):
        allowed = [name for name in allowed if allows(needs, labels.ZONE_ID, ids[name])]
    else:
        for need in needs:
            if need.key == labels.ZONE_ID:
                need.source.drop(
                    "only the EC2NodeClass's status says which zone has which id, so the pool is not held to these",
                    "Import what kubectl get prints, or list the zones' names in zones",
                )
    if not allowed and (names or listed(needs, labels.ZONE) is not None):
        raise requirements.malformed("no zone both meets them and has a subnet of the EC2NodeClass")
    for need in needs if not allowed else ():
        if need.key == labels.ZONE and need.operator != "Exists":
            why = "the region's zones are not in the input, and a pool without zones may start in one that is ruled out"
            need.source.note(Outcome.APPROXIMATE, why, "List the zones to use in zones")
    return sorted(allowed)


def pool_requirements(needs: list[Need], *, has_zones: bool) -> list[Json]:
    """Return the requirements that a pool's other fields do not already state. A pool needs at least one."""
    stated_elsewhere = {labels.CAPACITY_TYPE, labels.ZONE_ID, *([labels.ZONE] if has_zones else [])}
    kept = [need.dump() for need in needs if need.key not in stated_elsewhere]
    return kept or [{"key": labels.OS, "operator": "In", "values": ["linux"]}]

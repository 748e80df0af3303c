"""The labels and taints of a node group's nodes."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.base import Json, ObjectMeta
from earmark.api.inference_class import InferenceClass, InferenceClassSpec, Provisioning
from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.api.node_marks import pool_labels, reservation_labels, short_id, with_accelerator_taint
from earmark.api.providers import PROVIDERS


def plain_class(group: NodeGroup, provider: str) -> InferenceClass:
    """Stands in for the class of a group that has none: its machine, and no device to claim."""
    facts = group.spec.type_labels
    machine: Json = {PROVIDERS[provider].instance_type_field: group.spec.instance_type}
    if kind := facts.get(labels.GKE_ACCELERATOR):
        machine["accelerator"] = {"type": kind, "count": int(facts.get(f"{labels.INSTANCE_FACT}gpu-count", 1))}
    provisioning = parse(Provisioning, {"provider": provider, provider.lower(): machine})
    spec = InferenceClassSpec.model_construct(devices=[], provisioning=provisioning)
    return InferenceClass.model_construct(api_version="", kind="", metadata=ObjectMeta(name=group.name), spec=spec)


def node_labels(group: NodeGroup, of_class: InferenceClass, *, block: bool = False) -> dict[str, str]:
    """What the cloud is asked to put on them. It adds region, zone and instance type by itself."""
    spec = group.spec
    marks = pool_labels(spec.pool_name, spec.capacity_type, of_class.spec.devices) | {labels.NODE_GROUP: group.name}
    if spec.fabric:
        marks[labels.FABRIC] = spec.fabric
    if spec.reservation:
        marks |= reservation_labels(spec.reservation.id, block=block, reclaimed=bool(spec.reservation.reclaimed))
    return spec.labels | marks


def running_labels(group: NodeGroup, sits_in: str | None, present: Mapping[str, str]) -> dict[str, str | None]:
    """For a machine that runs, which can slip into an open reservation or outlive its own. None removes a label."""
    block, reclaimed = present.get(labels.RESERVATION_TYPE) == "capacity-block", labels.RECLAIMED in present
    facts = {key: value for key, value in group.spec.type_labels.items() if key not in present}
    inside = reservation_labels(sits_in, block=block, reclaimed=reclaimed) if sits_in else {}
    capacity_type = {labels.CAPACITY_TYPE: "reserved" if sits_in else group.spec.rented_as}
    return {**dict.fromkeys(labels.OF_RESERVATION), **facts, **inside, **capacity_type}


def restriction(group: NodeGroup) -> Json | None:
    """The taint of a reservation that has an access list."""
    if not (group.spec.restricted and group.spec.reservation):
        return None
    return {"key": labels.RESTRICTED, "value": short_id(group.spec.reservation.id), "effect": "NoSchedule"}


def node_taints(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    taints = [each.dump() for each in with_accelerator_taint(group.spec.taints, of_class.spec.devices)]
    return [*taints, *filter(None, [restriction(group)])]

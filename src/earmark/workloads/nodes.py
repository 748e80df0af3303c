"""The labels and taints of a node group's nodes."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.base import Json, ObjectMeta
from earmark.api.inference_class import InferenceClass, InferenceClassSpec, Provisioning
from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.api.node_marks import pool_labels, reservation_labels, short_id, with_accelerator_taint
from earmark.api.platform_labels import CSI_ZONES
from earmark.api.providers import PROVIDERS


def plain_class(group: NodeGroup, provider: str) -> InferenceClass:
    """Return a stand-in for the class of a group that has none. It has the group's machine, and no devices."""
    type_labels = group.spec.type_labels
    machine: Json = {PROVIDERS[provider].instance_type_field: group.spec.instance_type}
    if accelerator := type_labels.get(labels.GKE_ACCELERATOR):
        machine["accelerator"] = {
            "type": accelerator,
            "count": int(type_labels.get(f"{labels.INSTANCE_FACT}gpu-count", 1)),
        }
    provisioning = parse(Provisioning, {"provider": provider, provider.lower(): machine})
    spec = InferenceClassSpec.model_construct(devices=[], provisioning=provisioning)
    return InferenceClass.model_construct(api_version="", kind="", metadata=ObjectMeta(name=group.name), spec=spec)


def node_labels(group: NodeGroup, of_class: InferenceClass, *, block: bool = False) -> dict[str, str]:
    """Return the labels that the cloud is asked to put on the nodes. It adds region, zone and type by itself."""
    spec = group.spec
    added = pool_labels(spec.pool_name, spec.capacity_type, of_class.spec.devices) | {labels.NODE_GROUP: group.name}
    if group.revision:
        added[labels.NODE_REVISION] = group.revision
    if spec.fabric:
        added[labels.FABRIC] = spec.fabric
    if spec.reservation:
        added |= reservation_labels(spec.reservation.id, block=block, reclaimed=bool(spec.reservation.reclaimed))
    return spec.labels | added


def running_labels(group: NodeGroup, sits_in: str | None, present: Mapping[str, str]) -> dict[str, str | None]:
    """Return the patch of a running node's labels, in which None removes a label.

    A machine can slip into an open reservation or outlive its own, so `sits_in` names the one that it is in now.
    """
    patch: dict[str, str | None] = dict.fromkeys(labels.OF_RESERVATION)
    patch |= {key: value for key, value in group.spec.type_labels.items() if key not in present}
    patch[labels.DEVICE_PLUGIN] = group.spec.type_labels.get(labels.DEVICE_PLUGIN)
    # The planner expects these, and a disk driver that is missing or does not tolerate the node would never add them.
    patch |= {key: present[labels.ZONE] for mark, key in CSI_ZONES.items() if {mark, labels.ZONE} <= present.keys()}
    if sits_in:
        is_block = present.get(labels.RESERVATION_TYPE) == "capacity-block"
        patch |= reservation_labels(sits_in, block=is_block, reclaimed=labels.RECLAIMED in present)
    patch[labels.CAPACITY_TYPE] = "reserved" if sits_in else group.spec.rented_as
    return patch


def restriction(group: NodeGroup) -> Json | None:
    """Return the taint of a group whose reservation has an access list, or None for any other group."""
    if not (group.spec.restricted and group.spec.reservation):
        return None
    return {"key": labels.RESTRICTED, "value": short_id(group.spec.reservation.id), "effect": "NoSchedule"}


def node_taints(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    """Return the taints that the cloud is asked to put on the nodes."""
    taints = [taint.dump() for taint in with_accelerator_taint(group.spec.taints, of_class.spec.devices)]
    if restricted := restriction(group):
        taints.append(restricted)
    return taints

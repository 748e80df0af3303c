"""What is asked of GKE for one NodeGroup."""

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_class import InferenceClass
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError
from earmark.inventory.compute_engine import cpu_platform_of, last
from earmark.workloads.nodes import node_labels, node_taints

_EFFECTS = {"NoSchedule": "NO_SCHEDULE", "NoExecute": "NO_EXECUTE"}
_MAX_LABEL_CHARACTERS = 1024
_GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NO_SCHEDULE"}
"""GKE adds it by itself, with this value."""


def node_config(machine_type: str, tags: dict[str, str]) -> Json:
    return {
        "machineType": machine_type,
        "oauthScopes": ["https://www.googleapis.com/auth/cloud-platform"],
        "resourceLabels": tags,
    }


def labels_of(group: NodeGroup, of_class: InferenceClass) -> dict[str, str]:
    marks = node_labels(group, of_class)
    if labels.NVIDIA_PRESENT in marks:
        marks["cloud.google.com/gke-nvidia-gpu-dra-driver"] = "true"
    if (size := sum(len(key) + len(value) for key, value in marks.items())) > _MAX_LABEL_CHARACTERS:
        raise CloudError(
            "Refused", f"the pool's labels come to {size} characters, and GKE takes {_MAX_LABEL_CHARACTERS}"
        )
    return marks


def taints_of(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    taints = [each | {"effect": _EFFECTS[each["effect"]]} for each in node_taints(group, of_class)]
    return [_GPU_TAINT if each == _GPU_TAINT | {"value": "true"} else each for each in taints]


def _affinity(group: NodeGroup, reservation: Json | None) -> Json:
    spec = group.spec
    if not (reservation and spec.reservation):
        may_consume = spec.capacity_type == "on-demand" and spec.open_reservations == "Consume"
        return {"consumeReservationType": "ANY_RESERVATION" if may_consume else "NO_RESERVATION"}
    if not reservation.get("specificReservationRequired"):  # An automatic reservation cannot be named.
        return {"consumeReservationType": "ANY_RESERVATION_THEN_FAIL"}
    *owner, _, name = spec.reservation.id.split("/")
    return {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [f"projects/{owner[0]}/reservations/{name}" if owner else name],
    }


def _reserved_shape(group: NodeGroup, reservation: Json, accelerators: list[tuple[str, int]]) -> Json:
    """A pool that differs from its reservation in anything is told only that the reservation is short of machines."""
    shape = reservation.get("specificReservation", {}).get("instanceProperties", {})
    machine = last(shape.get("machineType", ""))
    reserved = [
        (last(each["acceleratorType"]), each["acceleratorCount"]) for each in shape.get("guestAccelerators", [])
    ]
    if machine != group.spec.instance_type:
        raise CloudError(
            "Refused", f"the reservation is for {machine}, but the group is for {group.spec.instance_type}"
        )
    if reserved and reserved != accelerators:
        theirs, ours = (", ".join(f"{n} {kind}" for kind, n in each) or "no GPU" for each in (reserved, accelerators))
        raise CloudError("Refused", f"the reservation's machines have {theirs}, but the class has {ours}")
    config: Json = {}
    if cpu_platform := cpu_platform_of(shape.get("minCpuPlatform", "")):
        config["minCpuPlatform"] = cpu_platform
    if disks := shape.get("localSsds"):
        count = {"localSsdCount": len(disks)}
        config |= {"ephemeralStorageLocalSsdConfig": count} if disks[0].get("interface") == "NVME" else count
    return config


def node_pool(
    name: str, zone: str, group: NodeGroup, of_class: InferenceClass, reservation: Json | None, tags: dict[str, str]
) -> Json:
    """Empty at first, and with no autoscaling, which would fight the planner."""
    machine = of_class.spec.provisioning.gke if of_class.spec.provisioning else None
    assert machine
    accelerators = [(machine.accelerator.type, machine.accelerator.count)] if machine.accelerator else []
    driver = {"gpuDriverInstallationConfig": {"gpuDriverVersion": "DEFAULT"}}
    config = node_config(machine.machine_type, tags) | {
        "diskSizeGb": machine.disk_size_gb,
        "accelerators": [{"acceleratorType": kind, "acceleratorCount": str(n)} | driver for kind, n in accelerators],
        "reservationAffinity": _affinity(group, reservation),
        "spot": group.spec.capacity_type == "spot",
        "labels": labels_of(group, of_class),
        "taints": taints_of(group, of_class),
    }
    pool: Json = {"name": name, "locations": [zone], "initialNodeCount": 0, "config": config}
    if reservation:
        config |= _reserved_shape(group, reservation, accelerators)
        # By default an upgrade launches a spare node first, which a full reservation does not have.
        pool["upgradeSettings"] = {"strategy": "SURGE", "maxSurge": 0, "maxUnavailable": 1}
        for policy in reservation.get("resourcePolicies", {}).values():
            pool["placementPolicy"] = {"policyName": last(policy)}
    return pool


def change(found: Json, group: NodeGroup, of_class: InferenceClass) -> Json | None:
    """The next update that the pool needs. GKE takes one field at a time."""

    def as_set(taints: list[Json]) -> set[tuple[str, ...]]:
        return {(each["key"], each.get("value") or "", each["effect"]) for each in taints if each != _GPU_TAINT}

    marks, taints, config = labels_of(group, of_class), taints_of(group, of_class), found["config"]
    googles = {
        key: value for key, value in config.get("labels", {}).items() if "google.com/" in key or ".gke.io/" in key
    }
    if config.get("labels", {}) != googles | marks:
        return {"labels": {"labels": googles | marks}}
    return {"taints": {"taints": taints}} if as_set(config.get("taints", [])) != as_set(taints) else None

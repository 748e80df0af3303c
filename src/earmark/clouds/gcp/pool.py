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
"""GKE adds this taint to GPU nodes by itself, with this value."""


def node_config(machine_type: str, tags: dict[str, str]) -> Json:
    """Return the part of a NodeConfig that every pool of Earmark's has."""
    return {
        "machineType": machine_type,
        "oauthScopes": ["https://www.googleapis.com/auth/cloud-platform"],
        "resourceLabels": tags,
    }


def labels_of(group: NodeGroup, of_class: InferenceClass) -> dict[str, str]:
    """Return the labels of the group's nodes, or raise if they are more than GKE takes."""
    wanted = node_labels(group, of_class)
    if labels.NVIDIA_PRESENT in wanted:
        wanted["cloud.google.com/gke-nvidia-gpu-dra-driver"] = "true"
    if (size := sum(len(key) + len(value) for key, value in wanted.items())) > _MAX_LABEL_CHARACTERS:
        raise CloudError(
            "Refused", f"the pool's labels come to {size} characters, and GKE takes {_MAX_LABEL_CHARACTERS}"
        )
    return wanted


def taints_of(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    """Return the taints of the group's nodes in GKE's spelling, with GKE's own GPU taint in place of ours."""
    taints = [taint | {"effect": _EFFECTS[taint["effect"]]} for taint in node_taints(group, of_class)]
    our_gpu_taint = _GPU_TAINT | {"value": "true"}
    return [_GPU_TAINT if taint == our_gpu_taint else taint for taint in taints]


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


def _gpus_text(accelerators: list[tuple[str, int]]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in accelerators) or "no GPU"


def _reserved_shape(group: NodeGroup, reservation: Json, accelerators: list[tuple[str, int]]) -> Json:
    """Return the NodeConfig fields that must be copied from the reservation, or raise if the group cannot match it.

    A pool that differs from its reservation in anything is told only that the reservation is short of machines.
    """
    shape = reservation.get("specificReservation", {}).get("instanceProperties", {})
    machine = last(shape.get("machineType", ""))
    reserved = [(last(gpu["acceleratorType"]), gpu["acceleratorCount"]) for gpu in shape.get("guestAccelerators", [])]
    if machine != group.spec.instance_type:
        raise CloudError(
            "Refused", f"the reservation is for {machine}, but the group is for {group.spec.instance_type}"
        )
    if reserved and reserved != accelerators:
        theirs, ours = _gpus_text(reserved), _gpus_text(accelerators)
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
    """Return the pool to create. It starts empty and has no autoscaling, which would fight the planner."""
    machine = of_class.spec.provisioning.gke if of_class.spec.provisioning else None
    assert machine
    accelerators = [(machine.accelerator.type, machine.accelerator.count)] if machine.accelerator else []
    driver = {"gpuDriverInstallationConfig": {"gpuDriverVersion": "DEFAULT"}}
    config = node_config(machine.machine_type, tags) | {
        "diskSizeGb": machine.disk_size_gb,
        "accelerators": [
            {"acceleratorType": kind, "acceleratorCount": str(count)} | driver for kind, count in accelerators
        ],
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
    """Return the next update that the pool needs, or None. GKE takes one field at a time."""

    def as_set(taints: list[Json]) -> set[tuple[str, ...]]:
        return {(taint["key"], taint.get("value") or "", taint["effect"]) for taint in taints if taint != _GPU_TAINT}

    config, taints = found["config"], taints_of(group, of_class)
    present = config.get("labels", {})
    set_by_google = {key: value for key, value in present.items() if "google.com/" in key or ".gke.io/" in key}
    wanted = set_by_google | labels_of(group, of_class)
    if present != wanted:
        return {"labels": {"labels": wanted}}
    return {"taints": {"taints": taints}} if as_set(config.get("taints", [])) != as_set(taints) else None

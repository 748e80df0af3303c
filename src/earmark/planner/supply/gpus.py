"""How many GPUs a node has and a pod takes, and what a reservation's slot is worth. For reports, not for placing."""

from datetime import UTC, datetime, timedelta

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.planner.demand.shapes import PodShape
from earmark.planner.supply.reservations import drains_at
from earmark.planner.supply.supply import Supply

_GPU_RESOURCES = (labels.NVIDIA_GPU, "amd.com/gpu")


def gpus_of_node(supply: Supply, cluster: str, class_name: str | None, instance_type: str | None) -> int:
    """Zero if nobody has said."""
    if of_class := supply.classes.get(class_name or ""):
        return sum(each.count for each in of_class.spec.devices if each.is_gpu)
    listed = supply.catalogue.listed(supply.clusters.get(cluster), instance_type).spec
    counted = listed.labels.get(f"{labels.INSTANCE_FACT}gpu-count", "")
    stated = sum(int(quantity.parse(listed.capacity.get(each, 0))) for each in _GPU_RESOURCES)
    return int(counted) if counted.isdecimal() else stated


def gpus_of_pod(supply: Supply, pod: PodShape) -> int:
    """For one whose requests name their device classes."""
    claimed = sum(each.devices for each in pod.requests if each.device_class in supply.gpu_classes)
    return claimed + sum(amount for name, amount in pod.resources if name in _GPU_RESOURCES) // 1000


def reservation_facts(supply: Supply, reservation: CapacityReservation, drain_lead: timedelta) -> Json:
    status, spec = reservation.status, reservation.spec
    user = supply.first(mask) if (mask := supply.by_reservation.get(reservation.place)) else None
    name = status.instance_type or (user.instance_type if user else None)
    near = (key for key, each in supply.clusters.items() if each.spec.cluster.region == spec.region)
    cluster = user.cluster if user else next((e for e in near if name in supply.clusters[e].status.catalogue), "")
    alike = (key for key, each in supply.classes.items() if name and each.spec.instance_type == name)
    class_name = user.of_class.name if user and user.of_class else next(alike, None)
    times = {
        "startTime": status.start_time,
        "drainTime": drains_at(reservation, drain_lead),
        "endTime": status.end_time,
    }
    return {
        "name": reservation.name,
        "id": reservation.place,
        "instanceType": name,
        "zone": reservation.zone,
        "total": status.total,
        "gpusPerNode": gpus_of_node(supply, cluster, class_name, name),
        "hourlyPrice": supply.price(cluster, name, "on-demand"),
    } | {key: each and time_text(each) for key, each in times.items()}


def time_text(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")

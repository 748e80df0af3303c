"""Every label that the planner expects on a new node, from its type, its pool, its reservation and its platform."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.expected_labels import ExpectedLabels, unknown_in
from earmark.api.inference_class import NVIDIA, InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_marks import pool_labels, reservation_labels
from earmark.api.platform_labels import NodeLaunch, platform_labels
from earmark.planner.supply.catalogue import Listed
from earmark.planner.supply.reservations import is_reclaimed


def type_labels(
    cluster: InferenceCluster,
    listed: Listed,
    of_class: InferenceClass | None,
    zone: str | None,
    reservation: CapacityReservation | None = None,
) -> ExpectedLabels:
    """Return a NodeGroup's `typeLabels`, which the controller puts on each Node that lacks them."""
    result = listed.labels
    if zone_id := (cluster.status.zone_ids or listed.spec.zone_ids or {}).get(zone or ""):
        result[labels.ZONE_ID] = zone_id
    if reservation and reservation.status.tenancy:
        result[labels.TENANCY] = reservation.status.tenancy
    is_claimed = of_class and any(device.driver == NVIDIA for device in of_class.spec.devices)
    if labels.NVIDIA_PRESENT in result and not is_claimed:
        result[labels.DEVICE_PLUGIN] = "true"
    return result


def expected_labels(
    launch: NodeLaunch,
    pool_name: str,
    stated: Mapping[str, str],
    fabric: str | None,
    reservation: CapacityReservation | None = None,
) -> ExpectedLabels:
    """Return all of a node's labels. Those of its type, and those `stated` by its pool, yield to the rest."""
    platform, devices = platform_labels(launch), launch.of_class.spec.devices if launch.of_class else ()
    location = {labels.REGION: launch.cluster.spec.cluster.region, labels.ZONE: launch.zone, labels.FABRIC: fabric}
    known = {**launch.type_labels, **stated, **platform, **{key: value for key, value in location.items() if value}}
    known |= pool_labels(pool_name, launch.capacity_type, devices)
    if reservation:
        known |= reservation_labels(reservation.spec.id, block=launch.is_block, reclaimed=is_reclaimed(reservation))
    return ExpectedLabels(known, {**unknown_in(launch.type_labels), **platform.unknown})

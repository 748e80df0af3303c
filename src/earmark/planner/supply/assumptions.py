"""What a what-if takes for granted about objects that no controller has reported on."""

from collections.abc import Iterable

from earmark.api.base import condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored, only, parse
from earmark.planner.supply.pools import implied_reservations


def with_assumptions(objects: Iterable[Stored]) -> list[Stored]:
    """Return the objects as a controller would soon have them, if all went well.

    A cluster is ready and a reservation is active, unless its status says otherwise. Each `capacityBlock` of a pool
    has its CapacityReservation.
    """
    given = list(objects)
    described = {reservation.spec.id for reservation in only(CapacityReservation, given)}
    implied = implied_reservations(only(InferenceCluster, given), described)
    return [_assumed(stored) for stored in (*given, *(parse(CapacityReservation, document) for document in implied))]


def _assumed(stored: Stored) -> Stored:
    if isinstance(stored, InferenceCluster) and stored.is_ready(assumed=True) and not stored.is_ready():
        conditions = [*stored.status.conditions, condition("ClusterReady", True, "Assumed")]
        return stored.model_copy(update={"status": stored.status.model_copy(update={"conditions": conditions})})
    if isinstance(stored, CapacityReservation) and stored.status.state is None:
        return stored.model_copy(update={"status": stored.status.model_copy(update={"state": "Active"})})
    return stored

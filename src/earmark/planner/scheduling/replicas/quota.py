"""Which offerings get a cluster's last node groups, when more would be of use than its quota allows."""

from earmark.planner.scheduling.replicas.attempt import PendingReplicas
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.offerings import Offering


def passed_over(state: FleetState, all_pending: list[PendingReplicas], clusters: set[str]) -> int:
    """The offerings to do without: all but a rented one for each shape's overflow, and the largest reservations."""
    supply, masks = state.supply, sorted({mask for pending in all_pending for mask in pending.masks})
    rented = supply.by_reservation.get(None, 0)
    chosen_elsewhere: set[str | None] = set()

    def worth(offering: Offering) -> tuple[bool, int]:
        devices = state.headroom(offering) * offering.machine.capacity[0]
        return offering.reservation_id not in chosen_elsewhere, devices

    withheld = 0
    for name in sorted(clusters):
        here, spare = supply.by_cluster[name] & state.growable, int(state.spare_groups(name))
        overflow = wanted = 0
        for mask in masks:
            wanted |= mask & here & ~state.occupied
            options = mask & here & rented
            if options and not options & (state.occupied | overflow) and overflow.bit_count() * 2 < spare:
                overflow |= supply.first(options).bit
        largest = sorted(supply.among(wanted & ~rented), key=worth, reverse=True)
        ranked = [*supply.among(overflow), *largest, *supply.among(wanted & rented & ~overflow)]
        chosen_elsewhere.update(each.reservation_id for each in ranked[:spare])
        withheld |= sum(each.bit for each in ranked[max(0, spare) :])
    return withheld

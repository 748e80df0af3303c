"""Which offerings get a cluster's last node groups, when more would be of use than its quota allows."""

from earmark.planner.scheduling.replicas.attempt import PendingReplicas
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply.offerings import Offering


def passed_over(state: FleetState, queue: list[PendingReplicas], clusters: set[str]) -> int:
    """Return the offerings to do without: all but a rented one for each shape's overflow, and the largest reserved."""
    supply, masks = state.supply, sorted({mask for pending in queue for mask in pending.masks})
    rented = supply.by_reservation.get(None, 0)
    chosen_elsewhere: set[str | None] = set()

    def worth(offering: Offering) -> tuple[bool, int]:
        devices = state.headroom(offering) * offering.machine.capacity[0]
        return offering.reservation_id not in chosen_elsewhere, devices

    withheld = 0
    for name in sorted(clusters):
        growable, spare_groups = supply.by_cluster[name] & state.growable, int(state.spare_groups(name))
        overflow = wanted = 0
        for mask in masks:
            wanted |= mask & growable & ~state.occupied
            options = mask & growable & rented
            if options and not options & (state.occupied | overflow) and overflow.bit_count() * 2 < spare_groups:
                overflow |= supply.first(options).bit
        largest = sorted(supply.among(wanted & ~rented), key=worth, reverse=True)
        ranked = [*supply.among(overflow), *largest, *supply.among(wanted & rented & ~overflow)]
        chosen_elsewhere.update(offering.reservation_id for offering in ranked[:spare_groups])
        withheld |= sum(offering.bit for offering in ranked[max(0, spare_groups) :])
    return withheld

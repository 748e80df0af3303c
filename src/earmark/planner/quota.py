"""Which offerings get a cluster's last node groups, when more would be of use than its quota allows."""

from earmark.planner.draft import Want
from earmark.planner.ledger import Ledger
from earmark.planner.offerings import Offering


def passed_over(ledger: Ledger, wants: list[Want], clusters: set[str]) -> int:
    """The offerings to do without: all but a rented one for each shape's overflow, and the largest reservations."""
    platform, masks = ledger.platform, sorted({mask for want in wants for mask in want.masks})
    rented = platform.by_reservation.get(None, 0)
    chosen_elsewhere: set[str | None] = set()

    def worth(offering: Offering) -> tuple[bool, int]:
        devices = ledger.headroom(offering) * offering.machine.capacity[0]
        return offering.reservation_id not in chosen_elsewhere, devices

    withheld = 0
    for name in sorted(clusters):
        here, spare = platform.by_cluster[name] & ledger.growable, int(ledger.spare_groups(name))
        overflow = wanted = 0
        for mask in masks:
            wanted |= mask & here & ~ledger.occupied
            options = mask & here & rented
            if options and not options & (ledger.occupied | overflow) and overflow.bit_count() * 2 < spare:
                overflow |= platform.first(options).bit
        largest = sorted(platform.among(wanted & ~rented), key=worth, reverse=True)
        ranked = [*platform.among(overflow), *largest, *platform.among(wanted & rented & ~overflow)]
        chosen_elsewhere.update(each.reservation_id for each in ranked[:spare])
        withheld |= sum(each.bit for each in ranked[max(0, spare) :])
    return withheld

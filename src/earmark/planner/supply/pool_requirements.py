"""Which instance types and offerings a pool's `requirements` admit.

A label that release 0.1 did not set takes no node away. What only such a label rules out stays in the pool for as
long as it has nodes, and is closed to new work.
"""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.expected_labels import ExpectedLabels, Unknown
from earmark.api.node_pool import NodePool
from earmark.api.platform_labels import ZONE_KEYS, is_from_platform
from earmark.matching.requirements import Need, meets, meets_all, needs_of
from earmark.planner.supply.catalogue import Listed
from earmark.planner.supply.history import LaunchHistory
from earmark.planner.supply.offerings import Offering, Pool

_PLACE_AND_CAPACITY = (
    labels.ZONE,
    labels.REGION,
    labels.CAPACITY_TYPE,
    labels.NODE_POOL,
    labels.POOL,
    *labels.OF_RESERVATION,
)
"""The labels of an offering that every release has known."""


def _is_about_offering(need: Need) -> bool:
    return need[0] in _PLACE_AND_CAPACITY or need[0] == labels.TENANCY or is_from_platform(need[0])


def could_choose(pool: NodePool, listed: Listed) -> bool:
    """Return whether an instance type meets those of a pool's requirements that are about the type."""
    about_type = (need for need in needs_of(pool.requirements or []) if not _is_about_offering(need))
    expected = ExpectedLabels(listed.spec.labels | pool.labels, listed.unknown)
    return pool.requirements is not None and meets_all(expected, about_type)


def admitted_type(pool: Pool, listed: Listed, history: LaunchHistory) -> Listed | None:
    """Return the type as the pool has it, or None if the pool may have no node of it."""
    return listed if could_choose(pool.spec, listed) else _as_launched(pool, listed, history)


def admitted_offerings(pool: Pool, history: LaunchHistory) -> list[Offering]:
    """Return those of a pool's offerings that meet its requirements on anything but the instance type."""
    needs = [need for need in needs_of(pool.spec.requirements or []) if _is_about_offering(need)]
    # A pool that lists no zones and only excludes some leaves the choice to the driver.
    without_zone = [need for need in needs if not (need[0] in ZONE_KEYS and meets(None, *need[1:]))]
    admitted = []
    for offering in pool.offerings:
        applying = needs if offering.zone else without_zone
        if not applying or meets_all(offering.labels, applying):
            admitted.append(offering)
            continue
        always_known = (need for need in applying if need[0] in _PLACE_AND_CAPACITY)
        if (earlier := _as_launched(pool, offering.listed, history)) and meets_all(offering.labels, always_known):
            offering.listed = earlier
            admitted.append(offering)
    return admitted


def _as_launched(pool: Pool, listed: Listed, history: LaunchHistory) -> Listed | None:
    """Return the type with the labels that release 0.1 gave its nodes, if the pool's requirements admit those."""
    earlier = history.earlier_labels.get((*pool.key, listed.name))
    needs = (need for need in needs_of(pool.spec.requirements or []) if need[0] not in _PLACE_AND_CAPACITY)
    if earlier is None or not meets_all(earlier | pool.spec.labels, needs):
        return None
    return listed._replace(spec=listed.spec.model_copy(update={"labels": earlier}), unknown={}, is_closed=True)


def unknown_requirement(pool: NodePool, unknown: Mapping[str, Unknown]) -> str:
    """Name a label that a pool's requirements test and that is unknown, as the end of a message, if there is one."""
    keys = (requirement.key for requirement in pool.requirements or [])
    return next((f"; {key} is unknown: {unknown[key].cure}" for key in keys if key in unknown), "")

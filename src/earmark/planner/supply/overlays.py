"""NodeOverlays, with Karpenter's rules: the highest weight wins each price and resource, and nothing stacks."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from earmark.api.instance_type import NodeOverlay, NodeOverlaySpec
from earmark.api.node_pool import CapacityType
from earmark.matching.label_index import LabelIndex
from earmark.matching.requirements import meets_all, needs_of
from earmark.planner.supply.catalogue import Listed
from earmark.planner.supply.offerings import Offering


class Outcome(NamedTuple):
    """What became of one NodeOverlay."""

    spec: NodeOverlaySpec
    types: int
    """How many instance types it matches."""
    conflict: str | None
    """Why it is dropped entirely."""


class _Match(NamedTuple):
    """An overlay, and masks of the offerings that it applies to."""

    overlay: NodeOverlay
    for_price: int
    for_capacity: int
    """Capacity is set for a pool's whole instance type if any one of its offerings matches."""


def apply_overlays(
    overlays: list[NodeOverlay], offerings: list[Offering], unused: Iterable[Listed]
) -> dict[str, Outcome]:
    """Set each offering's price and capacity, and return the overlays' outcomes by name, the heaviest first.

    The `unused` types, which no pool offers, still count as matches and can still cause a conflict.
    """
    if not overlays:
        return {}
    targets = [(offering.labels, offering.instance_type, offering.pool.key) for offering in offerings]
    targets += [(listed.labels, listed.name, ("", "")) for listed in unused]
    index = LabelIndex({1 << position: labels for position, (labels, _, _) in enumerate(targets)})
    by_type: dict[tuple[str | None, tuple[str, str]], int] = {}
    for position, (_, name, pool) in enumerate(targets):
        by_type[name, pool] = by_type.get((name, pool), 0) | 1 << position

    accepted: list[_Match] = []
    outcomes = {}
    for overlay in sorted(overlays, key=lambda overlay: (overlay.spec.weight or 0, overlay.name), reverse=True):
        matched = index.meeting(needs_of(overlay.spec.requirements))
        types = {key: mask for key, mask in by_type.items() if mask & matched}
        match = _Match(overlay, matched, sum(types.values()))
        conflict = next(filter(None, (_conflict(match, earlier) for earlier in accepted)), None)
        outcomes[overlay.name] = Outcome(overlay.spec, len({name for name, _ in types}), conflict)
        if not conflict:
            accepted.append(match)

    for position, offering in enumerate(offerings):
        if not offering.reservation:
            matching = (match.overlay.spec for match in accepted if match.for_price >> position & 1)
            offering.price = _price_under(matching, offering.listed, offering.capacity_type)
        for match in reversed(accepted):
            if match.overlay.spec.capacity and match.for_capacity >> position & 1:
                offering.capacity = offering.capacity | match.overlay.spec.capacity | offering.listed.stated.capacity
    return outcomes


def overlaid_price(
    outcomes: Mapping[str, Outcome], labels: Mapping[str, str], listed: Listed, capacity_type: CapacityType
) -> float | None:
    """Return the price of a rented node with these labels, whether or not a pool offers such a node."""
    accepted = (outcome.spec for outcome in outcomes.values() if not outcome.conflict)
    matching = (spec for spec in accepted if meets_all(labels, needs_of(spec.requirements)))
    return _price_under(matching, listed, capacity_type)


def _price_under(matching: Iterable[NodeOverlaySpec], listed: Listed, capacity_type: CapacityType) -> float | None:
    """Apply the first of the overlays that sets a price."""
    price = listed.spec.price_of(capacity_type)
    if (overlay := next(filter(_sets_price, matching), None)) is None:
        return price
    if listed.stated.price_of(capacity_type) is not None and (overlay.price or listed.corrects):
        return price  # An InstanceType has the last word.
    if not (change := overlay.price_adjustment):
        return float(overlay.price or 0)
    if price is None:
        return None
    adjusted = price * (1 + float(change[:-1]) / 100) if change.endswith("%") else price + float(change)
    return max(0.0, round(adjusted, 9))


def _sets_price(spec: NodeOverlaySpec) -> bool:
    return bool(spec.price or spec.price_adjustment)


def _conflict(match: _Match, earlier: _Match) -> str | None:
    """Say why an overlay cannot stand beside one that was accepted earlier, if it cannot."""
    ours, theirs = match.overlay.spec, earlier.overlay.spec
    shared = []
    if match.for_capacity & earlier.for_capacity:
        shared += sorted(ours.capacity.keys() & theirs.capacity.keys())
    if match.for_price & earlier.for_price and _sets_price(ours) and _sets_price(theirs):
        shared.append("the price")
    if ours.weight != theirs.weight or not shared:
        return None
    other = f"NodeOverlay {earlier.overlay.name}"
    return f"{other} has the same weight and also sets {', '.join(shared)}; give one a higher weight"

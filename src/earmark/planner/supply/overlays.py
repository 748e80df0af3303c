"""NodeOverlays, with Karpenter's rules: the highest weight wins each price and resource, and nothing stacks."""

from collections.abc import Iterable
from typing import NamedTuple

from earmark.api.instance_type import NodeOverlay, NodeOverlaySpec
from earmark.matching.label_index import LabelIndex
from earmark.matching.requirements import needs_of
from earmark.planner.supply.catalogue import Listed
from earmark.planner.supply.offerings import Offering


class Outcome(NamedTuple):
    spec: NodeOverlaySpec
    types: int
    """The instance types that it matches."""
    conflict: str | None
    """Why it is dropped entirely."""


def apply_overlays(
    overlays: list[NodeOverlay], offerings: list[Offering], unused: Iterable[Listed]
) -> dict[str, Outcome]:
    """Sets each offering's price and capacity. Types that no pool offers still count, and can still conflict."""
    if not overlays:
        return {}
    targets = [(each.labels, each.instance_type, each.pool.key) for each in offerings]
    targets += [(each.spec.labels, each.name, ("", "")) for each in unused]
    index = LabelIndex({1 << position: each[0] for position, each in enumerate(targets)})
    by_type: dict[tuple[str | None, tuple[str, str]], int] = {}
    for position, (_, name, pool) in enumerate(targets):
        by_type[name, pool] = by_type.get((name, pool), 0) | 1 << position
    accepted: list[tuple[NodeOverlay, int, int]] = []
    outcomes = {}
    for overlay in sorted(overlays, key=lambda each: (each.spec.weight or 0, each.name), reverse=True):
        matched = index.meeting(needs_of(overlay.spec.requirements))
        types = {key: mask for key, mask in by_type.items() if mask & matched}
        claim = overlay, matched, sum(types.values())  # Capacity is the whole type's, if any one offering matches.
        conflict = next(filter(None, (_conflict(claim, each) for each in accepted)), None)
        outcomes[overlay.name] = Outcome(overlay.spec, len({name for name, _ in types}), conflict)
        accepted += [] if conflict else [claim]
    for position, offering in enumerate(offerings):
        pricing = (each.spec for each, matched, _ in accepted if matched >> position & 1 and _prices(each.spec))
        if not offering.reservation and (spec := next(pricing, None)):
            offering.price = _priced(offering, spec)
        for overlay, _, typed in reversed(accepted):
            if overlay.spec.capacity and typed >> position & 1:
                offering.capacity = offering.capacity | overlay.spec.capacity | offering.listed.stated.capacity
    return outcomes


def _prices(spec: NodeOverlaySpec) -> bool:
    return bool(spec.price or spec.price_adjustment)


def _conflict(ours: tuple[NodeOverlay, int, int], theirs: tuple[NodeOverlay, int, int]) -> str | None:
    mine, other = ours[0].spec, theirs[0].spec
    shared = sorted(mine.capacity.keys() & other.capacity.keys()) if ours[2] & theirs[2] else []
    shared += ["the price"] if ours[1] & theirs[1] and _prices(mine) and _prices(other) else []
    if mine.weight != other.weight or not shared:
        return None
    return (
        f"NodeOverlay {theirs[0].name} has the same weight and also sets {', '.join(shared)}; give one a higher weight"
    )


def _priced(offering: Offering, overlay: NodeOverlaySpec) -> float | None:
    listed, price = offering.listed, offering.price
    if listed.stated.price_of(offering.capacity_type) is not None and (overlay.price or listed.corrects):
        return price
    if not (change := overlay.price_adjustment):
        return float(overlay.price or 0)
    if price is None:
        return None
    return max(0.0, round(price * (1 + float(change[:-1]) / 100) if change.endswith("%") else price + float(change), 9))

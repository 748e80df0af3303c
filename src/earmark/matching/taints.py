"""Taints and tolerations, as the scheduler reads them."""

from collections.abc import Iterable, Sequence

from earmark.api.engines import Toleration
from earmark.api.node_pool import Taint


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    """Return whether the toleration matches the taint. One with no key or no effect matches any."""
    if toleration.effect not in (None, taint.effect) or (toleration.key and toleration.key != taint.key):
        return False
    return toleration.operator == "Exists" or (toleration.value or "") == (taint.value or "")


def first_untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    """Return the first taint that none of the tolerations matches, or None if all are tolerated."""
    for taint in taints:
        if not any(tolerates(toleration, taint) for toleration in tolerations):
            return taint
    return None

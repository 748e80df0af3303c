"""Label selectors and requirements, as Kubernetes and Karpenter read them."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping

from earmark.api.base import Json
from earmark.api.expected_labels import unknown_in
from earmark.api.node_pool import Requirement
from earmark.api.pod_affinity import Expression

Need = tuple[str, str, tuple[str, ...]]
"""A label's key, an operator, and its values."""

_ORDERS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")


def needs_of(
    requirements: Iterable[Requirement | Expression], equal: Mapping[str, str] | None = None
) -> tuple[Need, ...]:
    """Return the requirements as tuples, preceded by one for each label that `equal` asks for."""
    equalities = [(key, "In", (value,)) for key, value in sorted((equal or {}).items())]
    others = [(requirement.key, requirement.operator, tuple(requirement.values)) for requirement in requirements]
    return (*equalities, *others)


def meets(value: str | None, test: str, values: Collection[str]) -> bool:
    """Return whether a label's value, or None for an absent label, passes the operator `test`."""
    if test == "In":
        return value in values
    if test == "NotIn":
        return value not in values
    if test == "Exists":
        return value is not None
    if compare := _ORDERS.get(test):
        number, bound = _integer(value or ""), _integer(next(iter(values))) if len(values) == 1 else None
        return number is not None and bound is not None and bool(compare(number, bound))
    return value is None  # DoesNotExist


def _integer(text: str) -> int | None:
    """Read a number as the scheduler does, which takes 64 bits and no underscore."""
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None


def meets_all(labels: Mapping[str, str], needs: Iterable[Need]) -> bool:
    """Return whether the labels are sure to meet every requirement, whatever those that are unknown turn out to be."""
    unknown = unknown_in(labels)
    return all(
        unknown[key].meets(test, values) if key in unknown else meets(labels.get(key), test, values)
        for key, test, values in needs
    )


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """Return whether a label selector matches. An absent selector selects nothing, and an empty one everything."""
    if selector is None:
        return False
    match_labels = selector.get("matchLabels") or {}
    return match_labels.items() <= labels.items() and all(
        meets(labels.get(expression["key"]), expression["operator"], expression.get("values") or [])
        for expression in selector.get("matchExpressions") or []
    )

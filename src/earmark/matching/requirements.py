"""Label selectors and requirements, as Kubernetes and Karpenter read them."""

import operator
from collections.abc import Collection, Iterable, Mapping

from earmark.api.base import Json
from earmark.api.node_pool import Requirement
from earmark.api.pod import Expression

Need = tuple[str, str, tuple[str, ...]]
"""A label's key, an operator, and its values."""

_ORDERS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}


def needs_of(
    requirements: Iterable[Requirement | Expression], equal: Mapping[str, str] | None = None
) -> tuple[Need, ...]:
    plain = ((key, "In", (value,)) for key, value in sorted((equal or {}).items()))
    return (*plain, *((each.key, each.operator, tuple(each.values)) for each in requirements))


def meets(value: str | None, test: str, values: Collection[str]) -> bool:
    if compare := _ORDERS.get(test):
        try:
            return any(compare(int(value or ""), int(each)) for each in values)
        except ValueError:
            return False
    return {"In": value in values, "NotIn": value not in values, "Exists": value is not None}.get(test, value is None)


def meets_all(labels: Mapping[str, str], needs: Iterable[Need]) -> bool:
    return all(meets(labels.get(key), test, values) for key, test, values in needs)


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """An absent selector selects nothing, and an empty one everything."""
    if selector is None or not (selector.get("matchLabels") or {}).items() <= labels.items():
        return False
    expressions = selector.get("matchExpressions") or []
    return all(meets(labels.get(each["key"]), each["operator"], each.get("values") or []) for each in expressions)

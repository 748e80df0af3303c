"""Label selectors and requirements, as Kubernetes and Karpenter read them."""

import operator
from collections.abc import Collection, Mapping

from earmark.api.base import Json

_ORDERS = {"Gt": operator.gt, "Lt": operator.lt, "Gte": operator.ge, "Lte": operator.le}


def meets(labels: Mapping[str, str], key: str, test: str, values: Collection[str]) -> bool:
    value = labels.get(key)
    if compare := _ORDERS.get(test):
        try:
            return any(compare(int(value or ""), int(each)) for each in values)
        except ValueError:
            return False
    return {"In": value in values, "NotIn": value not in values, "Exists": value is not None}.get(test, value is None)


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """An absent selector selects nothing, and an empty one everything."""
    if selector is None or not (selector.get("matchLabels") or {}).items() <= labels.items():
        return False
    expressions = selector.get("matchExpressions") or []
    return all(meets(labels, each["key"], each["operator"], each.get("values") or []) for each in expressions)

from collections.abc import Iterable, Sequence

from earmark.api.engines import Toleration
from earmark.api.node_pool import Taint


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in (None, taint.effect) or (toleration.key and toleration.key != taint.key):
        return False
    return toleration.operator == "Exists" or (toleration.value or "") == (taint.value or "")


def first_untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> Taint | None:
    return next((taint for taint in taints if not any(tolerates(each, taint) for each in tolerations)), None)

"""Which offerings, or which nodes, a pod's selectors, tolerations and namespace allow."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from earmark.api.node_pool import Taint
from earmark.matching.label_index import LabelIndex
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.pod_needs import Rules
from earmark.planner.refusals import Refusal


class NodeTraits(NamedTuple):
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    namespaces: frozenset[str] | None = None


class Sites:
    def __init__(self, sites: Mapping[int, NodeTraits]) -> None:
        self.index = LabelIndex({bit: each.labels for bit, each in sites.items()})
        self._by_guard: dict[tuple[tuple[Taint, ...], frozenset[str] | None], int] = {}
        for bit, each in sites.items():
            self._by_guard[each.taints, each.namespaces] = self._by_guard.get((each.taints, each.namespaces), 0) | bit
        self._allowed: dict[Rules, int] = {}

    def selected(self, rules: Rules) -> int:
        mask = 0
        for term in rules.terms:
            mask |= self.index.meeting(term)
        return mask

    def allowed(self, rules: Rules) -> int:
        if (mask := self._allowed.get(rules)) is None:
            mask = self.index.everything
            for refused, _ in self.refusals(rules):
                mask &= ~refused
            self._allowed[rules] = mask
        return mask

    def refusals(self, rules: Rules) -> Iterator[tuple[int, Refusal]]:
        unselected = self.index.everything & ~self.selected(rules)
        for key, test, values in rules.terms[0] if rules.terms else ():
            detail = f"{key} {test} {', '.join(values)}".strip()
            yield unselected & ~self.index.meeting([(key, test, values)]), Refusal("node selector not matched", detail)
        yield unselected, Refusal("node selector not matched")
        for (taints, namespaces), mask in self._by_guard.items():
            if taint := first_untolerated(taints, rules.tolerations):
                yield mask, Refusal("taint not tolerated", f"{taint.key}:{taint.effect}")
            if namespaces is not None and rules.namespace not in namespaces:
                yield mask, Refusal("no access to the reservation", f"it does not list namespace {rules.namespace}")

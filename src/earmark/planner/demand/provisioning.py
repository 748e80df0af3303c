"""Decides which pending pods are Earmark's to find a node for, so that no pod gets one from two autoscalers."""

import re
from collections.abc import Mapping

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.provisioning import KEPT_APART, NODE_CHOICE_LABELS, PINNED, ObjectSelector, PodProvisioning
from earmark.api.reasons import ConditionReason, Problem
from earmark.matching.requirements import Need, selects
from earmark.planner.demand.pod_needs import PodNeeds


class Provisioning:
    """One cluster's `spec.pods`, with what its status says of other autoscalers."""

    def __init__(self, cluster: InferenceCluster, namespaces: Mapping[str, Mapping[str, str]]) -> None:
        """The `namespaces` are the labels of each Namespace. One that is not among them has only its name."""
        self._spec, self._namespaces = cluster.spec.pods or PodProvisioning(), namespaces
        others = cluster.status.other_autoscalers
        self._others = " or ".join(others.names) if others else ""
        self._unshared_pools = {pool.name for pool in cluster.pools} - set(others.shared_pool_names if others else ())
        kept_apart = cluster.status.condition(KEPT_APART)
        is_current = kept_apart is not None and (kept_apart.observed_generation or 0) >= (cluster.generation or 0)
        self._pins_pods = is_current and kept_apart is not None and kept_apart.reason == PINNED
        self._answers: dict[PodNeeds, Problem | None] = {}

    def why_not(self, needs: PodNeeds) -> Problem | None:
        """Return why Earmark provides no node for such a pod, or None if it does.

        The reason is `NotSelected` for a pod that nothing else can give a node, and `LeftToOthers` for the rest.
        """
        if needs not in self._answers:
            self._answers[needs] = self._why_not(needs)
        return self._answers[needs]

    def _why_not(self, needs: PodNeeds) -> Problem | None:
        provision = self._spec.provision
        if provision == "All":
            return None
        if provision == "None" or (provision == "Selected" and not self._is_selected(needs)):
            why = "spec.pods.provision is None" if provision == "None" else "spec.pods does not select it"
            if self._requires_a_pool(needs):
                message = f"It requires one of Earmark's pools, but its InferenceCluster's {why}."
                return Problem(ConditionReason.NOT_SELECTED, f"{message} Select it, or drop that requirement.")
            return Problem(ConditionReason.LEFT_TO_OTHERS, f"Earmark provides no node for it: {why}.")
        if not self._others or self._requires_a_pool(needs):
            return None
        if provision == "Selected" and self._pins_pods and _would_be_pinned(needs):
            return None  # It was admitted before it was selected.
        message = f"It is left to {self._others}, since it does not require one of Earmark's pools by {labels.POOL}."
        return Problem(ConditionReason.LEFT_TO_OTHERS, message)

    def _is_selected(self, needs: PodNeeds) -> bool:
        namespace = needs.constraints.namespace
        namespace_labels = {**self._namespaces.get(namespace, {}), labels.NAMESPACE_NAME: namespace}
        return _selects(self._spec.namespace_selector, namespace_labels) and _selects(
            self._spec.pod_selector, needs.labels
        )

    def _requires_a_pool(self, needs: PodNeeds) -> bool:
        """Return whether every node that the pod accepts is one of Earmark's."""
        terms = needs.constraints.terms
        return bool(terms) and all(any(map(self._is_only_met_by_a_pool, term)) for term in terms)

    def _is_only_met_by_a_pool(self, need: Need) -> bool:
        key, test, values = need
        if key == labels.POOL:
            return test in ("In", "Exists")
        return key == labels.NODE_POOL and test == "In" and self._unshared_pools.issuperset(values)


def _selects(selector: ObjectSelector | None, object_labels: Mapping[str, str]) -> bool:
    return selector is None or selects(selector.dump(), object_labels)


def _would_be_pinned(needs: PodNeeds) -> bool:
    """Return whether the admission policy of `workloads.pinning` applies to such a pod, if it is selected."""
    has_chosen_nodes = any(key in NODE_CHOICE_LABELS for term in needs.constraints.terms for key, _, _ in term)
    return not (has_chosen_nodes or re.match(labels.SYSTEM_NAMESPACES, needs.constraints.namespace))

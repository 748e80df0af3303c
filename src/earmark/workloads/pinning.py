"""The admission policy that makes the pods which `spec.pods` selects require one of Earmark's pools.

Karpenter and Cluster Autoscaler launch nothing for a pod that requires a label which none of their nodes would have.
"""

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.provisioning import NODE_CHOICE_LABELS, SELECTED_TAINT, PodProvisioning
from earmark.workloads import admission, node_affinity

NAME = "selected-pods.earmark.dev"

_KEYS = orjson.dumps(NODE_CHOICE_LABELS).decode()
_TERMS = "object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms"
_CONDITIONS = {
    "not-system": f"!request.namespace.matches('{labels.SYSTEM_NAMESPACES}')",
    "not-bound": "object.spec.?nodeName.orValue('') == ''",
    "not-a-daemon": "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')",
    "selects-no-nodes": f"!object.spec.?nodeSelector.orValue({{}}).exists(key, key in {_KEYS})",
    "requires-no-nodes": (
        f"!{_TERMS}.orValue([]).exists(term, has(term.matchFields)"
        f" || term.?matchExpressions.orValue([]).exists(test, test.key in {_KEYS}))"
    ),
}
_TOLERATION = f'{{"key": "{SELECTED_TAINT}", "operator": "Exists"}}'
_TOLERATE = (
    f'!has(object.spec.tolerations) ? [JSONPatch{{op: "add", path: "/spec/tolerations", value: [{_TOLERATION}]}}]'
    f' : object.spec.tolerations.exists(t, t.?key.orValue("") == "{SELECTED_TAINT}") ? []'
    f' : [JSONPatch{{op: "add", path: "/spec/tolerations/-", value: {_TOLERATION}}}]'
)


def pinning_policy(version: str, selection: PodProvisioning) -> list[Json]:
    """Return the MutatingAdmissionPolicy and its binding, in the given version of their API."""
    selectors = {"namespaceSelector": selection.namespace_selector, "objectSelector": selection.pod_selector}
    spec = {
        "matchConstraints": {"resourceRules": [admission.on_create("pods")]}
        | {name: selector.dump() if selector else {} for name, selector in selectors.items()},
        "matchConditions": [{"name": name, "expression": test} for name, test in _CONDITIONS.items()],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "mutations": [*node_affinity.requiring([(labels.POOL, "Exists", ())]), admission.json_patch(_TOLERATE)],
    }
    return admission.bound(version, "MutatingAdmissionPolicy", NAME, spec)

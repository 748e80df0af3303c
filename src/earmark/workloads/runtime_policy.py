"""The admission policy that keeps a pod annotated `require-on-demand` off nodes that can be taken away."""

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_marks import REQUIRE_ON_DEMAND
from earmark.workloads import admission, node_affinity

VERSIONS = ("v1", "v1beta1")


def runtime_policy(version: str) -> list[Json]:
    """Return the MutatingAdmissionPolicy and its binding, in the given version of their API."""
    is_annotated = f'object.metadata.?annotations[?"{labels.RUNTIME_POLICY}"].orValue("") == "require-on-demand"'
    spec = {
        "matchConstraints": {"resourceRules": [admission.on_create("pods")]},
        "matchConditions": [{"name": "annotated", "expression": is_annotated}],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "mutations": node_affinity.requiring(REQUIRE_ON_DEMAND),
    }
    return admission.bound(version, "MutatingAdmissionPolicy", "runtime-policy.earmark.dev", spec)

"""The admission policy that keeps a pod annotated `require-on-demand` off nodes that can be taken away."""

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_marks import REQUIRE_ON_DEMAND
from earmark.workloads import admission

VERSIONS = ("v1", "v1beta1")

_STEPS = ("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")
_POINTER = "/" + "/".join(_STEPS)
_TERMS = "object." + ".".join(_STEPS)


def _literal(value: object) -> str:
    return orjson.dumps(value).decode()


def _requirement(key: str, test: str, values: tuple[str, ...]) -> str:
    return f'{{"key": dyn({_literal(key)}), "operator": dyn({_literal(test)}), "values": dyn({_literal(values)})}}'


def _add_if_absent(steps: tuple[str, ...], value: str) -> str:
    """Return CEL for the patch that sets the field at this path, unless the pod has it."""
    pointer, field = "/".join(steps), ".".join(steps)
    patch = f'JSONPatch{{op: "add", path: "/{pointer}", value: {value}}}'
    return f"has(object.{field}) ? [] : [{patch}]"


def _add_to_each_term(key: str, test: str, values: tuple[str, ...]) -> str:
    """Return CEL for the patches that add a requirement to each node selector term that lacks it.

    A term with nothing in it matches no node, and must stay so.
    """
    requirement = _requirement(key, test, values)
    path = f'"{_POINTER}/" + string(i) + "/matchExpressions'  # Each use closes the quote.
    is_same = (
        f"e.key == {_literal(key)} && e.operator == {_literal(test)} && has(e.values) && e.values == {_literal(values)}"
    )
    lacks_it = f"has(t.matchExpressions) ? !t.matchExpressions.exists(e, {is_same}) : has(t.matchFields)"
    append = f'JSONPatch{{op: "add", path: {path}/-", value: {requirement}}}'
    create = f'JSONPatch{{op: "add", path: {path}", value: [{requirement}]}}'
    return f"{_TERMS}.transformList(i, t, {lacks_it}, has(t.matchExpressions) ? {append} : {create})"


def runtime_policy(version: str) -> list[Json]:
    """Return the MutatingAdmissionPolicy and its binding, in the given version of their API."""
    first_term = f'{{"nodeSelectorTerms": [{{"matchExpressions": [{_requirement(*REQUIRE_ON_DEMAND[0])}]}}]}}'
    expressions = [
        _add_if_absent(_STEPS[:2], "{}"),
        _add_if_absent(_STEPS[:3], "{}"),
        _add_if_absent(_STEPS[:4], first_term),
        *(_add_to_each_term(*requirement) for requirement in REQUIRE_ON_DEMAND),
    ]
    is_annotated = f'object.metadata.?annotations[?"{labels.RUNTIME_POLICY}"].orValue("") == "require-on-demand"'
    spec = {
        "matchConstraints": {"resourceRules": [admission.on_create("pods")]},
        "matchConditions": [{"name": "annotated", "expression": is_annotated}],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}} for patch in expressions],
    }
    return admission.bound(version, "MutatingAdmissionPolicy", "runtime-policy.earmark.dev", spec)

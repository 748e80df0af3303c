"""The admission policy that keeps a pod annotated `require-on-demand` off nodes that can be taken away."""

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.node_marks import REQUIRE_ON_DEMAND
from earmark.workloads import admission

VERSIONS = ("v1", "v1beta1")

_STEPS = ("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution", "nodeSelectorTerms")
_POINTER, _TERMS = "/" + "/".join(_STEPS), "object." + ".".join(_STEPS)


def _text(value: object) -> str:
    return orjson.dumps(value).decode()


def _requirement(key: str, test: str, values: tuple[str, ...]) -> str:
    return f'{{"key": dyn({_text(key)}), "operator": dyn({_text(test)}), "values": dyn({_text(values)})}}'


def _add_if_absent(steps: tuple[str, ...], value: str) -> str:
    patch = f'JSONPatch{{op: "add", path: "/{"/".join(steps)}", value: {value}}}'
    return f"has(object.{'.'.join(steps)}) ? [] : [{patch}]"


def _add_to_each_term(key: str, test: str, values: tuple[str, ...]) -> str:
    """A term with nothing in it matches no node, and must stay so."""
    wanted, at = _requirement(key, test, values), f'"{_POINTER}/" + string(i) + "/matchExpressions'
    same = f"e.key == {_text(key)} && e.operator == {_text(test)} && has(e.values) && e.values == {_text(values)}"
    lacks = f"has(t.matchExpressions) ? !t.matchExpressions.exists(e, {same}) : has(t.matchFields)"
    append = f'JSONPatch{{op: "add", path: {at}/-", value: {wanted}}}'
    begin = f'JSONPatch{{op: "add", path: {at}", value: [{wanted}]}}'
    return f"{_TERMS}.transformList(i, t, {lacks}, has(t.matchExpressions) ? {append} : {begin})"


def runtime_policy(version: str) -> list[Json]:
    first_term = f'{{"nodeSelectorTerms": [{{"matchExpressions": [{_requirement(*REQUIRE_ON_DEMAND[0])}]}}]}}'
    expressions = [
        _add_if_absent(_STEPS[:2], "{}"),
        _add_if_absent(_STEPS[:3], "{}"),
        _add_if_absent(_STEPS[:4], first_term),
        *(_add_to_each_term(*each) for each in REQUIRE_ON_DEMAND),
    ]
    asked = f'object.metadata.?annotations[?"{labels.RUNTIME_POLICY}"].orValue("") == "require-on-demand"'
    spec = {
        "matchConstraints": {"resourceRules": [admission.on_create("pods")]},
        "matchConditions": [{"name": "annotated", "expression": asked}],
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": each}} for each in expressions],
    }
    return admission.bound(version, "MutatingAdmissionPolicy", "runtime-policy.earmark.dev", spec)

"""The mutations with which an admission policy adds to a pod's required node affinity."""

from collections.abc import Sequence

import orjson

from earmark.api.base import Json
from earmark.matching.requirements import Need
from earmark.workloads import admission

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
    is_same = f"e.key == {_literal(key)} && e.operator == {_literal(test)}"
    if values:
        is_same += f" && has(e.values) && e.values == {_literal(values)}"
    lacks_it = f"has(t.matchExpressions) ? !t.matchExpressions.exists(e, {is_same}) : has(t.matchFields)"
    append = f'JSONPatch{{op: "add", path: {path}/-", value: {requirement}}}'
    create = f'JSONPatch{{op: "add", path: {path}", value: [{requirement}]}}'
    return f"{_TERMS}.transformList(i, t, {lacks_it}, has(t.matchExpressions) ? {append} : {create})"


def requiring(needs: Sequence[Need]) -> list[Json]:
    """Return the mutations that AND these requirements into each term, making a first term where there is none."""
    first_term = f'{{"nodeSelectorTerms": [{{"matchExpressions": [{_requirement(*needs[0])}]}}]}}'
    expressions = [
        _add_if_absent(_STEPS[:2], "{}"),
        _add_if_absent(_STEPS[:3], "{}"),
        _add_if_absent(_STEPS[:4], first_term),
        *(_add_to_each_term(*need) for need in needs),
    ]
    return list(map(admission.json_patch, expressions))

"""The admission policy that keeps other namespaces' pods off the nodes of a reservation with an access list.

It judges the binding of a pod to a node, so it holds whatever the pod tolerates or selects.
"""

from collections.abc import Mapping, Set

import orjson

from earmark.api import labels
from earmark.api.base import Json
from earmark.workloads import admission

NAME = "reservation-access.earmark.dev"


def _literal(names: set[str]) -> str:
    """Return the names as a CEL list."""
    return orjson.dumps(sorted(names)).decode()


def _validation(reservation: str, nodes: set[str], namespaces: set[str], lost: Set[str]) -> Json:
    allowed = set(namespaces)
    for namespace in namespaces:
        short, long = labels.workload_namespaces(namespace)
        allowed |= {long} if namespace in lost else {short, long}
    why = f"the node is in reservation {reservation}, whose spec.access.namespaces does not list this namespace"
    return {
        "expression": f"!(variables.node in {_literal(nodes)}) || request.namespace in {_literal(allowed)}",
        "message": why,
        "reason": "Forbidden",
    }


def access_policy(restricted: Mapping[str, tuple[set[str], set[str]]], lost: Set[str] = frozenset()) -> list[Json]:
    """Return the policy and its binding, given the nodes and the allowed namespaces of each reservation.

    `lost` has the namespaces whose workload namespace's short name belongs to another team on this cluster.
    """
    node = "has(object.target) ? object.target.name : has(object.spec.nodeName) ? object.spec.nodeName : ''"
    validations = [_validation(name, nodes, allowed, lost) for name, (nodes, allowed) in sorted(restricted.items())]
    spec = {
        "matchConstraints": {
            "resourceRules": [admission.on_create("pods", "pods/binding", "bindings")],
            "namespaceSelector": {"matchExpressions": [{"key": labels.NODE_AGENTS, "operator": "DoesNotExist"}]},
        },
        "matchConditions": [
            {"name": "not-system", "expression": f"!request.namespace.matches('{labels.SYSTEM_NAMESPACES}')"}
        ],
        "variables": [{"name": "node", "expression": node}],
        "validations": validations,
    }
    return admission.bound("v1", "ValidatingAdmissionPolicy", NAME, spec, validationActions=["Deny"])

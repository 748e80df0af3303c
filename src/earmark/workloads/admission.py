"""The parts that admission policies share."""

from earmark.api.base import Json


def on_create(*resources: str) -> Json:
    """Return a resource rule that matches the creation of these core resources."""
    return {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": list(resources)}


def json_patch(expression: str) -> Json:
    """Return the mutation that applies the list of patches which a CEL expression gives."""
    return {"patchType": "JSONPatch", "jsonPatch": {"expression": expression}}


def bound(version: str, kind: str, name: str, spec: Json, **binding: object) -> list[Json]:
    """Return a policy, and the binding that puts it in force."""
    head = {"apiVersion": f"admissionregistration.k8s.io/{version}", "metadata": {"name": name}}
    return [
        head | {"kind": kind, "spec": spec},
        head | {"kind": f"{kind}Binding", "spec": {"policyName": name} | binding},
    ]

"""The devices that a pod's ResourceClaims ask for."""

from collections.abc import Iterable, Iterator

from earmark.api.base import Json
from earmark.api.pod import ClaimSpec
from earmark.planner.demand.referenced import Referenced
from earmark.planner.demand.shapes import Request


def claim_specs_of(pod: Json, namespace: str, referenced: Referenced) -> Iterator[Json | None]:
    """Yield the spec of each claim that a pod refers to, or None for one that does not exist."""
    for reference in _mappings(pod["spec"].get("resourceClaims")):
        source = given if isinstance(given := reference.get("source"), dict) else reference  # Before Kubernetes 1.31.
        name = source.get("resourceClaimName")
        if template_name := source.get("resourceClaimTemplateName"):
            template = referenced.get(("ResourceClaimTemplate", namespace, str(template_name)), {}).get("spec")
            if isinstance(template, dict):
                yield template.get("spec")
                continue
            name = _made_for(pod, reference.get("name"))
            if pod["spec"].get("nodeName"):
                yield None  # It holds its devices, but no replacement could be made for it.
        yield referenced.get(("ResourceClaim", namespace, str(name)), {}).get("spec")


def _made_for(pod: Json, reference_name: object) -> object:
    """Return the name of the claim that was made for a pod from a template. It outlives the template."""
    statuses = status.get("resourceClaimStatuses") if isinstance(status := pod.get("status"), dict) else None
    made = (entry.get("resourceClaimName") for entry in _mappings(statuses) if entry.get("name") == reference_name)
    return next(made, None)


def _mappings(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def device_requests(claims: Iterable[ClaimSpec]) -> Iterator[Request]:
    """Yield the claims' requests. One for admin access needs its devices to be on the node, and takes none."""
    for claim in claims:
        for request in claim.devices.requests:
            if exact := request.exactly:
                selectors = tuple(selector.cel.expression for selector in exact.selectors)
                taken, watched = (0, exact.count) if exact.admin_access else (exact.count, 0)
                yield Request(request.name, taken, selectors, exact.device_class_name, watched)


def unmodelled_claims(claims: Iterable[ClaimSpec]) -> Iterator[str]:
    for claim in claims:
        if claim.resource_class_name or claim.controller:
            yield "a device claim that its driver allocates, as before Kubernetes 1.32"
        for exact in (request.exactly for request in claim.devices.requests):
            if claim.devices.constraints or not exact or (exact.allocation_mode == "All" and not exact.admin_access):
                yield "a device claim with constraints, alternatives or allocationMode All"

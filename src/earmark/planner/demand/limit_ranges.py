"""The requests that a namespace's LimitRanges give to containers that state none, when their pod is admitted."""

from typing import Any

from earmark.api.base import Json
from earmark.api.pod import LimitRange
from earmark.planner.demand.referenced import ReferencedIndex


def with_default_requests(spec: Json, namespace: str, referenced: ReferencedIndex) -> Json:
    """Return the spec that a pod made from this template would have. Raises InvalidError.

    Where two LimitRanges have a default for one resource, Kubernetes may choose either, so the larger counts.
    """
    defaults: dict[str, int] = {}
    for limit_range in referenced.all_parsed(LimitRange, namespace).values():
        for resource, amount in _default_requests(limit_range).items():
            defaults[resource] = max(amount, defaults.get(resource, 0))
    if not defaults:
        return spec
    return spec | {
        field: [_with_defaults(container, defaults) for container in containers]
        for field in ("containers", "initContainers")
        if isinstance(containers := spec.get(field), list)
    }


def _default_requests(limit_range: LimitRange) -> dict[str, int]:
    """The API server fills a missing `defaultRequest` from `default`, or else from `max`, or else from `min`."""
    defaults: dict[str, int] = {}
    for limit in limit_range.spec.limits:
        if limit.type == "Container":
            defaults |= limit.min | limit.max | limit.default | limit.default_request
    return defaults


def _with_defaults(container: Any, defaults: dict[str, int]) -> Any:
    """A container's own limit is its request already. One that is malformed is left for validation to report."""
    try:
        resources = container.get("resources") or {}
        requests, limits = resources.get("requests") or {}, resources.get("limits") or {}
        added = {resource: f"{amount}m" for resource, amount in defaults.items() if resource not in limits}
        return container | {"resources": resources | {"requests": added | requests}}
    except (AttributeError, TypeError):
        return container

"""What a pod holds of its node while it is resized in place, which its spec alone does not say.

Until the kubelet has carried a resize out, the scheduler counts the largest of what the spec asks for, what the kubelet
has allocated, and what the container runs with. It leaves out a spec that the kubelet has found infeasible.
"""

from collections import Counter
from typing import Any

from earmark.api.base import Json
from earmark.api.kinds import parse
from earmark.api.pod import ResizedPod

_STATUSES = {"containers": "containerStatuses", "initContainers": "initContainerStatuses"}
_HELD_FIELDS = ("allocatedResources", "resources")


def resize_status(pod: Json) -> Json:
    """Return the fields of a pod's status that give other requests than its spec does. Nearly all pods have none."""
    spec, status = pod["spec"], pod.get("status")
    if not isinstance(status, dict):
        return {}
    differing = _held_if_different(status, spec) if _field(spec, "resources", "requests") else {}
    for containers, statuses in _STATUSES.items():
        if isinstance(reported := status.get(statuses), list) and isinstance(declared := spec.get(containers), list):
            by_name = {str(_field(container, "name")): container for container in declared}
            if found := [
                {"name": name} | held
                for entry in reported
                if (name := str(_field(entry, "name"))) in by_name
                and (held := _held_if_different(entry, by_name[name]))
            ]:
                differing[statuses] = found
    return differing


def is_resize_infeasible(pod: Json) -> bool:
    """Return whether the kubelet has refused the pod's new size. Before Kubernetes 1.33 a field said so."""
    conditions = _field(pod, "status", "conditions")
    return _field(pod, "status", "resize") == "Infeasible" or any(
        (_field(condition, "type"), _field(condition, "reason")) == ("PodResizePending", "Infeasible")
        for condition in (conditions if isinstance(conditions, list) else ())
    )


def with_held_requests(pod: Json) -> Json:
    """Return the pod's spec, with the requests that the scheduler counts for it. Raises InvalidError."""
    if not (status := resize_status(pod)):
        return dict(pod["spec"])
    spec, is_infeasible = dict(pod["spec"]), is_resize_infeasible(pod)
    facts = parse(ResizedPod, {"spec": spec, "status": status})
    for field, containers, statuses in (
        ("containers", facts.spec.containers, facts.status.container_statuses),
        ("initContainers", facts.spec.init_containers, facts.status.init_container_statuses),
    ):
        by_name = {held.name: held for held in statuses}
        spec[field] = [
            given | _counted(container.resources.requested, held.most, is_infeasible)
            if (held := by_name.get(str(given.get("name")))) and (field == "containers" or container.is_sidecar)
            else given
            for given, container in zip(spec.get(field) or (), containers, strict=True)
        ]
    if status.keys() & set(_HELD_FIELDS):
        # A pod's own status also covers its overhead, and resources that only its containers state.
        by_pod, stated = facts.status.most - Counter(facts.spec.overhead), facts.spec.resources.requests
        spec |= _counted(stated, Counter({name: by_pod[name] for name in stated}), is_infeasible)
    return spec


def _counted(requested: dict[str, int], held: Counter[str], is_infeasible: bool) -> Json:
    amounts = +held if is_infeasible else held | Counter(requested)
    return {"resources": {"requests": {name: f"{amount}m" for name, amount in amounts.items()}}}


def _held_if_different(status: Json, declared: Json) -> Json:
    requests = _field(declared, "resources", "requests")
    allocated, actual = status.get("allocatedResources"), _field(status, "resources", "requests")
    if all(not amounts or amounts == requests for amounts in (allocated, actual)):
        return {}
    return {"allocatedResources": allocated or {}, "resources": {"requests": actual or {}}}


def _field(holder: Any, *path: str) -> Any:
    """Return a nested field of a document that has not been validated, or None."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder

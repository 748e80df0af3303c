"""What admission adds to a pod's spec from its PriorityClass and its RuntimeClass."""

from earmark.api.base import Json
from earmark.api.workloads import PriorityClass, RuntimeClass
from earmark.planner.demand.referenced import ReferencedIndex, parse_referenced

_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class PodClasses:
    """One cluster's PriorityClasses and RuntimeClasses."""

    def __init__(self, referenced: ReferencedIndex) -> None:
        priorities = {
            name: parse_referenced(PriorityClass, name, document)
            for name, document in referenced.all_of("PriorityClass").items()
        }
        self._priorities = {name: found.value for name, found in priorities.items()} | _BUILT_IN_PRIORITIES
        self._default = min((found.value for found in priorities.values() if found.global_default), default=None)
        self._runtimes = {
            name: parse_referenced(RuntimeClass, name, document)
            for name, document in referenced.all_of("RuntimeClass").items()
        }
        self.missing: set[str] = set()
        """Those that pods named and that are not in the input, as KIND NAME."""

    def admitted(self, template: Json) -> Json:
        """Return a Pod or a template as the API server would store its pod. One that is stored has a priority."""
        spec = template.get("spec")
        if not isinstance(spec, dict) or "priority" in spec:
            return template
        added = self._priority(str(spec.get("priorityClassName") or "")) | self._runtime(spec)
        return template | {"spec": spec | added} if added else template

    def _priority(self, name: str) -> Json:
        priority = self._priorities.get(name) if name else self._default
        if priority is None and name:
            self.missing.add(f"PriorityClass {name[:253]}")
        return {} if priority is None else {"priority": priority}

    def _runtime(self, spec: Json) -> Json:
        if not (name := str(spec.get("runtimeClassName") or "")):
            return {}
        if (runtime := self._runtimes.get(name)) is None:
            self.missing.add(f"RuntimeClass {name[:253]}")
            return {}
        added: Json = {"overhead": {key: f"{millis}m" for key, millis in runtime.overhead.pod_fixed.items()}}
        if isinstance(selector := spec.get("nodeSelector") or {}, dict):
            added["nodeSelector"] = runtime.scheduling.node_selector | selector
        if isinstance(tolerations := spec.get("tolerations") or [], list):
            added["tolerations"] = [*tolerations, *(found.dump() for found in runtime.scheduling.tolerations)]
        return added

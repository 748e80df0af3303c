"""Each copy of an engine: a Deployment, or for a gang a LeaderWorkerSet or a pair of StatefulSets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.model_replica import ModelReplica, ReplicaEngine, ReplicaMember
from earmark.workloads.engine_pod import claim_template, hints_in, metadata_of, pod_template

Hints = Mapping[str, list[str]]
"""The Nodes to prefer, by role."""

_ADDRESS, _RANK = "MODELPLANE_LEADER_ADDRESS", "MODELPLANE_RANK"
_RANK_LABELS = {True: "leaderworkerset.sigs.k8s.io/worker-index", False: "apps.kubernetes.io/pod-index"}


def namespace_for(namespace: str) -> Json:
    marks = {labels.MANAGED: "true", labels.NAMESPACE: namespace}
    metadata = {"name": labels.workload_namespace(namespace), "labels": marks}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def hints_of(workload: Json) -> Hints:
    spec = workload["spec"].get("leaderWorkerTemplate") or workload["spec"]
    templates = (spec[key] for key in ("template", "leaderTemplate", "workerTemplate") if key in spec)
    return {each["metadata"]["labels"].get(labels.ROLE, ""): hints_in(each) for each in templates}


def rank_of(pod: Json) -> int:
    marks = pod["metadata"]["labels"]
    given = next((marks[each] for each in _RANK_LABELS.values() if each in marks), "")
    return int(given) if given.isdecimal() and marks.get(labels.ROLE) == "Worker" else 0


@dataclass(frozen=True)
class Copy:
    replica: ModelReplica
    engine: ReplicaEngine
    index: int

    @property
    def name(self) -> str:
        """A gang's also names a Service, so it begins with a letter and has no dot."""
        prefix = f"g-{self.replica.name}".replace(".", "-") if self.is_gang else self.replica.name
        return labels.derived_name(prefix, f"{self.replica.name}/{self.engine.name}/{self.index}", limit=46)

    @property
    def is_gang(self) -> bool:
        return len(self.engine.members) > 1

    @property
    def members(self) -> list[ReplicaMember]:
        """The leader first."""
        return sorted(self.engine.members, key=lambda each: each.role == "Worker")

    @property
    def size(self) -> int:
        return sum(each.pod_count for each in self.members)

    def nodes(self, member: ReplicaMember) -> list[str]:
        return member.nodes[self.index * member.pod_count : (self.index + 1) * member.pod_count]

    def workloads(self, hints: Hints, *, own_nodes: bool, as_set: bool) -> Iterator[Json]:
        """`as_set` chooses LeaderWorkerSet."""
        claims = (claim_template(self.replica, self.name, each) for each in self.members if each.device_requests)
        yield from {each["metadata"]["name"]: each for each in claims}.values()
        templates = [
            pod_template(
                self.replica,
                self.engine,
                each,
                self.name,
                hints.get(each.role, []),
                own_nodes=own_nodes,
                gang_env=self._env(each, as_set),
            )
            for each in self.members
        ]
        if not self.is_gang:
            selector = {"matchLabels": {labels.WORKLOAD: self.name}}
            # The plan holds devices for one pod.
            yield self._object(
                "Deployment", replicas=1, strategy={"type": "Recreate"}, selector=selector, template=templates[0]
            )
        elif as_set:
            group = {"size": self.size, "restartPolicy": "RecreateGroupOnPodRestart"}
            group |= {"leaderTemplate": templates[0], "workerTemplate": templates[1]}
            yield self._object("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", replicas=1, leaderWorkerTemplate=group)
        else:
            yield from self._stateful_sets(templates)

    def _env(self, member: ReplicaMember, as_set: bool) -> list[Json]:
        if not self.is_gang:
            return []
        host = f"{self.name}-0.{self.name}.{labels.workload_namespace(self.replica.namespace)}"
        by_label = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{_RANK_LABELS[as_set]}']"}}}
        return [
            {"name": _ADDRESS, "value": host},
            {"name": _RANK} | (by_label if member.role == "Worker" else {"value": "0"}),
        ]

    def _object(self, kind: str, api_version: str = "apps/v1", suffix: str = "", **spec: object) -> Json:
        metadata = metadata_of(self.replica, self.name + suffix)
        metadata["labels"][labels.WORKLOAD] = self.name
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}

    def _stateful_sets(self, templates: list[Json]) -> Iterator[Json]:
        # Workers look for their leader before it is ready.
        yield self._object(
            "Service", "v1", clusterIP="None", publishNotReadyAddresses=True, selector={labels.WORKLOAD: self.name}
        )
        for first, (member, template) in enumerate(zip(self.members, templates, strict=True)):
            yield self._object(
                "StatefulSet",
                suffix="-w" * first,
                serviceName=self.name,
                replicas=member.pod_count,
                ordinals={"start": first},
                podManagementPolicy="Parallel",
                selector={"matchLabels": {labels.WORKLOAD: self.name, labels.ROLE: member.role}},
                template=template,
            )


def copies_of(replica: ModelReplica) -> list[Copy]:
    return [Copy(replica, engine, index) for engine in replica.spec.engines for index in range(engine.copies)]

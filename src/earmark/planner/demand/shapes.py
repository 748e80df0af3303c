"""What a replica needs, without everything else in its template. Equal shapes are planned together."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from earmark.api.model_deployment import Engine, Member
from earmark.api.model_replica import ReplicaEngine, ReplicaMember


class Request(NamedTuple):
    name: str
    devices: int
    selectors: tuple[str, ...]
    device_class: str | None = None
    """Known once the pod has been placed."""


class PodShape(NamedTuple):
    requests: tuple[Request, ...]
    resources: tuple[tuple[str, int], ...] = ()
    """Summed over the containers, in thousandths."""
    engine_millicores: int = 0


class EngineShape:
    """A plan looks these up and asks their sizes many thousand times, so all of that is worked out once."""

    __slots__ = ("_hash", "copies", "devices", "fewest_devices", "is_one_pod", "most_devices", "pods")

    def __init__(self, pods: tuple[PodShape, ...], copies: int = 1) -> None:
        self.pods, self.copies = pods, copies
        """The pods of one copy, member by member."""
        claims = [pod.requests for pod in pods if pod.requests]
        self.most_devices = max((sum(each.devices for each in requests) for requests in claims), default=0)
        self.fewest_devices = min((each.devices for requests in claims for each in requests), default=0)
        self.devices = copies * sum(each.devices for requests in claims for each in requests)
        self.is_one_pod = len(pods) * copies == 1
        self._hash = hash((pods, copies))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EngineShape) and (self.pods, self.copies) == (other.pods, other.copies)


_shared = lru_cache(maxsize=16384)(EngineShape)


def engine_shapes(engines: Sequence[Engine | ReplicaEngine]) -> tuple[EngineShape, ...]:
    return tuple(
        _shared(tuple(pod for each in engine.members for pod in [pod_shape(each)] * each.pod_count), engine.copies)
        for engine in engines
    )


def pod_shape(member: Member | ReplicaMember) -> PodShape:
    if isinstance(member, Member):
        wanted = member.node_selector.devices if member.node_selector else []
        requests = [Request(each.name, each.count, tuple(s.cel for s in each.selectors)) for each in wanted]
    else:
        requests = [
            Request(each.name, each.count, tuple(s.cel for s in each.selectors), each.device_class_name)
            for each in member.device_requests or []
        ]
    by_container = {each.name: each.requested for each in member.template.spec.containers}
    total: Counter[str] = Counter()
    for resources in by_container.values():
        total.update(resources)
    return PodShape(tuple(requests), tuple(sorted(total.items())), by_container["engine"].get("cpu", 0))

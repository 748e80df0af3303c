"""What a replica needs, without everything else in its template. Equal shapes are planned together."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from earmark.api.model_deployment import Engine, Member
from earmark.api.model_replica import ReplicaEngine, ReplicaMember


class Request(NamedTuple):
    """A pod's claim for some devices that match its CEL selectors."""

    name: str
    devices: int
    selectors: tuple[str, ...]
    device_class: str | None = None
    """For a replica's pod, this is known only once the pod has been placed."""
    watched: int = 0
    """The devices that it has admin access to. They must be on its node, and stay free for other pods."""


class PodShape(NamedTuple):
    """The devices and resources that one pod asks for."""

    requests: tuple[Request, ...]
    resources: tuple[tuple[str, int], ...] = ()
    """The most that its containers request at one time, in thousandths."""
    engine_millicores: int = 0
    """The CPU request that sizes a claim on a shared CPU device."""


class EngineShape:
    """The pods of one engine, and how many copies of them a replica has.

    A plan looks shapes up and asks their sizes many thousand times, so the hash and the sizes are worked out once.
    """

    __slots__ = ("_hash", "copies", "devices", "fewest_devices", "is_one_pod", "most_devices", "pods")

    def __init__(self, pods: tuple[PodShape, ...], copies: int = 1) -> None:
        self.pods, self.copies = pods, copies
        """The pods of one copy, member by member."""
        devices_by_pod = [sum(request.devices for request in pod.requests) for pod in pods]
        self.most_devices = max(devices_by_pod, default=0)
        """The most that any one pod claims."""
        self.fewest_devices = min((request.devices for pod in pods for request in pod.requests), default=0)
        """The fewest that any one request claims."""
        self.devices = copies * sum(devices_by_pod)
        self.is_one_pod = len(pods) * copies == 1
        self._hash = hash((pods, copies))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EngineShape) and (self.pods, self.copies) == (other.pods, other.copies)


_shared_shape = lru_cache(maxsize=16384)(EngineShape)


def engine_shapes(engines: Sequence[Engine | ReplicaEngine]) -> tuple[EngineShape, ...]:
    return tuple(_shared_shape(_pods_of_one_copy(engine), engine.copies) for engine in engines)


def _pods_of_one_copy(engine: Engine | ReplicaEngine) -> tuple[PodShape, ...]:
    return tuple(pod for member in engine.members for pod in [pod_shape(member)] * member.pod_count)


def pod_shape(member: Member | ReplicaMember) -> PodShape:
    """Return the shape of each pod of a deployment's member, or of a placed replica's."""
    if isinstance(member, Member):
        requests = [
            Request(request.name, request.count, tuple(selector.cel for selector in request.selectors))
            for request in (member.node_selector.devices if member.node_selector else [])
        ]
    else:
        requests = [
            Request(
                claim.name, claim.count, tuple(selector.cel for selector in claim.selectors), claim.device_class_name
            )
            for claim in member.device_requests or []
        ]
    spec = member.template.spec
    by_container = {container.name: container.requested for container in spec.containers}
    init_containers = ((init.requested, init.restart_policy) for init in spec.init_containers or ())
    peak = peak_requests(init_containers, by_container.values())
    return PodShape(tuple(requests), tuple(sorted(peak.items())), by_container["engine"].get("cpu", 0))


def peak_requests(
    init_containers: Iterable[tuple[Mapping[str, int], str | None]], containers: Iterable[Mapping[str, int]]
) -> dict[str, int]:
    """Return a pod's requests as the scheduler counts them, given each init container's with its restart policy.

    An init container runs beside the sidecars that started before it, and the containers run beside all of those.
    """
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for requested, restart_policy in init_containers:
        peak |= running + Counter(requested)
        if restart_policy == "Always":
            running.update(requested)
    for requested in containers:
        running.update(requested)
    return dict(running) | dict(peak | running)

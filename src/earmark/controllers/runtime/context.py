"""What every loop shares."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from earmark.accounting.usage import Usage
from earmark.api.base import Condition, Json, condition
from earmark.api.inference_cluster import InferenceCluster
from earmark.clouds.cloud import Cloud
from earmark.controllers.routing.identities import Identities
from earmark.controllers.routing.selections import Selections
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key
from earmark.kube.informer import all_synced
from earmark.kube.queue import WorkQueue
from earmark.planner.forecast import Stranded
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings
from earmark.workloads.device_drivers import CHARTS, Chart
from earmark.workloads.proxies import ProxySettings

RECHECK_SECONDS = 2.0
"""While waiting for a cluster that cannot be reached, which sends no event when it comes back."""


@dataclass
class Context:
    store: Store
    open_cloud: Callable[[str, str], Awaitable[Cloud]]
    """By provider and the name of the credentials."""
    proxies: ProxySettings
    settings: Settings = field(default_factory=Settings)
    charts: Mapping[str, Chart] = field(default_factory=lambda: CHARTS)
    is_local: bool = False
    """Everything is on loopback, outside backends included."""
    connections: Connections = field(default_factory=Connections)
    plan: Plan | None = None
    """The latest one that was carried out."""
    after_plan: list[Callable[[Plan], object]] = field(default_factory=list)
    stranded: list[Stranded] = field(default_factory=list)
    on_stranded: list[Callable[[Stranded], object]] = field(default_factory=list)
    """Told of each entry that comes or goes."""
    overview: Json | None = None
    usage: Usage | None = None
    preview: Json | None = None
    """What an observer would do."""

    def __post_init__(self) -> None:
        self.selections = Selections(self.store)
        self.may_work = asyncio.Event()
        """Cleared for a moment while a team waits for a plan, whose thread shares the interpreter with every loop."""
        self.may_work.set()

    @cached_property
    def identities(self) -> Identities:
        return Identities(self.store)

    @property
    def tick_seconds(self) -> float:
        """Drain windows open, and replicas settle, with no event."""
        return min(15.0, max(2.0, self.settings.settling_time.total_seconds() / 4))

    async def cloud_of(self, cluster: InferenceCluster) -> Cloud | None:
        """None if its machines are not Earmark's to make."""
        source = cluster.spec.cluster
        return await self.open_cloud(source.source, source.credentials) if source.cloud else None

    def clusters_in(self, provider: str, region: str | None) -> list[InferenceCluster]:
        here = (each for each in self.store.all(InferenceCluster) if each.spec.cluster.source == provider)
        return sorted((each for each in here if each.spec.cluster.region == region), key=lambda each: each.name)


class Controller:
    """A queue of keys, and what to do about each."""

    name: ClassVar[str]
    """The value of the `loop` label in metrics, which must not change when a class is renamed."""

    def __init__(self, context: Context) -> None:
        self.context, self.store, self.connections = context, context.store, context.connections
        self.queue: WorkQueue[Key] = WorkQueue(self.name)
        self.watch()

    def watch(self) -> None:
        """Say which changes put which keys in the queue."""
        raise NotImplementedError

    def lane(self, key: Key) -> Hashable:
        """Keys in one lane share a few workers. Those that wait for different clusters or clouds must not."""
        return key

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds after which to look again, if nothing else will prompt that."""
        raise NotImplementedError

    async def run(self) -> None:
        async def when_synced(key: Key) -> float | None:
            await all_synced(self.store.caches)  # "Missing" is said only after a real look.
            await self.context.may_work.wait()
            return await self.reconcile(key)

        await self.queue.run(when_synced, lane=self.lane)


def with_ready(*conditions: Condition) -> list[Condition]:
    """Adds `Ready`, which repeats the first condition that does not hold."""
    failing = next((each for each in conditions if not each.holds), None)
    return [*conditions, failing.named("Ready") if failing else condition("Ready", True, "Available")]

"""What every loop shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import ClassVar

from earmark.api.base import Condition, condition
from earmark.clouds.cloud import Cloud
from earmark.controllers.connections import Connections
from earmark.controllers.store import Store
from earmark.kube.apis import Key
from earmark.kube.informer import all_synced
from earmark.kube.queue import WorkQueue
from earmark.planner.plan import Plan
from earmark.planner.reservations import DEFAULT_DRAIN_LEAD
from earmark.workloads.proxies import ProxySettings

RECHECK_SECONDS = 2.0
"""While waiting for a cluster that cannot be reached, which sends no event when it comes back."""


@dataclass
class Context:
    store: Store
    clouds: Mapping[str, Cloud]
    """By provider."""
    proxies: ProxySettings
    drain_lead: timedelta = DEFAULT_DRAIN_LEAD
    connections: Connections = field(default_factory=Connections)
    plan: Plan | None = None
    """The latest one that was carried out."""
    after_plan: list[Callable[[Plan], object]] = field(default_factory=list)


class Loop:
    workers: ClassVar[int] = 4

    def __init__(self, context: Context) -> None:
        self.context, self.store, self.connections = context, context.store, context.connections
        self.queue: WorkQueue[Key] = WorkQueue(type(self).__name__)
        self.watch()

    def watch(self) -> None:
        """Say which changes put which keys in the queue."""
        raise NotImplementedError

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds after which to look again, if nothing else will prompt that."""
        raise NotImplementedError

    async def run(self) -> None:
        async def when_synced(key: Key) -> float | None:
            await all_synced(self.store.informers.values())  # "Missing" is said only after a real look.
            return await self.reconcile(key)

        await self.queue.run(when_synced, self.workers)


def with_ready(*conditions: Condition) -> list[Condition]:
    """Adds `Ready`, which repeats the first condition that does not hold."""
    failing = next((each for each in conditions if not each.holds), None)
    return [*conditions, failing.named("Ready") if failing else condition("Ready", True, "Available")]


def no_driver(provider: str) -> str:
    return f"the {provider} driver is not built; add the cluster with source Existing, or try it with `earmark up`"

"""Plans the fleet whenever anything changes, and writes the plan."""

import asyncio
import logging

from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_endpoint import ModelEndpoint
from earmark.controllers.planning.cluster_pods import ClusterPodsReader
from earmark.controllers.planning.plan_writer import PlanWriter
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.connections import Connections
from earmark.controllers.runtime.controller import FLEET_KEY, Controller, resync_seconds
from earmark.controllers.runtime.latest import Output
from earmark.controllers.runtime.store import Store
from earmark.controllers.runtime.terminations import Terminations
from earmark.kube.apis import Key
from earmark.planner.plan import Plan, plan
from earmark.planner.settings import Settings
from earmark.planner.snapshot import FLEET_KINDS, Snapshot, Snapshots

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.15
"""Lets the objects of one `kubectl apply` arrive before any of them is planned."""
_POD_BATCH_SECONDS = 1.0
"""Pods that are planned together get fewer and larger nodes."""
_RETRY_WRITES_SECONDS = 1.0
_FIRST_READ_SECONDS = 10.0
"""The longest that planning waits for a cluster or a reservation that has not been read yet."""
_LONGEST_PAUSE_SECONDS = 0.5
"""The longest that the other controllers are paused for a plan that a team waits for."""
_CONSOLIDATION_REST_SECONDS_PER_REPLICA = 0.005
"""The time between searches for savings, after one that found none."""
_CONSOLIDATION_YIELDS_SECONDS = 300.0
"""A search for savings can take seconds, so it gives way for this long to plans that a team waits for."""


class _SupersededError(Exception):
    """A team has changed a deployment, during a plan that nobody waits for."""


class Planning(Controller):
    """The controller that runs the planner on a thread, writes its plan, and publishes it to the other controllers.

    A plan is urgent when a team has changed a ModelDeployment. It then starts at once, and interrupts one that is not.
    """

    name = "Planning"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clock: Clock,
        settings: Settings,
        may_work: asyncio.Event,
        latest_plan: Output[Plan],
        terminations: Terminations,
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clock = clock
        self.settings = settings
        self.may_work = may_work
        self.latest_plan = latest_plan
        self.terminations = terminations
        self._snapshots = Snapshots(what_if=False, settings=settings)
        self._writer = PlanWriter(store)
        self._cluster_pods = ClusterPodsReader(
            store, connections, lambda: self.queue.add_after(FLEET_KEY, _POD_BATCH_SECONDS)
        )
        self._urgent_plan_wanted = False
        """The event loop sets this while the planner's thread reads it. Nothing else that changes is shared."""
        self._last_plan_seconds = 0.0
        self._consolidate_at: float | None = None
        self._started_at: float | None = None
        self._unread_since: dict[str, float] = {}
        """By a reservation's uid."""
        store.on(FLEET_KINDS, self._changed)

    def _changed(self, stored: Stored) -> None:
        if not isinstance(stored, ModelDeployment):
            self.queue.add_after(FLEET_KEY, _BATCH_SECONDS + self._rest_seconds)
        elif not self._is_planned(stored.key):
            self._urgent_plan_wanted = True
            self.queue.add_after(FLEET_KEY, max(0.0, _BATCH_SECONDS - self._last_plan_seconds))

    def _is_planned(self, key: Key) -> bool:
        """Return whether the last plan saw a deployment as it is now, apart from its status."""
        last_plan, current = self.latest_plan.value, self.store.get(ModelDeployment, key)
        if current is None or last_plan is None or key not in last_plan.deployments:
            return False
        return _planned_parts(last_plan.deployments[key].demand.source) == _planned_parts(current)

    @property
    def _rest_seconds(self) -> float:
        """The delay of a plan that is not urgent. It grows as plans take longer, or a large fleet would never rest."""
        return min(10 * self._last_plan_seconds, 5.0)

    async def reconcile(self, key: Key) -> float:
        if self._awaits_clusters() or self._awaits_reservations():
            return _BATCH_SECONDS
        await self._writer.retry_refused()
        started = self.clock.monotonic()
        cluster_pods, daemons = self._cluster_pods.take(self.latest_plan.value)
        objects = self.terminations.counted_as_ours(self.store.everything(*FLEET_KINDS, ModelEndpoint))
        snapshot = self._snapshots.take(objects, cluster_pods, daemons)
        try:
            result = await self._plan(self._writer.without_refused(snapshot))
        except _SupersededError:
            return _BATCH_SECONDS
        self._last_plan_seconds = self.clock.monotonic() - started
        log.debug("planned seconds=%.3f", self._last_plan_seconds)
        is_written = await self._writer.carry_out(result)
        self.latest_plan.publish(result)
        if not is_written:
            return _RETRY_WRITES_SECONDS
        return max(0.0, (self._consolidate_at or 0.0) - self.clock.monotonic()) + self._rest_seconds

    async def _plan(self, snapshot: Snapshot) -> Plan:
        """Plan on a thread, looking for savings too if that is due. Raise _SupersededError if it must give way."""
        now = self.clock.monotonic()
        is_urgent, self._urgent_plan_wanted = self._urgent_plan_wanted, False
        if self._consolidate_at is None:
            self._consolidate_at = now
        is_overdue = now >= self._consolidate_at + _CONSOLIDATION_YIELDS_SECONDS
        consolidate = is_overdue or (now >= self._consolidate_at and not is_urgent)

        def give_way() -> None:
            if self._urgent_plan_wanted and not (is_urgent or is_overdue):
                raise _SupersededError

        if is_urgent:
            self.may_work.clear()
        end_of_pause = asyncio.get_running_loop().call_later(_LONGEST_PAUSE_SECONDS, self.may_work.set)
        try:
            result = await asyncio.to_thread(plan, snapshot, self.clock.now(), save=consolidate, between_steps=give_way)
        finally:
            end_of_pause.cancel()
            self.may_work.set()
        give_way()
        if consolidate:
            rest = 0 if result.written else _CONSOLIDATION_REST_SECONDS_PER_REPLICA * len(snapshot.replicas)
            self._consolidate_at = self.clock.monotonic() + max(resync_seconds(self.settings), rest)
        return result

    def _awaits_clusters(self) -> bool:
        """Return whether to wait, just after starting, for a running cluster that is not cached yet.

        Nodes that are starting for its pods would otherwise look idle.
        """
        now = self.clock.monotonic()
        if self._started_at is None:
            self._started_at = now if self.connections.since is None else self.connections.since
        if now - self._started_at >= _FIRST_READ_SECONDS:
            return False
        running = [cluster for cluster in self.store.all(InferenceCluster) if cluster.is_ready()]
        return not all(self.connections.get(cluster.name) for cluster in running)

    def _awaits_reservations(self) -> bool:
        """Return whether to wait for a new reservation to be read from its cloud.

        Until its tags are known no pool selects it, and its work would go to rented nodes.
        """
        now = self.clock.monotonic()
        unread = [
            reservation for reservation in self.store.all(CapacityReservation) if reservation.status.state is None
        ]
        self._unread_since = {reservation.uid: self._unread_since.get(reservation.uid, now) for reservation in unread}
        return any(now - since < _FIRST_READ_SECONDS for since in self._unread_since.values())


def _planned_parts(deployment: ModelDeployment) -> object:
    """Return what a plan depends on. The spec is included because a restore of etcd can reuse a generation."""
    return deployment.uid, deployment.generation, deployment.metadata.annotations, deployment.spec

"""NodeGroups: one machine for each node that the plan names, and no machine removed from under a pod."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.core import labels_of
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.node_group import LaunchFailure, NodeGroup, NodeStatus
from earmark.api.reasons import ConditionReason
from earmark.clouds.cloud import CloudError, Instance
from earmark.controllers.nodegroup import nodes, observations, status
from earmark.controllers.nodegroup.budget import RepairBudget
from earmark.controllers.nodegroup.evictions import Evictions
from earmark.controllers.nodegroup.health import Diagnosis, FaultTimer, Health
from earmark.controllers.nodegroup.launches import JoinTimer, LaunchRecord, settings_digest
from earmark.controllers.nodegroup.machines import bind, failure_after, unadvertised_after
from earmark.controllers.nodegroup.revised_group import RevisedGroup
from earmark.controllers.nodegroup.roles import Duty, Role, Roster, assign_roles
from earmark.controllers.nodegroup.spares import Arrivals, leave_to_the_cloud
from earmark.controllers.nodegroup.survey import groups_of, machines_of, shared_faults_of, with_notices
from earmark.controllers.nodegroup.termination import Cause, Terminator
from earmark.controllers.runtime.clock import Clock
from earmark.controllers.runtime.clouds import Clouds
from earmark.controllers.runtime.conditions import unmet, unmet_by_cloud
from earmark.controllers.runtime.connections import Connection, Connections
from earmark.controllers.runtime.controller import RECHECK_SECONDS, Controller
from earmark.controllers.runtime.latest import Latest
from earmark.controllers.runtime.store import Store
from earmark.controllers.runtime.terminations import Terminations
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.errors import ApiError
from earmark.planner.output.pod_totals import PodTotals, pod_totals
from earmark.planner.plan import Plan
from earmark.planner.settings import Settings
from earmark.planner.supply.observed_nodes import is_current
from earmark.workloads.nodes import plain_class

_NOT_ABOUT_THE_LAUNCH = (ConditionReason.NO_CREDENTIALS, ConditionReason.DRIVER_NOT_INSTALLED)
_MAY_MEAN_FULL = ("ReservationFull", "Refused")
"""One of Compute Engine's errors does not tell a full reservation from one that does not match."""
_SETTLED_POLLS = 4
"""A settled group asks the cloud this much less often, since its Nodes will tell of most changes."""


@dataclass
class _Outcome:
    """What one reconcile found and did, for the status."""

    roster: Roster
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    failure: LaunchFailure | None = None
    launches: LaunchRecord | None = None
    trouble: Condition | None = None
    """Takes the place of the `Ready` condition."""
    launch_problem: str | None = None
    revised: RevisedGroup | None = None
    refusal: ApiError | None = None
    """A write to one machine's Node or pods that failed. It is raised once the others are dealt with."""


class NodeGroups(Controller):
    """The controller that launches, repairs and removes the machines of each NodeGroup."""

    name = "NodeGroups"

    def __init__(
        self,
        store: Store,
        connections: Connections,
        clouds: Clouds,
        clock: Clock,
        settings: Settings,
        latest_plan: Latest[Plan],
        terminations: Terminations,
    ) -> None:
        super().__init__()
        self.store = store
        self.connections = connections
        self.clouds = clouds
        self.clock = clock
        self.settings = settings
        self.latest_plan = latest_plan
        self.terminations = terminations
        self._evictions: defaultdict[Key, Evictions] = defaultdict(Evictions)
        self._arrivals: defaultdict[Key, Arrivals] = defaultdict(Arrivals)
        self._timers: defaultdict[Key, FaultTimer] = defaultdict(FaultTimer)
        self._join_timers: defaultdict[Key, JoinTimer] = defaultdict(JoinTimer)
        self._pod_timers: defaultdict[Key, FaultTimer] = defaultdict(FaultTimer)
        self._budgets: defaultdict[str, RepairBudget] = defaultdict(lambda: RepairBudget(settings))
        """By cluster."""
        store.on([NodeGroup], lambda group: self.queue.add(group.key))
        store.on([InferenceClass], self._class_changed)
        connections.on([apis.NODES], self._node_changed)
        connections.on([apis.PODS, apis.RESOURCE_SLICES], self._changed_on_node)

    def _class_changed(self, of_class: Stored) -> None:
        for group in self.store.all(NodeGroup):
            if group.spec.class_name == of_class.name:
                self.queue.add(group.key)

    def _node_changed(self, cluster: str, node: Json, *, unless_settled: bool = False) -> None:
        marks = labels_of(node)
        for group in groups_of(self.store, cluster):
            is_in_pool = group.spec.pool_name == marks.get(labels.POOL)
            is_in_group = marks.get(labels.NODE_GROUP, group.name) == group.name  # An Existing cluster's have no group.
            is_settled = group.status.ready == len(group.status.nodes) == group.spec.size
            is_settled &= not node["spec"].get("unschedulable")  # An eviction there would show a drain.
            if is_in_pool and is_in_group and not (unless_settled and is_settled):
                self.queue.add(group.key)

    def _changed_on_node(self, cluster: str, document: Json) -> None:
        connection = self.connections.get(cluster)
        if connection and (node := connection.get(apis.NODES, ("", document["spec"].get("nodeName") or ""))):
            # Each look costs calls to the cloud, and pods come and go all day.
            self._node_changed(cluster, node, unless_settled=document["kind"] == "Pod")

    def worker_pool(self, key: Key) -> str | None:
        return group.spec.cluster_name if (group := self.store.get(NodeGroup, key)) else None

    async def reconcile(self, key: Key) -> float | None:
        if (group := self.store.get(NodeGroup, key)) is None:
            self._timers.pop(key, None)
            self._join_timers.pop(key, None)
            self._pod_timers.pop(key, None)
            self._evictions.pop(key, None)
            self._arrivals.pop(key, None)
            return None
        cluster = self.store.get(InferenceCluster, group.spec.cluster_name)
        connection = self.connections.get(group.spec.cluster_name)
        if cluster is None or connection is None:
            self._timers.pop(key, None)
            waiting = unmet("Ready", ConditionReason.WAITING_FOR_CLUSTER, "the cluster cannot be reached")
            await self.store.report(group, [waiting])
            return RECHECK_SECONDS
        now, cloud = self.clock.now(), None
        diagnosis = self._diagnose(group, connection, now)  # Even if the cloud fails, so that no recovery is missed.
        try:
            if cloud := await self.clouds.of_cluster(cluster):
                revised = RevisedGroup(cloud, self.store, connection, now)
                await revised.open(cluster, group, self._class_of(cluster, group))
                terminator = Terminator(revised, cluster, group, connection, self.store, now)
                return await self._reconcile_machines(terminator, diagnosis, revised)
        except CloudError as error:
            await self.store.report(group, [unmet_by_cloud("Ready", error)])
            return cloud.poll_seconds if cloud else RECHECK_SECONDS
        if group.deleting and not group.spec.nodes:
            await self.store.remove_finalizer(group)
        else:
            await self._report(group, connection, _Outcome(self._existing_nodes(group, connection, now)), now)
        return None

    def _existing_nodes(self, group: NodeGroup, connection: Connection, now: datetime) -> Roster:
        """Fill the planned nodes from a pool's Nodes, in a cluster whose machines Earmark never launches or removes."""
        pool_nodes = connection.labelled(apis.NODES, labels.POOL, group.spec.pool_name)
        instances = [Instance(node["metadata"]["name"], node["metadata"]["name"]) for node in pool_nodes]
        machines = {
            machine.node_name: machine for machine in machines_of(self.store, connection, group, instances, now)
        }
        bound, _ = bind(group, instances, nodes.busy(connection, now))
        return Roster([Duty(machines[instance.node_name], name, Role.PLANNED) for name, instance in bound.items()])

    def _diagnose(self, group: NodeGroup, connection: Connection, now: datetime) -> Diagnosis:
        cluster = nodes.cached_nodes(connection, self.store.get(InferenceCluster, group.spec.cluster_name))
        names = (node.node_name for node in group.status.nodes)
        unhealthy = {name for name in names if cluster.health_in(group, name) is not Health.HEALTHY}
        in_cluster = shared_faults_of(self.store, group.spec.cluster_name, cluster) if unhealthy else {}
        shared = {name: fault for name, fault in in_cluster.items() if name in unhealthy}
        # No group is reconciled while the control plane is away, so a recovery in that time would go unseen.
        contact = nodes.contact_with(connection), self.store.informers[NodeGroup].interruptions
        overdue = self._timers[group.key].observe(unhealthy - shared.keys(), contact, now, self.settings.repair_time)
        unused = unhealthy - nodes.workloads_on(connection, unhealthy).keys() if unhealthy else unhealthy
        stalled = self._join_timers[group.key].stalled(group, unused, contact, now, self.settings.repair_time)
        return Diagnosis(shared, overdue | stalled)

    async def _reconcile_machines(
        self, terminator: Terminator, diagnosis: Diagnosis, revised: RevisedGroup
    ) -> float | None:
        cloud, group = terminator.cloud, terminator.group
        outcome = _Outcome(await self._assign_roles(terminator, diagnosis), diagnosis, revised=revised)
        digest = settings_digest(terminator.cluster, group, revised.of_class)
        launches = LaunchRecord(group, groups_of(self.store, group.spec.cluster_name), digest, terminator.now)
        outcome.launches, outcome.failure = launches, launches.back_off
        await self._launch(terminator, outcome, revised.of_class)
        await self._advance_machines(terminator, outcome)
        roster = outcome.roster
        launches.note_joins(roster)
        self._budgets[group.spec.cluster_name].release(duty.name for duty in roster.duties if duty.is_ready)
        if group.deleting and not (group.spec.nodes or roster.duties):
            if await terminator.delete_group():
                await self.store.remove_finalizer(group)
                return None
            message = "it is deleted from the cloud once none of its Nodes runs a pod"
            outcome.trouble = unmet("Ready", ConditionReason.DELETING, message)
        await self._report(group, terminator.connection, outcome, terminator.now)
        if outcome.refusal:
            raise outcome.refusal
        is_steady = len(roster.duties) == group.spec.size and not any(duty.is_cordoned for duty in roster.duties)
        return cloud.poll_seconds * (_SETTLED_POLLS if is_steady and not group.deleting else 1)

    async def _assign_roles(self, terminator: Terminator, diagnosis: Diagnosis) -> Roster:
        group, now = terminator.group, terminator.now
        instances = await terminator.cloud.instances(terminator.cluster, group)
        arrived = self._arrivals[group.key].observe(group, {instance.node_name for instance in instances})
        machines = [
            with_notices(self.store, terminator.connection, group, machine, now)
            for machine in machines_of(self.store, terminator.connection, group, instances, now, arrived)
        ]
        self._timers[group.key].reset(machine.node_name for machine in machines if machine.is_with_the_cloud(now))

        def claim_repair(node: str) -> bool:
            cluster_name = group.spec.cluster_name
            return self._budgets[cluster_name].claim(node, groups_of(self.store, cluster_name), now)

        may_be_evicting = group.spec.reservation and _has_leaving_machines(group)
        with_pods = nodes.with_ordinary_pods(terminator.connection) if may_be_evicting else set()
        evicting = self._evictions[group.key].observe(group, machines, with_pods, now)
        roster = assign_roles(group, machines, diagnosis, claim_repair, now, evicting)
        leave_to_the_cloud(group, roster, self.settings.repair_time, now)
        return roster

    async def _launch(self, terminator: Terminator, outcome: _Outcome, of_class: InferenceClass | None) -> None:
        """Ask the cloud for the machines that are missing.

        A failure to grow must not hide the machines that there are, or stop others from being removed.
        """
        cloud, cluster, group, now = terminator.cloud, terminator.cluster, terminator.group, terminator.now
        if of_class is None:
            outcome.launch_problem = f"InferenceClass {group.spec.class_name} cannot be read"
            outcome.trouble = unmet("Ready", ConditionReason.WAITING_FOR_CLASS, outcome.launch_problem)
            return
        is_retired = group.deleting or of_class.spec.instance_type != group.spec.instance_type
        if is_retired:
            outcome.launch_problem = "the node group is no longer offered"
        elif outcome.failure and now < outcome.failure.retry_time:
            outcome.launch_problem = outcome.failure.message
        to_launch, held_back = outcome.launches.permitted(outcome.roster) if outcome.launches else (0, None)
        outcome.launch_problem = outcome.launch_problem or held_back
        # The cloud counts the machines that are leaving too. With none to launch, it withdraws any beyond the spec.
        size = len(outcome.roster.duties) + to_launch if to_launch else group.spec.size
        if outcome.roster.vacant_nodes and self._waits_for_a_drain(group):
            to_launch, size = 0, min(size, len(outcome.roster.duties))
        size = 0 if outcome.launch_problem else size
        needs_no_setup = is_retired or not (group.spec.size or group.status.nodes)
        failed: CloudError | None = None
        try:
            # A launch that is still unmet may be the cloud's own, and must then not be withdrawn.
            may_resize = (to_launch and size) or not outcome.roster.cloud_is_replacing
            if (needs_no_setup or await cloud.ensure_group(cluster, group, of_class)) and may_resize:
                await cloud.resize(cluster, group, size)
        except CloudError as error:
            failed = error
            outcome.trouble, outcome.launch_problem = (
                unmet_by_cloud("Ready", error),
                str(error),
            )
        if to_launch and size:
            outcome.roster = await self._assign_roles(terminator, outcome.diagnosis)
        if failed and self._should_back_off(failed, group, outcome.roster):
            outcome.failure = failure_after(outcome.failure, failed.kind, str(failed), now)

    def _class_of(self, cluster: InferenceCluster, group: NodeGroup) -> InferenceClass | None:
        if class_name := group.spec.class_name:
            return self.store.get(InferenceClass, class_name)
        return plain_class(group, cluster.spec.cluster.source)

    def _should_back_off(self, error: CloudError, group: NodeGroup, roster: Roster) -> bool:
        """Return whether to give up on this offering for now. A slot that our own node will free is worth the wait."""
        reservation = self._reservation_of(group)
        if error.kind in _MAY_MEAN_FULL and reservation and self.terminations.in_reservation(reservation):
            return False
        if ConditionReason(error.kind) is ConditionReason.RESERVATION_FULL and group.spec.reservation:
            return roster.vacant_nodes > 0 and not self._is_draining_a_slot(group)
        return roster.to_launch > 0 and not error.is_passing and error.kind not in _NOT_ABOUT_THE_LAUNCH

    def _reservation_of(self, group: NodeGroup) -> CapacityReservation | None:
        return self.store.get(CapacityReservation, group.spec.reservation.name) if group.spec.reservation else None

    def _waits_for_a_drain(self, group: NodeGroup) -> bool:
        """Return whether a launch is sure to fail until one of our machines has left the group's reservation.

        A cloud that was asked would go on trying, and report its failures even after the slot had been filled.
        """
        reservation = self._reservation_of(group)
        return reservation is not None and reservation.status.available == 0 and self._is_draining_a_slot(group)

    def _is_draining_a_slot(self, group: NodeGroup) -> bool:
        """Return whether any group has a machine in this one's reservation that the plan has given up."""
        assert group.spec.reservation
        return any(
            _has_leaving_machines(peer)
            for peer in self.store.all(NodeGroup)
            if peer.spec.reservation and peer.spec.reservation.id == group.spec.reservation.id
        )

    async def _advance_machines(self, terminator: Terminator, outcome: _Outcome) -> None:
        """Take each machine's next step, and strike those that were terminated from the roster."""
        roster = outcome.roster
        for duty in roster.duties.copy():
            if duty in roster.successors and not duty.machine.is_busy:
                continue
            has_somewhere = self._has_somewhere(terminator.connection, terminator.cluster.name, duty.machine.node_name)
            try:
                cause = await terminator.advance(duty, roster, outcome.diagnosis, has_somewhere)
            except CloudError as error:  # It stays in the status, and holds up no other machine.
                outcome.trouble = unmet_by_cloud("Ready", error)
                continue
            except ApiError as error:
                outcome.refusal = error
                continue
            if cause:
                roster.duties.remove(duty)
                if reservation := self._reservation_of(terminator.group):
                    self.terminations.record(reservation)
            if cause is Cause.FAILED_LAUNCH and outcome.launches:
                outcome.failure = outcome.launches.note_failure(duty.machine, outcome.failure)
                self._join_timers[terminator.group.key].reset([duty.name])  # Its next machine gets the whole time.

    def _has_somewhere(self, connection: Connection, cluster: str, node_name: str) -> Callable[[Key], bool]:
        """Return a test of whether the plan saw a pod on this Node and chose to move it, to a node that is ready."""
        moving: set[Key] | None = None

        def has_somewhere(pod_key: Key) -> bool:
            nonlocal moving
            if moving is None:  # Few machines are ever asked about.
                groups, plan = groups_of(self.store, cluster), self.latest_plan.value
                read_node = partial(nodes.read_node, connection)
                moving = observations.free_to_move(plan, cluster, groups, node_name, read_node) if plan else set()
            return pod_key in moving

        return has_somewhere

    def _node_statuses(
        self, group: NodeGroup, connection: Connection, roster: Roster, now: datetime, *, is_launched: bool
    ) -> list[NodeStatus]:
        """Return the machines' entries: those of the planned nodes in the spec's order, and then the others."""
        with_pods, plan = nodes.with_ordinary_pods(connection), self.latest_plan.value
        totals = pod_totals(plan.snapshot, group.spec.cluster_name) if plan and with_pods else {}
        position = {name: index for index, name in enumerate(group.spec.nodes)}
        statuses = []
        for duty in sorted(roster.duties, key=lambda duty: position.get(duty.name, len(position))):
            node_name = duty.machine.node_name
            held = totals.get(node_name, PodTotals())
            may_be_new = is_launched and node_name not in with_pods
            of_pods = {
                "new_until": observations.new_until(duty.machine, self.settings, now) if may_be_new else None,
                "has_pods": node_name in with_pods or None,
                "pod_gpus": dict(held.gpus),
                "pod_requests": dict(held.requests),
                "pod_devices": dict(held.devices),
            }
            statuses.append(status.node_status(duty, now).model_copy(update=of_pods))
        return statuses

    def _observed(
        self,
        group: NodeGroup,
        connection: Connection,
        roster: Roster,
        statuses: list[NodeStatus],
        of_class: InferenceClass | None,
    ) -> Json:
        """Return the status's `observedNode`, if it has one."""
        record = group.status.observed_node
        if cluster := self.store.get(InferenceCluster, group.spec.cluster_name):
            healthy = {duty.machine.node_name for duty in roster.duties if duty.machine.health is Health.HEALTHY}
            current = [node.node_name for node in statuses if node.node_name in healthy and is_current(node)]
            present = nodes.observe(connection, observations.sample(current, record))
            record = observations.observed_after(group, cluster, of_class, present)
        return {"observedNode": record.dump()} if record else {}

    def _unbound(self, group: NodeGroup, connection: Connection, now: datetime) -> Json:
        """Return the status's `unboundPods`, if it has any."""
        records = group.status.unbound_pods
        if plan := self.latest_plan.value:
            read_node, timer = partial(nodes.read_node, connection), self._pod_timers[group.key]
            patience, contact = observations.patience(self.settings), nodes.contact_with(connection)
            waiting = observations.waiting_pods(plan, group, read_node)
            overdue = [waiting[key] for key in sorted(timer.observe(waiting, contact, now, patience))]
            records = observations.unbound_after(plan, group, overdue, read_node, now)
        return {"unboundPods": [record.dump() for record in records]} if records else {}

    async def _report(self, group: NodeGroup, connection: Connection, outcome: _Outcome, now: datetime) -> None:
        roster, failure = outcome.roster, outcome.failure
        statuses = self._node_statuses(group, connection, roster, now, is_launched=outcome.revised is not None)
        usable = nodes.usable(connection, group, {node.node_name for node in statuses})
        # A machine that could not be uncordoned would take none of the pods that wait for it.
        statuses = [node.model_copy(update={"ready": node.ready and node.node_name in usable}) for node in statuses]
        ready = sum(node.ready for node in statuses)
        fields: Json = {"nodes": [node.dump() for node in statuses], "ready": ready}
        if roster.cloud_is_updating:
            fields["cloudIsUpdating"] = True
        has_a_new_node = ready > group.status.ready  # That ends the run of failures.
        if failure and (now < failure.retry_time or not has_a_new_node):
            fields["launchFailure"] = failure.dump()
        fields |= outcome.launches.fields if outcome.launches else {}
        lacking = nodes.lacking(connection, group, usable, now - self.settings.settling_time)
        if unadvertised := unadvertised_after(group.status.unadvertised, lacking, now):
            fields["unadvertised"] = unadvertised.dump()
        if outcome.revised:
            fields["revisions"] = outcome.revised.recorded
            fields |= self._observed(group, connection, roster, statuses, outcome.revised.of_class)
            fields |= self._unbound(group, connection, now)
        conditions = (
            outcome.trouble or status.ready_condition(ready, group.spec.size, failure, now),
            status.advertised_condition(unadvertised) if unadvertised else None,
            status.health_condition(roster, outcome.diagnosis, outcome.launch_problem),
            status.drained_condition(roster, self.settings.repair_time, now),
            *(outcome.revised.problems if outcome.revised else ()),
        )
        await self.store.report(group, filter(None, conditions), fields)


def _has_leaving_machines(group: NodeGroup) -> bool:
    """Return whether a machine that the plan gave up is about to go. One under maintenance may stay for hours."""
    planned = set(group.spec.nodes)
    given_up = (node for node in group.status.nodes if node.name not in planned and not node.spare_since)
    return any(not (node.notice_since and node.notice and node.notice.kind == "HostMaintenance") for node in given_up)

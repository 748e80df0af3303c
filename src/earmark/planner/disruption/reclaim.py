"""Finds the work that may take GPUs from other work, and the victims that would give it room.

An owner within its guarantee takes from borrowers, a model from backfill pods, and a deployment that preempts from work
of a lower priority. Each search runs in a preview of the state, and `evictor` then does what can be done now.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial

from earmark.planner.demand.cluster_pods import Pod
from earmark.planner.demand.replicas import Replica
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.disruption.budgets import STUCK_AFTER
from earmark.planner.disruption.claimants import Claimant, Preview
from earmark.planner.disruption.evictor import Evictor
from earmark.planner.disruption.sharing import Sharing, Waiting, preferring
from earmark.planner.disruption.simulate import Simulator
from earmark.planner.disruption.victims import Backfill, Borrowers, LowerPriority, Unreserved
from earmark.planner.disruption.within_limits import make_room_within_limits
from earmark.planner.refusals import Reason
from earmark.planner.scheduling.pods.offering_index import offering_index_for
from earmark.planner.scheduling.pods.scheduler import PodScheduler
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import Node, NodePhase
from earmark.planner.state.usage import Charge
from earmark.planner.supply.gpus import gpus_of_pod


class Reclaim:
    """The steps of a plan that come before the optimiser, and the one for work that it could not place."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._state, self._rollout = simulator, simulator.state, simulator.rollout
        self._supply, self._quotas = simulator.state.supply, simulator.state.quotas
        self.evictor, self._sharing = Evictor(simulator), Sharing(simulator.state, simulator.rollout)
        # One object for each owner or priority, since searches are shared by those who have the same victims.
        self._borrowers = cache(partial(Borrowers, simulator, self.evictor.deadlines))
        self._backfill = cache(partial(Backfill, simulator, self.evictor.deadlines))
        self._lower_priority = cache(partial(LowerPriority, simulator, self.evictor.deadlines))
        self._has_backfill = any(
            self._quotas.is_backfill(pod)
            for scheduler in simulator.schedulers.values()
            if self._quotas or any(needs.priority < 0 for needs in scheduler.nodes.all_needs)
            for pod in scheduler.nodes.cluster_pods.pods
        )
        self._has_evicted = False

    def before_placing(self) -> bool:
        """Share out and take back reserved room. Returns whether any work was displaced."""
        if not (self._quotas or self._has_backfill):
            return False
        may_evict = self._simulator.to_the_end or not self._has_evicted
        self._has_evicted = True
        if may_evict and self._has_backfill:
            self._evict_unreserved()
        self._rollout.divide_limits()
        changed = (
            may_evict
            and self._has_backfill
            and make_room_within_limits(self._simulator, self.evictor, backfill_only=True)
        )
        waiting = self._sharing.waiting()
        owners = self._sharing.place_owners(waiting, self.evictor.promised_to)
        if may_evict and self._quotas.owners:
            self._place_owners_pods(waiting)
            changed |= self._search(lambda preview: self._for_owners(preview, owners))
        self._sharing.place_borrowers(waiting)
        if may_evict and self._has_backfill:
            changed |= self._search(lambda preview: self._for_models(preview, waiting))
        return changed

    def preempt(self) -> bool:
        """Make room for the deployments that preempt and still lack replicas. Returns whether any was found."""
        changed = bool(self._quotas) and make_room_within_limits(self._simulator, self.evictor, backfill_only=False)
        if self._quotas and self._has_backfill:  # Only placing shows which replicas a limit on cost keeps out.
            changed |= make_room_within_limits(self._simulator, self.evictor, backfill_only=True)
        lacking = [each for each in self._rollout.unsettled if each.to_place > 0 and each.demand.preempts]
        return (bool(lacking) and self._search(lambda preview: self._by_priority(preview, lacking))) or changed

    def _evict_unreserved(self) -> None:
        """Evict the backfill that would otherwise keep a node at the on-demand price once its reservation has ended."""
        victims = Unreserved(self._simulator, self.evictor.deadlines)
        for node in [node for group in self._state.groups.values() if group.lapsed for node in group.nodes.values()]:
            for pod in [pod for pod in node.pods if victims.may_take(pod, node)]:
                self.evictor.evict(victims, pod, node)

    def _search(self, find: Callable[[Preview], None]) -> bool:
        preview, mark = Preview(self._simulator), self._state.mark()
        find(preview)
        self._state.undo(mark)
        if preview.rooms:
            self._simulator.count_under_way()
        return bool(preview.rooms) and self.evictor.carry_out(preview.rooms)

    # Owners

    def _place_owners_pods(self, waiting: list[Waiting]) -> None:
        """Pack owners' pods into free room together, unless owners' replicas may need that room first.

        A team with pods in several clusters is left to `_for_pods`, which ranks them all.
        """
        schedulers, unused = self._simulator.schedulers.values(), self._state.quota_rules.unused_guarantees
        if any(one.deployment.to_place > 0 and any(unused(one.deployment.demand.key[0])) for one in waiting):
            return
        in_each = ({quota for pod in one.waiting for quota in self._quotas.of(pod.namespace)} for one in schedulers)
        clusters = Counter(itertools.chain(*in_each))
        later = {name for quota, count in clusters.items() if count > 1 for name in quota.source.spec.namespaces}
        for scheduler in schedulers:
            if not scheduler.nodes.evictions:
                scheduler.use_guarantees(but_for=later)

    def _for_owners(self, preview: Preview, waiting: list[Waiting]) -> None:
        """Serve the replicas that owners lack, their pending pods, their rollouts, and then what they rent."""
        for one in waiting:
            otherwise = tuple(mask & self._supply.reserved for mask in one.masks)
            self._within_guarantees(preview, one.deployment, one.masks, [None] * one.deployment.to_place, otherwise)
        self._for_pods(preview)
        unused = self._state.quota_rules.unused_guarantees
        namespaces = {name for quota in self._quotas.all for name in quota.source.spec.namespaces if any(unused(name))}
        owners = [each for key, each in self._simulator.deployments.items() if key[0] in namespaces]
        owners = [each for each in sorted(owners, key=lambda each: -each.demand.priority) if not each.demand.problem]
        for deployment in filter(self._is_due_to_surge, owners):
            masks = self._rollout.masks(deployment)
            self._within_guarantees(preview, deployment, masks, [None], masks, ceiling=math.inf)
        making_room = {self._quotas.of(each.demand.key[0]) for each in owners if self._is_making_room(each)}
        owners = [
            each for each in owners if self._may_move_back and self._quotas.of(each.demand.key[0]) not in making_room
        ]
        rented = {deployment: list(self._rented(deployment)) for deployment in owners}
        for deployment in sorted(filter(rented.get, rented), key=self._dearest_first):
            self._within_guarantees(preview, deployment, self._simulator.masks(deployment), [*rented[deployment]])

    def _is_making_room(self, deployment: DeploymentState) -> bool:
        """Return whether a replica is leaving a shared reservation for other work, which a return would keep out."""
        now = self._simulator.calendar.now
        return any(
            move.reason.reason is Reason.MAKING_ROOM and now - (move.started or now) < STUCK_AFTER
            for old, move in deployment.leaving.items()
            if any(node.reservation in self._quotas.owners for node in self._state.nodes_of([old]))
        )

    def _dearest_first(self, deployment: DeploymentState) -> tuple[float, int]:
        """Rank rented work as savings do, or it and its team's cheaper work would displace each other in turn."""
        demand = deployment.demand
        rent = self._rollout.admission.least_rent(demand.engines, self._rollout.masks(deployment))
        return -round(rent / max(1, demand.devices), 6), -demand.devices

    def _within_guarantees(
        self,
        preview: Preview,
        deployment: DeploymentState,
        masks: tuple[int, ...],
        replicas: list[Replica | None],
        otherwise: tuple[int, ...] = (),
        ceiling: float = 0,
    ) -> None:
        """Take room for as many replicas as the guarantees cover: rented ones, or for each None a new one."""
        demand, ceiling = deployment.demand, math.inf if len(masks) > 1 else ceiling
        for quota, there, count in self._sharing.within_guarantees(demand, masks) if replicas and all(masks) else ():
            if replicas and replicas[0] and any(mask & ~self._supply.reserved for mask in there):
                continue  # Some engine would still be rented for, and a saving could move the replica out again.
            for left in range(min(count, len(replicas)), 0, -1):
                victims = self._borrowers(quota, frees_pools=replicas[0] is None).wanting(left * demand.devices)
                claimant = Claimant(demand.key[0], demand.engines, there, victims, deployment, replicas[0])
                if not preview.take(claimant, otherwise=otherwise, ceiling=ceiling, is_contested=True):
                    break
                del replicas[0]

    def _is_due_to_surge(self, deployment: DeploymentState) -> bool:
        """Return whether a rollout wants a new replica beside the old ones, and would otherwise stop one first."""
        is_between_steps = deployment.missing == 0 and all(map(self._state.is_routed, deployment.staying))
        return bool(deployment.outdated) and is_between_steps and all(map(self._state.is_ready, deployment.outdated))

    @property
    def _may_move_back(self) -> bool:
        return self._simulator.settings.budget > 0

    def _rented(self, deployment: DeploymentState) -> Iterator[Replica]:
        """Yield a deployment's replicas that are wholly on rented nodes, and that nobody has objected to moving."""
        if deployment.missing < 0:
            return
        replacements = deployment.replacements.values() if deployment.leaving else ()
        for replica in deployment.staying:
            nodes = self._state.nodes_of([replica])
            if nodes and all(node.is_rented and node.phase is not NodePhase.DRAINING for node in nodes):
                objections = (self._simulator.blockers.against_displacing(replica, node) for node in nodes)
                if replica not in replacements and not any(objections):
                    yield replica

    def _for_pods(self, preview: Preview) -> None:
        """Serve owners' pending pods by priority. Those that go elsewhere keep their share of the team's limit."""
        schedulers, priority_of = self._simulator.schedulers.values(), self._quotas.priority_of
        pods = {pod: each for each in schedulers for pod in each.waiting if self._quotas.of(pod.namespace)}
        ahead = Counter[str]()
        for _, alike in itertools.groupby(sorted(pods, key=lambda pod: -priority_of(pod)), key=priority_of):
            left = [pod for pod in alike if pod.is_urgent and not self._for_pod(preview, pod, pods[pod], ahead)]
            for pod in left:
                ahead[pod.namespace] += gpus_of_pod(self._supply, pod.needs.shape)

    def _for_pod(self, preview: Preview, pod: Pod, scheduler: PodScheduler, ahead: Counter[str]) -> bool:
        rules, gpus = self._state.quota_rules, gpus_of_pod(self._supply, pod.needs.shape)
        for place, quota, unused in rules.unused_guarantees(pod.namespace) if gpus else ():
            allowed = offering_index_for(self._supply, scheduler.nodes.cluster, [pod.needs]).allowed(pod.needs)
            mask = allowed & self._supply.by_reservation.get(place, 0) & self._state.open
            if gpus <= unused and mask and not rules.refusal(pod.namespace, Charge(gpus + ahead[pod.namespace])):
                engines, victims = (EngineShape((pod.needs.shape,)),), self._borrowers(quota).wanting(gpus)
                if preview.take_for_pod(Claimant(pod.namespace, engines, (mask,), victims, pod=(pod, scheduler))):
                    return True
        return False

    # Models against backfill

    def _for_models(self, preview: Preview, waiting: list[Waiting]) -> None:
        """Give backfill pods' GPUs to missing replicas, whose teams take turns, and then to those that are rented."""
        reserved = (node for each in self._simulator.schedulers.values() for node in each.nodes.with_pods())
        groups = {node.group for node in reserved if node.reservation and any(map(self._quotas.is_backfill, node.pods))}
        places = {group.reservation_id for group in groups if group.reservation_id}
        offerings = sum(self._supply.by_reservation.get(place, 0) for place in places)
        left = {one: one.deployment.to_place for one in waiting if any(mask & offerings for mask in one.masks)}
        taken = Counter[str]()
        queue = [(self._sharing.need(one), 0, turn, one) for turn, one in enumerate(left) if left[one] > 0]
        heapq.heapify(queue)
        while queue:
            need, queued_with, turn, one = heapq.heappop(queue)
            demand = one.deployment.demand
            if queued_with == taken[demand.key[0]]:
                victims = self._backfill(demand.priority).wanting(left[one] * demand.devices)
                masks = self._rollout.admission.without_closed(demand, preferring(one.masks, offerings))
                claimant = Claimant(demand.key[0], demand.engines, masks, victims, one.deployment)
                left[one] = left[one] - 1 if preview.take(claimant, otherwise=one.masks) else 0
                taken[demand.key[0]] += one.gpus
            if left[one]:
                heapq.heappush(queue, (need, taken[demand.key[0]], turn, one))
        contested = self._wanted_by_backfill()
        if self._may_move_back and offerings | contested:
            self._for_rented_nodes(preview, offerings, contested)

    def _wanted_by_backfill(self) -> int:
        """Return the reserved offerings whose free room pending backfill pods would take."""
        wanted = 0
        for cluster, scheduler in self._simulator.schedulers.items():
            for needs in {pod.needs for pod in scheduler.waiting if self._quotas.is_backfill(pod)}:
                wanted |= offering_index_for(self._supply, cluster, [needs]).allowed(needs)
        return wanted & self._supply.reserved & (self._state.growable | self._state.with_room(1))

    def _for_rented_nodes(self, preview: Preview, offerings: int, contested: int) -> None:
        """Empty rented nodes onto backfill pods' GPUs, the dearest first and as many as the fleet's budget allows."""
        simulator, state = self._simulator, self._state
        simulator.count_under_way()
        nodes = (node for node in state.nodes() if node.is_rented and node.replicas and not node.pods)
        moving: set[Replica] = set()
        for node in sorted(nodes, key=lambda node: (-node.group.cost / len(node.replicas), node.name)):
            replicas = [replica for replica in node.replicas if replica not in moving]
            if (moving and not simulator.budgets.spare(Replica) > len(moving)) or not simulator.budgets.has_room(
                Replica
            ):
                return
            if node.phase is not NodePhase.OPEN or not all(self._is_at_rest(replica, node) for replica in replicas):
                continue
            mark, rooms = state.mark(), dict(preview.rooms)
            if (
                all(self._take_for_rented(preview, replica, offerings, contested) for replica in replicas)
                and preview.rooms != rooms
            ):
                moving.update(replicas)
            else:
                state.undo(mark)
                preview.rooms = rooms

    def _is_at_rest(self, replica: Replica, node: Node) -> bool:
        deployment = self._simulator.deployments.get(replica.deployment_key)
        if deployment is None or deployment.demand.problem or self._simulator.blockers.blocker(replica, node):
            return False
        return (
            deployment.missing >= 0
            and replica in deployment.staying
            and replica not in deployment.replacements.values()
        )

    def _take_for_rented(self, preview: Preview, replica: Replica, offerings: int, contested: int) -> bool:
        deployment = self._simulator.deployments[replica.deployment_key]
        demand, masks = deployment.demand, self._simulator.masks(deployment)
        there = tuple(mask & (offerings | contested) for mask in masks)
        victims = self._backfill(demand.priority).wanting(demand.devices)
        otherwise = tuple(mask & self._supply.reserved for mask in masks)
        claimant = Claimant(demand.key[0], demand.engines, there, victims, deployment, replica)
        return all(there) and preview.take(claimant, otherwise=otherwise, is_contested=bool(there[0] & contested))

    # Priority

    def _by_priority(self, preview: Preview, lacking: list[DeploymentState]) -> None:
        for deployment in sorted(lacking, key=lambda each: (-each.demand.priority, -each.demand.devices)):
            demand, pending = deployment.demand, self._rollout.pending(deployment)
            for left in range(pending.replicas if pending else 0, 0, -1):
                assert pending
                victims = self._lower_priority(demand.priority).wanting(left * demand.devices)
                claimant = Claimant(demand.key[0], demand.engines, pending.masks, victims, deployment)
                if not preview.take(claimant, ceiling=math.inf):
                    break

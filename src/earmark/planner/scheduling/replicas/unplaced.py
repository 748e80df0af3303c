"""Why a replica has nowhere to go, in one sentence."""

from collections.abc import Iterator, Sequence
from itertools import chain

from earmark.api.reasons import ConditionReason, Problem
from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import QUOTA_LIMITS, Reason, Refusal, counted, plural
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.scheduling.replicas.greedy import quote
from earmark.planner.state.backoffs import backoff_problem, backoff_refusals
from earmark.planner.state.deployments import KeptOff
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.state.quota_rules import gpu_limit_refusal
from earmark.planner.supply import hard_rules
from earmark.planner.supply.offerings import Offering


def refusals(
    state: FleetState, demand: Demand, engine: EngineShape, clusters: dict[str, int], among: int, kept_off: KeptOff = ()
) -> Iterator[tuple[int, Refusal]]:
    """Yield the first thing that rules out each offering `among` a mask. One that is not listed could take it."""
    spread = Refusal(Reason.CLUSTER_ALREADY_USED, f"minClusters is {demand.min_clusters}, and {len(clusters)} in use")
    rules = chain(
        hard_rules.refusals(state.supply, demand.constraints, engine),
        state.closures(),
        backoff_refusals(state.supply, demand),
        kept_off,
        [(barred(state, demand, clusters), spread)],
    )
    for mask, refusal in rules:
        if mask & among:
            yield mask & among, refusal
            among &= ~mask
    for offering in state.supply.among(among):
        if quote(state, offering, engine, 0) is None:
            yield offering.bit, state.why_no_room(offering, _nodes_wanted(state, offering, engine))


def _nodes_wanted(state: FleetState, offering: Offering, engine: EngineShape) -> int:
    group = state.group(offering)
    idle = len(group.rooms.get(group.machine.capacity, ()))
    return max(group.machine.fewest_nodes(engine) - idle, state.headroom(offering) + 1)


def why_unplaced(
    state: FleetState, demand: Demand, clusters: dict[str, int], replicas: int, kept_off: KeptOff = ()
) -> Problem:
    """Say why this many of a deployment's replicas have no nodes, with the offerings counted by reason."""
    if demand.problem:
        return demand.problem
    supply, no_room = state.supply, f"No room for {plural(replicas, 'replica')}"
    if not supply.pools:
        return Problem(ConditionReason.NO_CLUSTERS, f"{no_room}: no InferenceCluster has a node pool.")
    found = _refusals_of_replica(state, demand, clusters, kept_off)
    on_selected_clusters = [refusal for refusal, _ in found if refusal.reason is not Reason.CLUSTER_NOT_SELECTED]
    if {refusal.reason for refusal in on_selected_clusters} == {Reason.SELECTOR_FAILED}:
        message = f"The selector fails on every device; {on_selected_clusters[0].detail}"
        return Problem(ConditionReason.INVALID_NODE_SELECTOR, message)
    for pool in supply.pools.values():
        if not pool.offerings:
            is_selected = set(demand.constraints.cluster_labels or ()) <= pool.cluster.metadata.labels.items()
            found.append((pool.refusal if is_selected else Refusal(Reason.CLUSTER_NOT_SELECTED), 1))
    devices = plural(replicas * sum(engine.devices for engine in demand.engines), "device")
    offerings = plural(sum(count for _, count in found), "offering")
    message = f"{no_room} ({devices}) in {offerings}: {counted(found)}."
    if any(refusal.reason is Reason.START_BACKOFF for refusal, _ in found) and (backoff := backoff_problem(demand)):
        is_everywhere = any(entry.cluster is None for entry in demand.backoffs)
        return backoff if is_everywhere else Problem(backoff.reason, f"{backoff.message} {message}")
    is_limited = any(refusal.reason in QUOTA_LIMITS for refusal, _ in found)
    return Problem(
        ConditionReason.QUOTA_LIMIT_REACHED if is_limited else ConditionReason.INSUFFICIENT_CAPACITY, message
    )


def why_waiting(state: FleetState, awaited: Sequence[Refusal], over_limit: int, gpus: int, namespace: str) -> list[str]:
    """Say why replicas of this many GPUs are not placed although there may be room, in a sentence for each cause."""
    sentences = [f"Waiting with {plural(len(awaited), 'replica')}: {max(awaited)}."] if awaited else []
    if over_limit:
        held = {quota: state.usage.total(quota).gpus for quota in state.quotas.of(namespace)}
        quota = min(held, key=lambda quota: quota.max_gpus - held[quota])
        refusal = gpu_limit_refusal(quota, held[quota], held[quota] + (over_limit + len(awaited)) * gpus)
        sentences.append(f"No quota for {plural(over_limit, 'replica')}: {refusal}.")
    return sentences


def _refusals_of_replica(
    state: FleetState, demand: Demand, clusters: dict[str, int], kept_off: KeptOff
) -> list[tuple[Refusal, int]]:
    """Count, on each cluster, the refusals of the first engine that has no place there."""
    supply = state.supply
    found: list[tuple[int, Refusal]] = []
    remaining = supply.everything
    for engine in demand.engines:
        refused = list(refusals(state, demand, engine, clusters, remaining, kept_off))
        possible = remaining & ~sum(mask for mask, _ in refused)
        hopeless = remaining & sum(mask for mask in supply.by_cluster.values() if not mask & possible)
        found += [(mask & hopeless, refusal) for mask, refusal in refused if mask & hopeless]
        remaining &= ~hopeless
    if remaining:
        found.append((remaining, Refusal(Reason.NO_ROOM_TOGETHER)))
    return [(refusal, mask.bit_count()) for mask, refusal in found]

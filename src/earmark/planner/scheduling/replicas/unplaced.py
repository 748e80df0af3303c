"""Why a replica has nowhere to go, in one sentence."""

from collections.abc import Iterator
from itertools import chain

from earmark.planner.demand.deployments import Demand
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import Refusal, counted, plural
from earmark.planner.scheduling.replicas.attempt import barred
from earmark.planner.scheduling.replicas.greedy import quote
from earmark.planner.state.fleet_state import FleetState
from earmark.planner.supply import hard_rules
from earmark.planner.supply.machines import SELECTOR_FAILED
from earmark.planner.supply.offerings import Offering


def refusals(
    state: FleetState, demand: Demand, engine: EngineShape, clusters: dict[str, int], among: int
) -> Iterator[tuple[int, Refusal]]:
    """The first thing that rules out each offering. One that is not listed could take the engine."""
    spread = Refusal("cluster already used", f"minClusters is {demand.min_clusters}, and {len(clusters)} in use")
    rules = chain(
        hard_rules.refusals(state.supply, demand.policy, engine),
        state.closures(),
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


def why_unplaced(state: FleetState, demand: Demand, clusters: dict[str, int], replicas: int) -> tuple[str, str]:
    """A condition's reason and message."""
    if demand.problem:
        return demand.problem
    supply = state.supply
    if not supply.pools:
        return "NoClusters", f"No room for {plural(replicas, 'replica')}: no InferenceCluster has a node pool."
    found = _by_replica(state, demand, clusters)
    failures = [each for each, _ in found if each.rule == SELECTOR_FAILED]
    machines_tried = [each for each, _ in found if each.rule != "clusterSelector not matched"]
    if failures and len(failures) == len(machines_tried):
        return "InvalidNodeSelector", f"The selector fails on every device; {failures[0].detail}"
    for pool in supply.pools.values():
        if not pool.offerings:
            chosen = set(demand.policy.cluster_labels) <= pool.cluster.metadata.labels.items()
            found.append((pool.refusal if chosen else Refusal("clusterSelector not matched"), 1))
    devices = plural(replicas * sum(engine.devices for engine in demand.engines), "device")
    offerings = plural(sum(count for _, count in found), "offering")
    return (
        "InsufficientCapacity",
        f"No room for {plural(replicas, 'replica')} ({devices}) in {offerings}: {counted(found)}.",
    )


def _by_replica(state: FleetState, demand: Demand, clusters: dict[str, int]) -> list[tuple[Refusal, int]]:
    """On each cluster, the refusals of the first engine that has no place there."""
    supply = state.supply
    found: list[tuple[int, Refusal]] = []
    remaining = supply.everything
    for engine in demand.engines:
        refused = list(refusals(state, demand, engine, clusters, remaining))
        possible = remaining & ~sum(mask for mask, _ in refused)
        hopeless = remaining & sum(mask for mask in supply.by_cluster.values() if not mask & possible)
        found += [(mask & hopeless, refusal) for mask, refusal in refused if mask & hopeless]
        remaining &= ~hopeless
    if remaining:
        found.append((remaining, Refusal("room for each engine but not for all together")))
    return [(refusal, mask.bit_count()) for mask, refusal in found]

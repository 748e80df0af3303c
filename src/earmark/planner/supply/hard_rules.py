"""Which offerings a deployment may use. Each rule gives its own refusals, so a plan and its explanation agree."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from earmark.api.engines import Toleration
from earmark.api.node_pool import Taint
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.deployments import Policy
from earmark.planner.demand.shapes import EngineShape
from earmark.planner.refusals import Refusal
from earmark.planner.supply.reservations import is_reclaimed, namespaces_allowed
from earmark.planner.supply.supply import Supply

Refused = Iterator[tuple[int, Refusal]]
"""Sets of offerings, each with the reason that rules it out."""
Question = tuple[Callable[[Supply, Any], Refused], Hashable]


def _cluster_selector(supply: Supply, wanted: tuple[tuple[str, str], ...]) -> Refused:
    for name, mask in supply.by_cluster.items():
        present = supply.clusters[name].metadata.labels
        if missing := next((f"{key}={value}" for key, value in wanted if present.get(key) != value), None):
            yield mask, Refusal("clusterSelector not matched", f"needs {missing}")


def _taints(supply: Supply, asked: tuple[tuple[Toleration, ...], bool]) -> Refused:
    tolerations, running = asked

    def untolerated(taints: list[Taint]) -> Taint | None:
        return first_untolerated((each for each in taints if each.effect == "NoExecute" or not running), tolerations)

    for pool, mask in supply.by_pool.items():
        if taint := untolerated(pool.cluster.spec.taints):
            yield mask, Refusal("taint not tolerated", f"{taint.key}:{taint.effect} on cluster {pool.cluster.name}")
        elif taint := untolerated(pool.spec.taints):
            yield mask, Refusal("taint not tolerated", f"{taint.key}:{taint.effect} on pool {pool.name}")


def _access(supply: Supply, namespace: str) -> Refused:
    for reservation_id, aliases in supply.aliases.items():
        for each in aliases:
            if (allowed := namespaces_allowed([each])) is not None and namespace not in allowed:
                refusal = Refusal("no access to the reservation", f"{each.name} does not list namespace {namespace}")
                yield supply.by_reservation.get(reservation_id, 0), refusal


def _capacity_policy(supply: Supply, policy: str) -> Refused:
    if policy == "RequireReserved":
        yield supply.by_reservation.get(None, 0), Refusal("not reserved", "placement.capacity is RequireReserved")
    if policy == "RequireOnDemand":
        rule = "interruptible under RequireOnDemand"
        yield supply.by_capacity_type.get("spot", 0), Refusal(rule, "spot")
        for each in filter(is_reclaimed, supply.reservations.values()):
            yield supply.by_reservation.get(each.place, 0), Refusal(rule, f"reservation {each.name} is reclaimed")


def _pin(supply: Supply, name: str | None) -> Refused:
    if name is not None:
        pinned = supply.reservations.get(name)
        mask = supply.by_reservation.get(pinned.place, 0) if pinned else 0
        detail = name if mask else f"{name}, which {'no pool offers' if pinned else 'does not exist'}"
        yield supply.everything & ~mask, Refusal("not the pinned reservation", detail)


def _cache_storage(supply: Supply, needed: bool) -> Refused:
    for name, mask in supply.by_cluster.items():
        if needed and not supply.clusters[name].has_cache_storage:
            yield mask, Refusal("no cache storage", f"cluster {name} needs cache.storageClassName")


def _devices(supply: Supply, engine: EngineShape) -> Refused:
    for machine, mask in supply.by_machine.items():
        if refusal := machine.misfit(engine):
            yield mask, refusal


def _questions(policy: Policy, engine: EngineShape | None, running: bool) -> Iterator[Question]:
    yield _cluster_selector, policy.cluster_labels
    if engine:
        yield _devices, engine
    yield _taints, (policy.tolerations, running)
    yield _cache_storage, policy.needs_cache and not running
    yield _pin, policy.reservation
    yield _capacity_policy, policy.capacity
    yield _access, policy.namespace


def allowed(supply: Supply, policy: Policy, engine: EngineShape | None = None, *, running: bool = False) -> int:
    """A running replica is past the rules that only keep new ones away."""
    verdicts = supply.verdicts
    if (mask := verdicts.get((policy, engine, running))) is not None:
        return mask
    mask = supply.everything
    for question in _questions(policy, engine, running):
        if question not in verdicts:
            verdicts[question] = supply.everything
            for refused, _ in question[0](supply, question[1]):
                verdicts[question] &= ~refused
        mask &= verdicts[question]
    verdicts[policy, engine, running] = mask
    return mask


def refusals(supply: Supply, policy: Policy, engine: EngineShape | None = None, *, running: bool = False) -> Refused:
    """In order of relevance. An offering can appear under several rules."""
    for rule, asked in _questions(policy, engine, running):
        yield from rule(supply, asked)

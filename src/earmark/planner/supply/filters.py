"""The one filter that applies `Constraints` to offerings and nodes.

Each rule yields its own refusals, and the allowed set is whatever none of them refuses, so a plan and its
explanation cannot disagree.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from earmark.api import labels
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.engines import Toleration
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.model_deployment import CapacityPolicy
from earmark.api.node_marks import GKE_ARM_TAINT
from earmark.api.node_pool import Taint
from earmark.matching.label_index import LabelIndex
from earmark.matching.taints import first_untolerated
from earmark.planner.demand.constraints import ANY_NODE, Constraints, NodeSelectorTerms
from earmark.planner.refusals import Reason, Refusal
from earmark.planner.supply.masks import mask_of, masks_by_key, positions_in
from earmark.planner.supply.offerings import Offering, Pool
from earmark.planner.supply.reservations import is_reclaimed, namespaces_allowed

Refused = Iterator[tuple[int, Refusal]]
"""Bit masks, each with the reason that rules its members out. A member can appear under several reasons."""

_Check = tuple[Callable[[Any], Refused], Hashable]
"""A rule, and the part of the constraints that it reads."""

K = TypeVar("K", bound=Hashable)


class NodeTraits(NamedTuple):
    """The labels and taints of a node, where they differ from what its offering promised."""

    labels: Mapping[str, str]
    taints: tuple[Taint, ...]


def selected_by(terms: NodeSelectorTerms, index: LabelIndex, *, possibly: bool = False) -> int:
    """Return the mask of the label sets that are sure to meet one of the terms, or that `possibly` do."""
    mask = 0
    for term in terms:
        mask |= index.meeting(term, possibly=possibly)
    return mask


class NodeFilter:
    """Says which of a set of offerings or nodes some work may use. Each member is known by one bit of a mask.

    Planning and the forecast share a filter from two threads, so a result is remembered only once it is complete.
    """

    def __init__(
        self,
        offerings: Mapping[int, Offering] | list[Offering],
        reservations: Mapping[str, CapacityReservation],
        traits: Mapping[int, NodeTraits] | None = None,
    ) -> None:
        """Offerings in a list have their own bits. A node is given as its offering, under the node's bit.

        Either way the lowest bit comes first. A node that has been launched may have `traits` of its own.
        """
        if isinstance(offerings, list):
            self._offerings = {offering.position: offering for offering in offerings}
        else:
            self._offerings = {bit.bit_length() - 1: offering for bit, offering in offerings.items()}
        self._traits = {bit.bit_length() - 1: own for bit, own in (traits or {}).items()}
        self._reservations = reservations
        self.everything = mask_of(list(self._offerings))
        self._allowed: dict[tuple[Constraints, bool], int] = {}
        self._refused: dict[_Check, int] = {}

    def allowed(self, constraints: Constraints, *, running: bool = False) -> int:
        """Return the mask of the members that no rule refuses."""
        if (mask := self._allowed.get((constraints, running))) is None:
            mask = self.everything
            for check in self._checks(constraints, running):
                mask &= ~self._refused_by(check)
            self._allowed[constraints, running] = mask
        return mask

    def possibly_allowed(self, constraints: Constraints) -> int:
        """Return the mask of the members that a DaemonSet runs on, or may once their unknown labels have values."""
        selected = selected_by(constraints.terms, self.label_index, possibly=True)
        for check in self._checks(constraints, running=False):
            if check[0] != self._node_selector:
                selected &= ~self._refused_by(check)
        return selected

    def refusals(self, constraints: Constraints, *, running: bool = False) -> Refused:
        """Yield every rule's refusals, the most telling rule first."""
        for rule, argument in self._checks(constraints, running):
            yield from rule(argument)

    def _checks(self, constraints: Constraints, running: bool) -> Iterator[_Check]:
        """Work that is `running` is past the rules that only keep new work away."""
        if constraints.chooses_cluster:
            yield self.cluster_selector, constraints.cluster_labels
            yield self._cluster_taints, (constraints.tolerations, running)
        if constraints.chooses_cluster and not running:
            yield self._dra, None
        if constraints.service_accounts:
            yield self._service_accounts, (constraints.namespace, constraints.service_accounts)
        if constraints.terms != ANY_NODE:
            yield self._node_selector, constraints.terms
        yield self._node_taints, (constraints.pod_tolerations, running, constraints.chooses_cluster)
        if not (constraints.chooses_cluster or running or _selects_arm(constraints.terms)):
            yield self._gke_arm_taint, constraints.tolerations
        if constraints.needs_cache and not running:
            yield self._cache_storage, None
        if constraints.reservation is not None:
            yield self._pinned_reservation, constraints.reservation
        yield self._capacity_policy, constraints.capacity
        yield self._access, (constraints.namespace, constraints.chooses_cluster)

    def _refused_by(self, check: _Check) -> int:
        if (refused := self._refused.get(check)) is None:
            rule, argument = check
            refused = 0
            for mask, _ in rule(argument):
                refused |= mask
            self._refused[check] = refused
        return refused

    def cluster_selector(self, wanted: tuple[tuple[str, str], ...]) -> Refused:
        """Refuse the clusters that lack any of the labels."""
        for cluster, mask in self._clusters:
            present = cluster.metadata.labels
            if missing := next((f"{key}={value}" for key, value in wanted if present.get(key) != value), None):
                yield mask, Refusal(Reason.CLUSTER_NOT_SELECTED, f"needs {missing}")

    def _cluster_taints(self, argument: tuple[tuple[Toleration, ...], bool]) -> Refused:
        for cluster, mask in self._clusters:
            if taint := _untolerated(cluster.spec.taints, *argument):
                yield mask, Refusal(Reason.TAINT_NOT_TOLERATED, f"{taint} on cluster {cluster.name}")

    def _service_accounts(self, argument: tuple[str, tuple[str, ...]]) -> Refused:
        namespace, accounts = argument
        for cluster, mask in self._clusters:
            for account in accounts:
                if why := cluster.why_account_is_refused(namespace, account):
                    yield mask, Refusal(Reason.SERVICE_ACCOUNT_NOT_LISTED, why)

    def _node_selector(self, terms: NodeSelectorTerms) -> Refused:
        unselected = self.everything & ~selected_by(terms, self.label_index)
        for term in terms:
            possible = unselected & self.label_index.meeting(term, possibly=True)
            for requirement in term if possible else ():
                for label, mask in self.label_index.undecided(requirement).items():
                    yield possible & mask, Refusal(Reason.LABEL_UNKNOWN, f"{requirement[0]}: {label.cure}")
        for requirement in terms[0] if terms else ():
            key, operator, values = requirement
            refusal = Refusal(Reason.NODE_NOT_SELECTED, f"{key} {operator} {', '.join(values)}".strip())
            yield unselected & ~self.label_index.meeting([requirement], possibly=True), refusal
        yield unselected, Refusal(Reason.NODE_NOT_SELECTED)

    def _node_taints(self, argument: tuple[tuple[Toleration, ...], bool, bool]) -> Refused:
        tolerations, running, names_pool = argument
        for taints, tainted in self._by_taints.items():
            if taint := _untolerated(taints, tolerations, running):
                for pool, mask in self._by_pool.items():
                    if mask & tainted:
                        detail = f"{taint} on pool {pool.name}" if names_pool else taint
                        yield mask & tainted, Refusal(Reason.TAINT_NOT_TOLERATED, detail)

    def _gke_arm_taint(self, tolerations: tuple[Toleration, ...]) -> Refused:
        """Refuse GKE's Arm nodes to an ordinary pod. Every new engine pod is given the toleration."""
        if self._arm_on_gke and (taint := _untolerated([GKE_ARM_TAINT], tolerations, running=False)):
            yield self._arm_on_gke, Refusal(Reason.TAINT_NOT_TOLERATED, taint)

    def _dra(self, _: None) -> Refused:
        for cluster, mask in self._clusters:
            if cluster.status.serves_dra is False:
                yield mask, Refusal(Reason.NO_DRA, f"upgrade cluster {cluster.name} to Kubernetes 1.34 or later")

    def _cache_storage(self, _: None) -> Refused:
        for cluster, mask in self._clusters:
            if not cluster.has_cache_storage:
                yield mask, Refusal(Reason.NO_CACHE_STORAGE, f"cluster {cluster.name} needs cache.storageClassName")

    def _pinned_reservation(self, name: str) -> Refused:
        pinned = self._reservations.get(name)
        mask = self._by_reservation.get(pinned.place, 0) if pinned else 0
        detail = name if mask else f"{name}, which {'no pool offers' if pinned else 'does not exist'}"
        yield self.everything & ~mask, Refusal(Reason.NOT_PINNED_RESERVATION, detail)

    def _capacity_policy(self, policy: CapacityPolicy) -> Refused:
        if policy == "RequireReserved":
            refusal = Refusal(Reason.NOT_RESERVED, "placement.capacity is RequireReserved")
            yield self._by_reservation.get(None, 0), refusal
        if policy == "RequireOnDemand":
            spot = [position for position, offering in self._offerings.items() if offering.capacity_type == "spot"]
            yield mask_of(spot), Refusal(Reason.INTERRUPTIBLE, "spot")
            for reservation in filter(is_reclaimed, self._reservations.values()):
                refusal = Refusal(Reason.INTERRUPTIBLE, f"reservation {reservation.name} is reclaimed")
                yield self._by_reservation.get(reservation.place, 0), refusal

    def _access(self, argument: tuple[str, bool]) -> Refused:
        namespace, names_reservation = argument
        for name, mask, allowed in self._access_lists:
            if namespace not in allowed:
                detail = f"{name if names_reservation else 'it'} does not list namespace {namespace}"
                yield mask, Refusal(Reason.NO_ACCESS, detail)

    @cached_property
    def label_index(self) -> LabelIndex:
        members = self._offerings.items()
        return LabelIndex({1 << position: self._traits.get(position, member).labels for position, member in members})

    @cached_property
    def _clusters(self) -> list[tuple[InferenceCluster, int]]:
        clusters = {offering.cluster: offering.pool.cluster for offering in self._offerings.values()}
        return [(clusters[name], mask) for name, mask in self._masks(lambda offering: offering.cluster).items()]

    @cached_property
    def _arm_on_gke(self) -> int:
        """The members that have GKE's Arm taint, or will have."""
        on_gke = sum(mask for cluster, mask in self._clusters if cluster.spec.cluster.source == "GKE")
        members = ((position, self._offerings[position]) for position in positions_in(on_gke))
        return mask_of(
            [position for position, offering in members if offering.listed.spec.labels.get(labels.ARCH) == "arm64"]
        )

    @cached_property
    def _by_reservation(self) -> dict[str | None, int]:
        return self._masks(lambda offering: offering.reservation_id)

    @cached_property
    def _by_pool(self) -> dict[Pool, int]:
        return self._masks(lambda offering: offering.pool)

    @cached_property
    def _by_taints(self) -> dict[tuple[Taint, ...], int]:
        # An offering's taints depend only on its pool and its instance type, and a taint is slow to hash.
        indexes: dict[tuple[Taint, ...], int] = {}
        by_kind: dict[tuple[Pool, str | None], int] = {}

        def index_of(position: int, offering: Offering) -> int:
            if own := self._traits.get(position):
                return indexes.setdefault(own.taints, len(indexes))
            if (kind := (offering.pool, offering.instance_type)) not in by_kind:
                by_kind[kind] = indexes.setdefault(offering.taints, len(indexes))
            return by_kind[kind]

        masks = masks_by_key((position, index_of(position, member)) for position, member in self._offerings.items())
        return {taints: masks[index] for taints, index in indexes.items()}

    @cached_property
    def _access_lists(self) -> list[tuple[str, int, set[str]]]:
        """Each CapacityReservation that has an access list: its name, its members, and the namespaces on the list."""
        return [
            (name, self._by_reservation[reservation.place], allowed)
            for name, reservation in self._reservations.items()
            if reservation.place in self._by_reservation and (allowed := namespaces_allowed([reservation])) is not None
        ]

    def _masks(self, key_of: Callable[[Offering], K]) -> dict[K, int]:
        return masks_by_key(zip(self._offerings, map(key_of, self._offerings.values()), strict=True))


def _selects_arm(terms: NodeSelectorTerms) -> bool:
    """Return whether a pod asks for Arm nodes by name. GKE then adds the toleration of their taint."""
    needs = (need for term in terms for need in term)
    return any((key, operator) == (labels.ARCH, "In") and "arm64" in values for key, operator, values in needs)


def _untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...], running: bool) -> str | None:
    """Name the first taint that keeps the work away. Only NoExecute applies to work that is running."""
    applying = (taint for taint in taints if taint.effect == "NoExecute" or not running)
    taint = first_untolerated(applying, tolerations)
    return f"{taint.key}:{taint.effect}" if taint else None

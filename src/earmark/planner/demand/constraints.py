"""Where a replica or an ordinary pod is allowed to run, whatever its size."""

from typing import NamedTuple

from earmark.api import labels
from earmark.api.engines import Toleration
from earmark.api.model_deployment import CapacityPolicy
from earmark.matching.requirements import Need

NodeSelectorTerms = tuple[tuple[Need, ...], ...]
"""A node must meet every requirement of any one term."""

ANY_NODE: NodeSelectorTerms = ((),)

ENGINE_TOLERATIONS = tuple(Toleration(key=key, operator="Exists") for key in labels.ACCELERATOR_TAINTS)
"""Every engine pod is given these, whatever its deployment says."""


class Constraints(NamedTuple):
    """The hard rules of one piece of work. `supply.filters` applies them, to replicas and ordinary pods alike."""

    namespace: str
    cluster_labels: tuple[tuple[str, str], ...] | None = None
    """The labels that its cluster must have. None for an ordinary pod, which is in its cluster already."""
    tolerations: tuple[Toleration, ...] = ()
    capacity: CapacityPolicy = "Any"
    reservation: str | None = None
    """The only CapacityReservation that it may run on."""
    needs_cache: bool = False
    terms: NodeSelectorTerms = ANY_NODE
    service_accounts: tuple[str, ...] = ()
    """Those that a replica's pods name. Its cluster must list each for its namespace."""

    @property
    def chooses_cluster(self) -> bool:
        """Whether the planner picks its cluster, as it does for a replica.

        A cluster's taints steer that choice and nothing else, so they never stop an ordinary pod.
        """
        return self.cluster_labels is not None

    @property
    def names_its_host(self) -> bool:
        """Whether it accepts only Nodes that it names, as a pod with a local volume does."""
        return all(any(need[:2] == (labels.HOSTNAME, "In") for need in term) for term in self.terms)

    @property
    def pod_tolerations(self) -> tuple[Toleration, ...]:
        """The tolerations that its pods will have, which are what a node's taints are checked against."""
        return (*self.tolerations, *ENGINE_TOLERATIONS) if self.chooses_cluster else self.tolerations

"""Makes a CapacityReservation for each reservation that a cluster's pools select and no object describes."""

from earmark.api import labels
from earmark.api.base import Condition, Json, ObjectMeta
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.clouds.cloud import Cloud, CloudError, Listing
from earmark.controllers.runtime.conditions import unmet_by_cloud
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import key_of
from earmark.planner.supply.pools import discovery_term, implied_reservations, selector_terms
from earmark.planner.supply.reservations import is_selected

_API_VERSION, _KIND = CapacityReservation.names.api_version, CapacityReservation.__name__


def discovered(cluster: InferenceCluster, listings: list[Listing], known: list[CapacityReservation]) -> list[Json]:
    """Return a manifest for each listed reservation that the cluster selects, unless it is known or has ended."""
    terms = [discovery_term(cluster), *(term for pool in cluster.pools for term in selector_terms(cluster, pool))]
    terms = [term for term in terms if not term.name]  # A term's `name` is of an object, which its author must write.
    known_places = {reservation.place for reservation in known}
    taken_names = {reservation.name for reservation in known}
    documents = []
    for spec, status in listings:
        if spec.id in known_places or status.state not in ("Active", "Scheduled"):
            continue
        name = spec.gke.name if spec.gke else spec.id
        if name in taken_names:
            name = labels.derived_name(name, spec.id)
        reservation = CapacityReservation(
            api_version=_API_VERSION, kind=_KIND, metadata=ObjectMeta(name=name), spec=spec, status=status
        )
        if reservation.place not in known_places and any(is_selected(reservation, term) for term in terms):
            taken_names.add(name)
            metadata = {"name": name, "labels": {labels.DISCOVERED: "true"}}
            documents.append({"apiVersion": _API_VERSION, "kind": _KIND, "metadata": metadata, "spec": spec.dump()})
    return documents


async def undescribed(
    store: Store, cluster: InferenceCluster, cloud: Cloud | None
) -> tuple[list[Json], list[Condition]]:
    """Return the CapacityReservations that a cluster needs and that do not exist, and a condition if listing failed."""
    listings: list[Listing] = []
    conditions = []
    if cloud and not cluster.deleting:
        source = cluster.spec.cluster
        neighbours = [other for other in store.clusters_in(source.source, source.region) if other.name != cluster.name]
        try:
            listings = await cloud.list_reservations([cluster, *neighbours])
        except CloudError as error:
            conditions.append(unmet_by_cloud("ReservationsListed", error))
    known = store.all(CapacityReservation)
    documents = list(implied_reservations([cluster], {reservation.spec.id for reservation in known}))
    # An object that cannot be read may be the one that limits who uses a reservation.
    if not any(isinstance(stored, Unreadable) for stored in store.everything(CapacityReservation)):
        documents += discovered(cluster, listings, known)
    absent = [document for document in documents if store.stored(CapacityReservation, key_of(document)) is None]
    return absent, conditions


async def discover(store: Store, cluster: InferenceCluster, cloud: Cloud | None) -> list[Condition]:
    """Create the CapacityReservations that a cluster needs. Return a condition for its status if listing failed."""
    documents, conditions = await undescribed(store, cluster, cloud)
    for document in documents:
        await store.apply(CapacityReservation, document)
    return conditions

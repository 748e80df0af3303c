"""Makes a CapacityReservation for each reservation that a cluster's pools select and no object describes."""

from earmark.api import labels
from earmark.api.base import Condition, Json, ObjectMeta, condition
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Unreadable
from earmark.clouds.cloud import Cloud, CloudError, Listing
from earmark.controllers.runtime.store import Store
from earmark.kube import apis
from earmark.planner.supply.pools import discovery_term, implied_reservations, selector_terms
from earmark.planner.supply.reservations import is_selected


def discovered(cluster: InferenceCluster, listings: list[Listing], known: list[CapacityReservation]) -> list[Json]:
    terms = [discovery_term(cluster), *(term for pool in cluster.pools for term in selector_terms(cluster, pool))]
    places, names = {each.place for each in known}, {each.name for each in known}
    head = {"apiVersion": CapacityReservation.names.api_version, "kind": "CapacityReservation"}
    documents = []
    for spec, status in (each for each in listings if each.spec.id not in places):
        name = spec.gke.name if spec.gke else spec.id
        name = labels.derived_name(name, spec.id) if name in names else name
        found = CapacityReservation(
            api_version=head["apiVersion"], kind=head["kind"], metadata=ObjectMeta(name=name), spec=spec, status=status
        )
        # A term's `name` is that of an object, which is for its author to write.
        selected = any(is_selected(found, term) for term in terms if not term.name)
        if selected and status.state in ("Active", "Scheduled") and found.place not in places:
            names.add(name)
            documents.append(
                head | {"metadata": {"name": name, "labels": {labels.DISCOVERED: "true"}}, "spec": spec.dump()}
            )
    return documents


async def undescribed(
    store: Store, cluster: InferenceCluster, cloud: Cloud | None
) -> tuple[list[Json], list[Condition]]:
    source, outcome = cluster.spec.cluster, []
    listings: list[Listing] = []
    if cloud and not cluster.deleting:
        others = [each for each in store.clusters_in(source.source, source.region) if each.name != cluster.name]
        try:
            listings = await cloud.list_reservations([cluster, *others])
        except CloudError as error:
            outcome = [condition("ReservationsListed", False, error.kind, str(error))]
    known = store.all(CapacityReservation)
    # An object that cannot be read may be the one that limits who uses a reservation.
    blind = any(isinstance(each, Unreadable) for each in store.everything(CapacityReservation))
    implied = implied_reservations([cluster], {each.spec.id for each in known})
    documents = (*implied, *([] if blind else discovered(cluster, listings, known)))
    return [each for each in documents if store.stored(CapacityReservation, apis.key_of(each)) is None], outcome


async def discover(store: Store, cluster: InferenceCluster, cloud: Cloud | None) -> list[Condition]:
    documents, outcome = await undescribed(store, cluster, cloud)
    for each in documents:
        await store.apply(CapacityReservation, each)
    return outcome

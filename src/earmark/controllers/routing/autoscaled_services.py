"""Which ModelServices lead to an autoscaled ModelDeployment, and so have their requests held while none serves."""

from collections.abc import Callable

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import Stored
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_service import ModelService
from earmark.controllers.runtime.selections import Selections
from earmark.controllers.runtime.store import Store
from earmark.kube.apis import Key


def autoscaled_entries(selections: Selections, service: ModelService) -> set[int]:
    """Return the indexes of the service's entries that lead to an autoscaled deployment."""
    by_entry = selections.deployments_of(service).items()
    return {index for index, deployments in by_entry if any(deployment.spec.autoscaling for deployment in deployments)}


def on_autoscaled_entries(store: Store, handler: Callable[[list[Key]], object]) -> None:
    """Call the handler with the services whose `autoscaled_entries` may have changed. No change of status does that."""
    last_seen: dict[Key, object] = {}

    def notify(key: Key, selected_by: object, may_lead: Callable[[ModelService], bool]) -> None:
        if last_seen.pop(key, None) != selected_by:
            handler([service.key for service in store.all(ModelService) if may_lead(service)])
        if selected_by:
            last_seen[key] = selected_by

    def deployment_changed(changed: Stored) -> None:
        deployment, selected_by = store.get(ModelDeployment, changed.key), None
        if deployment and deployment.spec.autoscaling and not deployment.deleting:
            template = deployment.spec.template
            selected_by = template.metadata.labels, template.spec.cluster_selector
        notify(changed.key, selected_by, lambda service: _may_select(service, changed))

    def cluster_changed(changed: Stored) -> None:
        cluster = store.get(InferenceCluster, changed.key)
        notify(changed.key, cluster and (cluster.labels, cluster.spec.placement.metadata.labels), _selects_by_more)

    store.on([ModelDeployment], deployment_changed)
    store.on([InferenceCluster], cluster_changed)


def _may_select(service: ModelService, deployment: Stored) -> bool:
    return service.namespace == deployment.namespace and any(
        entry.selector.match_labels.get(labels.DEPLOYMENT) in (None, deployment.name)
        for entry in service.spec.endpoints
    )


def _selects_by_more(service: ModelService) -> bool:
    """Return whether a selector has a label besides the deployment's name, which could be a cluster's."""
    return any(entry.selector.match_labels.keys() != {labels.DEPLOYMENT} for entry in service.spec.endpoints)

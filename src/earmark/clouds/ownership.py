"""The names and tags that mark a cloud resource as one InferenceCluster's."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.api.providers import CLOUD_OWNER_TAG
from earmark.clouds.cloud import CloudError

# These are spelt so that they are valid as Google's labels too.
OWNER_TAG = CLOUD_OWNER_TAG
GROUP_TAG = "earmark-node-group"


def owner_of(cluster: InferenceCluster) -> str:
    """Return the value of the ownership tag. It is not the name, which another control plane may use as well."""
    return cluster.metadata.annotations.get(labels.CLOUD_OWNER) or cluster.uid


def tags_of(cluster: InferenceCluster, group: NodeGroup | None = None) -> dict[str, str]:
    """Return the tags for a resource of the cluster, or of one of its node groups."""
    return {OWNER_TAG: owner_of(cluster)} | ({GROUP_TAG: group.cloud_key} if group else {})


def tags_for_new(cluster: InferenceCluster) -> dict[str, str]:
    """Return the tags that a resource of the cluster is made with: the user's, and the one that it is found by."""
    block = cluster.spec.cluster.cloud
    return ((block and block.tags) or {}) | tags_of(cluster)


def cluster_name(cluster: InferenceCluster) -> str:
    """Return the cluster's name in the cloud."""
    return cluster.adopts or labels.derived_name(f"earmark-{cluster.name}".replace(".", "-"), cluster.name, limit=40)


def owned_name(cluster: InferenceCluster, part: str, limit: int = 63) -> str:
    """Return a name for a part of the cluster that is unique in the cluster, the region and the account."""
    prefix = f"earmark-{part}".replace(".", "-")
    return labels.derived_name(prefix, f"{owner_of(cluster)}/{part}", limit=limit, digits=8)


def is_ours(cluster: InferenceCluster, tags: Mapping[str, str] | None) -> bool:
    """Return whether a resource with these tags was made for this cluster."""
    return (tags or {}).get(OWNER_TAG) == owner_of(cluster)


def require_ours(cluster: InferenceCluster, what: str, tags: Mapping[str, str] | None) -> None:
    """Raise unless a resource with these tags was made for this cluster. `what` names the resource in the error."""
    if not is_ours(cluster, tags):
        other = (tags or {}).get(OWNER_TAG)
        cure = f"; to take it over, annotate the InferenceCluster {labels.CLOUD_OWNER}={other}" if other else ""
        raise CloudError("Refused", f"{what} exists and was not made for this InferenceCluster{cure}")

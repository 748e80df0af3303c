"""The names and tags that mark a cloud resource as one InferenceCluster's."""

from collections.abc import Mapping

from earmark.api import labels
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.node_group import NodeGroup
from earmark.clouds.cloud import CloudError

# Spelt so that they are valid as Google's labels too.
OWNER_TAG = "earmark-owner"
GROUP_TAG = "earmark-node-group"


def owner_of(cluster: InferenceCluster) -> str:
    """Not its name, which another control plane on the same account may use as well."""
    return cluster.metadata.annotations.get(labels.CLOUD_OWNER) or cluster.uid


def tags_of(cluster: InferenceCluster, group: NodeGroup | None = None) -> dict[str, str]:
    return {OWNER_TAG: owner_of(cluster)} | ({GROUP_TAG: group.name} if group else {})


def cluster_name(cluster: InferenceCluster) -> str:
    """Its name in the cloud."""
    return cluster.adopts or labels.derived_name(f"earmark-{cluster.name}".replace(".", "-"), cluster.name, limit=40)


def owned_name(cluster: InferenceCluster, part: str, limit: int = 63) -> str:
    """For what must have a name that is unique in a cluster, region or account."""
    prefix = f"earmark-{part}".replace(".", "-")
    return labels.derived_name(prefix, f"{owner_of(cluster)}/{part}", limit=limit, digits=8)


def is_ours(cluster: InferenceCluster, tags: Mapping[str, str] | None) -> bool:
    return (tags or {}).get(OWNER_TAG) == owner_of(cluster)


def require_ours(cluster: InferenceCluster, what: str, tags: Mapping[str, str] | None) -> None:
    if not is_ours(cluster, tags):
        other = (tags or {}).get(OWNER_TAG)
        cure = f"; to take it over, annotate the InferenceCluster {labels.CLOUD_OWNER}={other}" if other else ""
        raise CloudError("Refused", f"{what} exists and was not made for this InferenceCluster{cure}")

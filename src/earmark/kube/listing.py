"""Lists the kinds that say how a cluster's nodes are used. It only reads, and a kind that is denied stops no other."""

from collections.abc import Callable
from http import HTTPStatus

from earmark.api.base import Json
from earmark.kube import apis
from earmark.kube.apis import Api
from earmark.kube.client import Client
from earmark.kube.errors import ApiError

_LISTED = (
    *(apis.NODES, apis.PODS, apis.DAEMON_SETS, apis.DISRUPTION_BUDGETS, apis.NAMESPACES, apis.LIMIT_RANGES),
    *(apis.VOLUME_CLAIMS, apis.VOLUMES, apis.STORAGE_CLASSES),
)
_OPTIONAL = (
    ("karpenter.sh", ("v1", "v1beta1"), "NodePool", "nodepools"),
    ("karpenter.sh", ("v1", "v1beta1"), "NodeClaim", "nodeclaims"),
    ("karpenter.sh", ("v1alpha1",), "NodeOverlay", "nodeoverlays"),
    ("karpenter.k8s.aws", ("v1", "v1beta1"), "EC2NodeClass", "ec2nodeclasses"),
    ("resource.k8s.io", ("v1", "v1beta2", "v1beta1"), "ResourceClaim", "resourceclaims"),
    ("resource.k8s.io", ("v1", "v1beta2", "v1beta1"), "ResourceClaimTemplate", "resourceclaimtemplates"),
)
"""The kinds that a cluster may not have: the group, the versions from the newest, the kind and its plural."""


async def list_cluster(client: Client, add: Callable[[Json], None]) -> dict[str, str]:
    """Pass each object to `add`, a page at a time, and return the server's message for each kind that it denied.

    Raises KubeError for any other failure, since a list that breaks off would make nodes look emptier than they are.
    """
    denied = {}
    for choices in (*([api] for api in _LISTED), *map(_versions, _OPTIONAL)):
        try:
            if api := await _first_served(client, choices):
                async for page, _ in client.pages(api):
                    for document in page:
                        add(document)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            denied[choices[0].kind] = str(error)
    return denied


def _versions(optional: tuple[str, tuple[str, ...], str, str]) -> list[Api]:
    group, versions, kind, plural = optional
    return [Api(f"{group}/{version}", kind, plural) for version in versions]


async def _first_served(client: Client, choices: list[Api]) -> Api | None:
    """Ask discovery, which anyone may read. Listing a kind is denied even where the kind does not exist."""
    for api in choices:
        if api in _LISTED or await client.serves(api):
            return api
    return None

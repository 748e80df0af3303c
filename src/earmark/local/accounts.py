"""Service accounts, so that Earmark has the permissions here that it would have on a real cluster, and no more."""

import dataclasses

from earmark.api import labels
from earmark.controllers.permissions import ROLES
from earmark.kube import apis
from earmark.kube.apis import Api, Key
from earmark.kube.client import Client
from earmark.kube.kubeconfig import Kubeconfig

_RBAC = "rbac.authorization.k8s.io"
_CONTROLLER = labels.SYSTEM_NAMESPACE, "earmark-local"
_TOKEN_SECONDS = 365 * 86400


async def acting_as(client: Client, account: Key) -> Kubeconfig:
    """Return a kubeconfig for the client's cluster that authenticates with a new token of the service account."""
    path = apis.SERVICE_ACCOUNTS.path(*account, "token")
    reply = await client.request("POST", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
    return dataclasses.replace(client.config, certificate=None, key=None, token=reply["status"]["token"])


async def as_controller(client: Client) -> Kubeconfig:
    """Create the controller's service account and roles, and return a kubeconfig that acts as that account."""
    namespace, name = _CONTROLLER
    await client.apply(apis.SERVICE_ACCOUNTS.new(_CONTROLLER))
    subjects = [{"kind": "ServiceAccount", "namespace": namespace, "name": name}]
    for kind, key, scope in (("ClusterRole", ("", name), ""), ("Role", _CONTROLLER, "InSystem")):
        rules = ROLES[f"controllerReads{scope}"] + ROLES[f"controllerWrites{scope}"]
        role_ref = {"apiGroup": _RBAC, "kind": kind, "name": name}
        await client.apply(_rbac_api(kind).new(key, rules=rules))
        await client.apply(_rbac_api(f"{kind}Binding").new(key, subjects=subjects, roleRef=role_ref))
    return await acting_as(client, _CONTROLLER)


def _rbac_api(kind: str) -> Api:
    return Api(f"{_RBAC}/v1", kind, f"{kind.lower()}s")

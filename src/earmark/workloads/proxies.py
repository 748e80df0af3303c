"""A gateway or an edge: `earmark gateway` in a pod, behind a load balancer."""

from dataclasses import dataclass

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.route_table import ProxyRole, RouteTable, proxy_name

PROXY_PORT, METRICS_PORT = 8080, 9090

_PORTS = {"gateway": {"http": 80, "https": 443}, "edge": {"https": 443}}
_INTERNAL = {
    "service.beta.kubernetes.io/aws-load-balancer-scheme": "internal",
    "service.beta.kubernetes.io/aws-load-balancer-internal": "true",
    "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
    "networking.gke.io/load-balancer-type": "Internal",
}
_NOT_ROOT = {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}}
_NO_POOL = {"weight": 100, "preference": {"matchExpressions": [{"key": labels.POOL, "operator": "DoesNotExist"}]}}
# A pool's nodes come and go, and a proxy's streams would go with them.
_OFF_THE_POOLS = {
    "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [_NO_POOL]}},
    "tolerations": [{"key": labels.SYSTEM_TAINT, "operator": "Exists"}],
}


@dataclass(frozen=True)
class ProxySettings:
    image: str
    replicas: int = 2
    public_edges: bool = False


def _object(api_version: str, kind: str, role: ProxyRole, *, namespaced: bool = True, **body: object) -> Json:
    metadata: Json = {"name": proxy_name(role), "labels": {labels.MANAGED: "true", labels.PROXY: role}}
    if namespaced:
        metadata["namespace"] = labels.SYSTEM_NAMESPACE
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def system_namespace() -> Json:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": labels.SYSTEM_NAMESPACE}}


def route_table(role: ProxyRole, table: RouteTable) -> Json:
    return _object("v1", "Secret", role, data=table.as_data())


def proxy(role: ProxyRole, settings: ProxySettings) -> list[Json]:
    service = _object(
        "v1",
        "Service",
        role,
        spec={
            "type": "LoadBalancer",
            "selector": {labels.PROXY: role},
            "ports": [{"name": name, "port": port, "targetPort": PROXY_PORT} for name, port in _PORTS[role].items()],
        },
    )
    if role == "edge" and not settings.public_edges:
        service["metadata"]["annotations"] = _INTERNAL
    return [_object("v1", "ServiceAccount", role), *_permissions(role), service, _deployment(role, settings)]


def _permissions(role: ProxyRole) -> list[Json]:
    def granted(kind: str, allowed: list[Json]) -> list[Json]:
        group, namespaced = "rbac.authorization.k8s.io", kind == "Role"
        subject = {"kind": "ServiceAccount", "name": proxy_name(role), "namespace": labels.SYSTEM_NAMESPACE}
        reference = {"apiGroup": group, "kind": kind, "name": proxy_name(role)}
        return [
            _object(f"{group}/v1", kind, role, namespaced=namespaced, rules=allowed),
            _object(
                f"{group}/v1", f"{kind}Binding", role, namespaced=namespaced, subjects=[subject], roleRef=reference
            ),
        ]

    def rule(resource: str, *verbs: str) -> Json:
        return {"apiGroups": [""], "resources": [resource], "verbs": verbs}

    own = [rule("pods", "patch"), rule("secrets", "list", "watch") | {"resourceNames": [proxy_name(role)]}]
    return granted("Role", own) + (granted("ClusterRole", [rule("pods", "list", "watch")]) if role == "edge" else [])


def _deployment(role: ProxyRole, settings: ProxySettings) -> Json:
    container = {
        "name": "proxy",
        "image": settings.image,
        "command": ["earmark"],
        "args": ["gateway", "--role", role],
        "env": [
            {"name": "EARMARK_LISTEN", "value": f"0.0.0.0:{PROXY_PORT}"},
            {"name": "EARMARK_METRICS", "value": f"0.0.0.0:{METRICS_PORT}"},
            {"name": "EARMARK_LOG_FORMAT", "value": "json"},
            {"name": "EARMARK_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "ports": [{"name": "http", "containerPort": PROXY_PORT}, {"name": "metrics", "containerPort": METRICS_PORT}],
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": "http"}, "periodSeconds": 2},
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}} | _NOT_ROOT,
    }
    template = {
        "metadata": {"labels": {labels.MANAGED: "true", labels.PROXY: role}},
        "spec": {"serviceAccountName": proxy_name(role), "containers": [container]} | _OFF_THE_POOLS,
    }
    spec = {"replicas": settings.replicas, "selector": {"matchLabels": {labels.PROXY: role}}, "template": template}
    return _object("apps/v1", "Deployment", role, spec=spec)


def address_of(service: Json) -> tuple[str, int] | None:
    for ingress in service.get("status", {}).get("loadBalancer", {}).get("ingress", []):
        ports = ingress.get("ports") or service["spec"]["ports"]
        return ingress.get("ip") or ingress["hostname"], ports[0]["port"]
    return None

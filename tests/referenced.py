"""Manifests of the objects that ordinary pods refer to."""

UNSCHEDULABLE = {"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}}


def _object(version, kind, name, namespace=None, annotations=None, labels=None, **fields):
    metadata = {"name": name, "annotations": annotations or {}, "labels": labels or {}}
    metadata |= {"namespace": namespace} if namespace else {}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def limit_range(namespace="team", name="defaults", type="Container", **limit):
    return _object("v1", "LimitRange", name, namespace, spec={"limits": [{"type": type, **limit}]})


def daemon_set(name="agent", namespace="team", **spec):
    pod = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "main", "image": "any"}]} | spec}
    return _object(
        "apps/v1", "DaemonSet", name, namespace, spec={"selector": {"matchLabels": {"app": name}}, "template": pod}
    )


def claim_template(name="gpu", version="v1", **request):
    request = {"deviceClassName": "gpu.nvidia.com"} | request
    request = request if version in ("v1beta1", "v1alpha3") else {"exactly": request}
    spec = {"spec": {"devices": {"requests": [{"name": "gpu"} | request]}}}
    return _object(f"resource.k8s.io/{version}", "ResourceClaimTemplate", name, "team", spec=spec)


def with_claim(template="gpu"):
    return {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}]}

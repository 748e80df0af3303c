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


def volume_claim(name="data", volume=None, modes=("ReadWriteOnce",), annotations=None, **spec):
    spec = {"accessModes": list(modes), "resources": {"requests": {"storage": "1Gi"}}} | spec
    spec |= {"volumeName": volume} if volume else {}
    return _object("v1", "PersistentVolumeClaim", name, "team", annotations, spec=spec)


def volume(name="disk", *terms, modes=("ReadWriteOnce",), labels=None, **source):
    """Each term of its node affinity maps labels to their allowed values."""
    spec = {"accessModes": list(modes), "capacity": {"storage": "1Gi"}}
    spec |= source or {"csi": {"driver": "disks.example.com", "volumeHandle": name}}
    expressions = ([{"key": key, "operator": "In", "values": values} for key, values in term.items()] for term in terms)
    if selector_terms := [{"matchExpressions": term} for term in expressions]:
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": selector_terms}}
    return _object("v1", "PersistentVolume", name, labels=labels, spec=spec)


def bound_claim(name="data", *terms, modes=("ReadWriteOnce",), **options):
    return [volume_claim(name, f"disk-{name}", modes), volume(f"disk-{name}", *terms, modes=modes, **options)]


def storage_class(name="fast", *terms, default=False, mode="WaitForFirstConsumer", provisioner="disks.example.com"):
    allowed = [{"matchLabelExpressions": [{"key": key, "values": term[key]} for key in term]} for term in terms]
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"} if default else {}
    fields = {"provisioner": provisioner, "volumeBindingMode": mode, "allowedTopologies": allowed}
    return _object("storage.k8s.io/v1", "StorageClass", name, annotations=annotations, **fields)


def mounting(*claims):
    return {"volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims or ["data"]]}


def ephemeral(**spec):
    return {
        "volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": volume_claim(**spec)["spec"]}}}]
    }


def with_metadata(document, **fields):
    return document | {"metadata": document["metadata"] | fields}

"""Builders of Karpenter's objects."""

from earmark.files.documents import Document
from earmark.files.karpenter import import_documents

CAPACITY_TYPE, ZONE, FACT = "karpenter.sh/capacity-type", "topology.kubernetes.io/zone", "karpenter.k8s.aws/instance-"
DISCOVERY = [{"tags": {"karpenter.sh/discovery": "blue"}}]
RESOLVED = {
    "subnets": [
        {"id": f"subnet-{n}", "zone": f"eu-west-1{z}", "zoneID": f"euw1-az{n}"} for n, z in enumerate("abc", 1)
    ],
    "securityGroups": [{"id": "sg-0000000a", "name": "nodes"}],
}


def need(key, operator, *values, **more):
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {}) | more


def node_pool(*requirements, name="batch", node_class="main", template=None, labels=None, status=None, **spec):
    reference = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": node_class}
    inner = {"requirements": list(requirements), "nodeClassRef": reference} | (template or {})
    spec = {"template": {"metadata": {"labels": labels or {}}, "spec": inner}} | spec
    head = {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}}
    return head | {"spec": spec, "status": status or {}}


def node_class(name="main", status=RESOLVED, **spec):
    usual = {
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": DISCOVERY,
        "securityGroupSelectorTerms": DISCOVERY,
    }
    head = {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": name}}
    return head | {"spec": usual | spec, "status": status}


FULL = [
    node_pool(
        need(FACT + "cpu", "Lt", "33", minValues=2),
        need(CAPACITY_TYPE, "NotIn", "spot"),
        labels={"team": "search"},
        template={"taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}], "expireAfter": "24h"},
        limits={"cpu": "640"},
        disruption={"budgets": [{"nodes": "2", "schedule": "@daily", "duration": "1h", "reasons": ["Empty"]}]},
    ),
    node_class(
        kubelet={"maxPods": 50, "kubeReserved": {"cpu": "200m"}},
        blockDeviceMappings=[{"deviceName": "/dev/xvda", "ebs": {"volumeSize": "80Gi"}}],
        capacityReservationSelectorTerms=[{"id": "cr-0a"}],
        metadataOptions={"httpTokens": "required"},
        userData="#!/bin/sh\necho hunter2\n",
        tags={"owner": "search"},
    ),
]


class Imported:
    """The import of some objects, with the usual EC2NodeClass unless one is given."""

    def __init__(self, *objects, cluster=None, region=None):
        if not any(found["kind"] == "EC2NodeClass" for found in objects):
            objects = (*objects, node_class())
        self.result = import_documents([Document("saved.yaml", list(objects))], cluster, region)
        self.errors = "\n".join(self.result.errors)

    @property
    def spec(self):
        assert not self.errors
        return self.result.manifests[0]["spec"]

    @property
    def pool(self):
        return self.spec["nodePools"][0]

    def said(self, path, outcome=None):
        """What the notes say of the fields whose paths end like this."""
        notes = (note for note in self.result.notes if note.path.endswith(path) and outcome in (None, note.outcome))
        return "\n".join(map(str, notes))

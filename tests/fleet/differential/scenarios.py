"""Seeded clusters: pools, DaemonSets, and apps whose pods each combine a few of the constraints that Earmark models."""

import random
from dataclasses import dataclass, field

from tests import builders as b

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
HOST, ZONE, RACK = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "example.com/rack"
CAPACITY_TYPE, FACT = "karpenter.sh/capacity-type", "karpenter.k8s.aws/instance-"
REQUIRED, PREFERRED = (f"{word}DuringSchedulingIgnoredDuringExecution" for word in ("required", "preferred"))

GPU_DRIVER = "gpu.nvidia.com"
_POOL_TAINTS = ("dedicated", "nvidia.com/gpu")
_WELL_KNOWN_LABELS = {
    ZONE: ZONES,
    RACK: ["r1", "r2", "r9"],
    CAPACITY_TYPE: ["on-demand", "spot", "reserved"],
    "karpenter.sh/nodepool": ["general", "batch"],
    "kubernetes.io/arch": ["amd64", "arm64"],
    "node.kubernetes.io/instance-type": ["t3.medium", "m5.xlarge", "r5.xlarge", "c5.2xlarge"],
    FACT + "category": ["c", "m", "r"],
    FACT + "cpu": ["2", "4", "8"],
    FACT + "memory": ["4096", "16384"],
    FACT + "generation": ["3", "5", "6"],
    FACT + "gpu-count": ["1", "4"],
}
_CLOUD_LABELS = {
    "eks.amazonaws.com/capacityType": ["ON_DEMAND", "SPOT"],
    "beta.kubernetes.io/os": ["linux", "windows"],
    "beta.kubernetes.io/arch": ["amd64", "arm64"],
    "beta.kubernetes.io/instance-type": ["t3.medium", "m5.xlarge", "r5.large"],
    "failure-domain.beta.kubernetes.io/zone": ZONES,
    FACT + "local-nvme": ["100", "300"],
    FACT + "hypervisor": ["nitro", "xen"],
}
_PORTS = [8080, 9100]


@dataclass
class Scenario:
    """One cluster's worth of manifests. Its namespaces and cluster-scoped objects are its own."""

    seed: int
    cluster: dict = field(default_factory=dict)
    namespaces: list = field(default_factory=list)
    referenced: list = field(default_factory=list)
    """LimitRanges, claims, volumes and their classes."""
    cloud_daemons: list = field(default_factory=list)
    """The DaemonSets that run on every node of a pool, once it is ready."""
    daemons: list = field(default_factory=list)
    pods: list = field(default_factory=list)
    kinds: dict = field(default_factory=dict)
    """By app or DaemonSet, the names of the kinds that it was made from."""
    interdependent: set = field(default_factory=set)
    """The apps whose pods may run or not depending on where other pods were put, however many nodes are added."""

    @property
    def manifests(self):
        return [self.cluster, *self.namespaces, *self.referenced, *self.cloud_daemons, *self.daemons, *self.pods]


def app_of(pod):
    return pod["metadata"]["labels"]["app"]


def generate(seed):
    return _Generator(seed).scenario


def _merged(one, other):
    """Merge mappings by key and join lists. Otherwise the second wins."""
    if isinstance(one, dict):
        return one | {key: _merged(one[key], value) if key in one else value for key, value in other.items()}
    return one + other if isinstance(one, list) else other


def _object(api_version, kind, name, namespace=None, **body):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _expression(key, operator, *values):
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})


def _requests(**amounts):
    return {"container": {"resources": {"requests": amounts}}}


def _limits(amounts):
    return {"container": {"resources": {"limits": amounts}}}


def _tolerating(*keys):
    return {"tolerations": [{"key": key, "operator": "Exists"} for key in keys]}


class _Generator:
    """Each kind is a method that returns part of a pod's spec, in which `container` stands for its first container."""

    def __init__(self, seed):
        self.rng, self.scenario = random.Random(seed), Scenario(seed)
        self.apps = {f"app-{number}": self.rng.choice(["team", "team", "limited"]) for number in range(12)}
        self.name = self.namespace = ""
        """Those of the app or DaemonSet that is being made."""
        self.replicas, self.spread_key = 0, None
        self._add_cluster()
        self._add_namespaces()
        self._add_daemons()
        for name, namespace in self.apps.items():
            self.name, self.namespace = name, self._own(namespace)
            self._add_app()

    def _own(self, name):
        return f"{name}-{self.scenario.seed}"

    def _some(self, items, most):
        return sorted(self.rng.sample(items, self.rng.randint(1, min(most, len(items)))))

    def _add_cluster(self):
        rng = self.rng

        reserved = {
            "capacityTypes": ["reserved", "on-demand"],
            "reservationSelectorTerms": [{"tags": {"purpose": "*"}}],
        }

        def pool(name, key, values, zones, rack, **fields):
            kubelet = [{"maxPods": 12}, {"podsPerCore": 5}, {"systemReserved": {"cpu": "300m", "memory": "512Mi"}}]
            kubelet += [{"kubeReserved": {"memory": "1Gi"}, "evictionHard": {"nodefs.available": "25%"}}]
            fields |= rng.choice([{}, {}, {"kubelet": rng.choice(kubelet)}])
            fields |= rng.choice([{}, {}, {"diskSizeGb": rng.choice([50, 200])}])
            fields |= rng.choice([{}, {"capacityTypes": ["spot", "on-demand"]}, reserved if "m" in values else {}])
            requirements = [_expression(FACT + key, "In", *values)]
            return b.choosing(name, requirements=requirements, zones=zones, labels={RACK: rack}, **fields)

        dedicated = {"key": "dedicated", "value": "batch", "effect": rng.choice(["NoSchedule", "NoExecute"])}
        accelerated = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
        self.scenario.cluster = b.cluster(
            "east",
            pool("general", "category", "cmrt", ZONES[: rng.choice([2, 3, 3])], "r1"),
            pool("batch", "category", "cm", self._some(ZONES, 2), "r2", taints=rng.choice([[], [dedicated]])),
            pool(
                "plugins",
                "family",
                ["g4dn", "inf2"],
                self._some(ZONES, 3),
                "r1",
                taints=rng.choice([[], [accelerated]]),
            ),
            b.pool("claims", "l4", 100, zones=self._some(ZONES, 2)),
        )

    def _add_namespaces(self):
        for name in ("team", "limited"):
            namespace = b.namespace(self._own(name))
            namespace["metadata"]["labels"] = {"resource.kubernetes.io/admin-access": "true", "tenant": name}
            self.scenario.namespaces.append(namespace)
        defaults = self.rng.choice(
            [{"defaultRequest": {"cpu": "400m"}}, {"default": {"cpu": "300m", "memory": "600Mi"}}]
        )
        limits = [{"type": "Container"} | defaults]
        self.scenario.referenced.append(
            _object("v1", "LimitRange", "defaults", self._own("limited"), spec={"limits": limits})
        )

    def _draw(self, *groups):
        """Draw at most one kind from each group, with the group's chance, and return their merged parts."""
        kinds = [self.rng.choice(group) for chance, group in groups if self.rng.random() < chance]
        self.scenario.kinds[self.name] = [kind.__name__ for kind in kinds]
        spec = {}
        for kind in kinds:
            spec = _merged(spec, kind())
        return spec

    def _pod_spec(self, parts):
        container = {"name": "main", "image": "any"} | parts.get("container", {})
        if self.namespace == self._own("limited") and "resources" in container:
            # A request may not be above the default limit.
            container = _merged({"resources": {"limits": container["resources"].get("requests", {})}}, container)
        return {key: value for key, value in parts.items() if key != "container"} | {"containers": [container]}

    def _daemon_set(self, parts):
        selector = {"app": self.name}
        # As in real clusters, a daemon preempts the pods that reached a new node before it.
        spec = self._pod_spec(parts | {"priorityClassName": "system-node-critical"})
        body = {"selector": {"matchLabels": selector}, "template": {"metadata": {"labels": selector}, "spec": spec}}
        return _object("apps/v1", "DaemonSet", self.name, self.namespace, spec=body)

    def _add_daemons(self):
        self.namespace = "kube-system"
        for self.name, cpu in (("aws-node", "50m"), ("kube-proxy", "100m"), ("nvidia-device-plugin", "0")):
            self.scenario.cloud_daemons.append(self._daemon_set(_requests(cpu=cpu) | _tolerating(*_POOL_TAINTS)))
        for number in range(self.rng.randint(1, 3)):
            self.name, self.namespace = f"daemon-{number}", self._own(self.rng.choice(["team", "limited"]))
            size = self.rng.choice([{}, _requests(cpu="250m", memory="200Mi"), _requests(cpu="100m", memory="500Mi")])
            extras = [self.sidecar, self.log_storage] if number else [self.daemon_port, self.daemon_claim]
            nodes = [self.well_known_labels, self.cloud_labels]
            parts = self._draw((0.7, extras), (0.5, nodes), (0.6, [self.toleration]))
            self.scenario.daemons.append(self._daemon_set(_merged(size, parts)))

    def _add_app(self):
        rng = self.rng
        cpu, memory = rng.choice(["100m", "250m", "500m", "800m", "1500m", 3]), rng.choice([128, 512, 900, 2048, 6000])
        self.replicas, self.spread_key = rng.randint(1, 5), None
        resources = [self.storage, self.huge_pages, self.tiny, self.neuron, self.gpu_resource, self.gpu_claim]
        resources += [self.admin_claim, self.init_container, self.sidecar, self.host_port, self.short_of_memory]
        resources += [self.pod_resources]
        resources += [self.gpu_claim] * 4 if "daemon_claim" in self.scenario.kinds["daemon-0"] else []
        neighbours = [self.spread, self.spread, self.anti_affinity, self.affinity, self.preferences]
        parts = self._draw(
            (0.6, resources),
            (0.4, [self.well_known_labels, self.cloud_labels, self.node_selector]),
            (0.3, [self.toleration]),
            (0.45, neighbours),
            (0.15, neighbours),
            (0.15, [self.priority]),
        )
        spec = self._pod_spec(_merged(_requests(cpu=cpu, memory=f"{memory}Mi") if rng.random() < 0.9 else {}, parts))
        volume = rng.choice([self.zonal_volume, self.new_volume, self.ephemeral_volume]) if rng.random() < 0.2 else None
        self.scenario.kinds[self.name] += [volume.__name__] if volume else []
        for name in (f"{self.name}-{index}" for index in range(self.replicas)):
            pod = b.pod(name, namespace=self.namespace, labels={"app": self.name})
            self.scenario.pods.append(pod | {"spec": spec | ({"volumes": [volume(name)]} if volume else {})})

    # What a pod takes of its node

    def storage(self):
        return _requests(**{"ephemeral-storage": self.rng.choice(["12Gi", "30Gi", "55Gi", "120Gi"])})

    def log_storage(self):
        return _requests(**{"ephemeral-storage": "8Gi"})

    def huge_pages(self):
        return _merged(_limits({"hugepages-2Mi": self.rng.choice(["1Gi", "3Gi", "6Gi"])}), _requests(cpu="200m"))

    def tiny(self):
        self.replicas = self.rng.randint(10, 16)
        return _requests(cpu="5m", memory="16Mi")

    def pod_resources(self):
        return {"resources": {"requests": {"cpu": "3200m"}}}

    def priority(self):
        name, value, never = self._own(self.name), self.rng.choice([-10, 1000]), {"preemptionPolicy": "Never"}
        self.scenario.referenced.append(_object("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **never))
        return {"priorityClassName": name, "priority": value} | never

    def short_of_memory(self):
        """By the catalogue it fits the type whose nodes are short of memory, and on a real one it does not."""
        return _requests(cpu="100m", memory="2450Mi") | {"nodeSelector": {FACT + "category": "c"}}

    def neuron(self):
        resource = self.rng.choice(["aws.amazon.com/neuron", "aws.amazon.com/neuroncore"])
        return _limits({resource: self.rng.choice([1, 1, 2])}) | _tolerating("nvidia.com/gpu")

    def gpu_resource(self):
        return _limits({"nvidia.com/gpu": self.rng.choice([1, 1, 2, 3])})

    def gpu_claim(self):
        return self._claim(count=self.rng.choice([1, 1, 2, 4]))

    def admin_claim(self):
        return self._claim(adminAccess=True, **self.rng.choice([{"count": 1}, {"count": 4}, {"allocationMode": "All"}]))

    def daemon_claim(self):
        claim = self.admin_claim() if self.rng.random() < 0.4 else self._claim(count=1)
        return claim | {"nodeSelector": {"karpenter.sh/nodepool": "claims"}}

    def _claim(self, **fields):
        devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": GPU_DRIVER} | fields}]}
        self.scenario.referenced.append(
            _object(
                "resource.k8s.io/v1",
                "ResourceClaimTemplate",
                self.name,
                self.namespace,
                spec={"spec": {"devices": devices}},
            )
        )
        return {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": self.name}]} | _tolerating(
            "nvidia.com/gpu"
        )

    def init_container(self):
        setup = self._helper("setup", self.rng.choice(["200m", "1700m", 3]))
        return {"initContainers": self.rng.choice([[setup], [*self.sidecar()["initContainers"], setup]])}

    def sidecar(self):
        return {
            "initContainers": [self._helper("proxy", self.rng.choice([None, "200m"])) | {"restartPolicy": "Always"}]
        }

    def _helper(self, name, cpu):
        return {"name": name, "image": "any"} | ({"resources": {"limits": {"cpu": cpu}}} if cpu else {})

    def host_port(self):
        port = {"containerPort": 80, "hostPort": self.rng.choice(_PORTS)}
        return {
            "container": {"ports": [port | self.rng.choice([{}, {}, {"protocol": "UDP"}, {"hostIP": "127.0.0.1"}])]}
        }

    def daemon_port(self):
        return {"hostNetwork": True, "container": {"ports": [{"containerPort": self.rng.choice(_PORTS)}]}}

    # Which nodes it accepts

    def toleration(self):
        exact = {
            "tolerations": [{"key": "dedicated", "value": self.rng.choice(["batch", "other"]), "effect": "NoSchedule"}]
        }
        return self.rng.choice([exact, _tolerating("dedicated"), _tolerating(*_POOL_TAINTS)])

    def node_selector(self):
        key, values = self.rng.choice(list(_WELL_KNOWN_LABELS.items()))
        return {"nodeSelector": {key: self.rng.choice(values)}}

    def well_known_labels(self):
        return self._node_affinity(_WELL_KNOWN_LABELS)

    def cloud_labels(self):
        return self._node_affinity(_CLOUD_LABELS)

    def _node_affinity(self, known):
        terms = [self._node_term(known) for _ in range(self.rng.choice([1, 1, 2]))]
        return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}

    def _node_term(self, known):
        expressions = []
        for key in self._some(list(known), 2):
            values = known[key]
            choices = [("In", *self._some(values, 2)), ("NotIn", self.rng.choice(values))] * 2
            choices += [("Exists",), ("DoesNotExist",)]
            choices += [("Gt", values[0]), ("Lt", values[-1])] * 2 if values[0].isdecimal() else []
            expressions.append(_expression(key, *self.rng.choice(choices)))
        return {"matchExpressions": expressions}

    # Which pods it wants around it

    def _pod_term(self, app, keys):
        term = {"topologyKey": self.rng.choice(keys), "labelSelector": {"matchLabels": {"app": app}}}
        if self.apps[app] == self.apps[self.name]:
            return term
        by_label = {"namespaceSelector": {"matchLabels": {"tenant": self.apps[app]}}}
        return term | self.rng.choice(
            [{"namespaces": [self._own(self.apps[app])]}, {"namespaceSelector": {}}, by_label]
        )

    def _an_app(self):
        return self.rng.choice([self.name, self.rng.choice(list(self.apps))])

    def spread(self):
        keys = [key for key in (HOST, HOST, ZONE, ZONE, RACK, CAPACITY_TYPE) if key != self.spread_key]
        policies = [
            {"nodeTaintsPolicy": "Honor"},
            {"nodeAffinityPolicy": "Ignore"},
            {"minDomains": self.rng.randint(2, 4)},
        ]
        constraint = self._pod_term(self.name, keys) | self.rng.choice([{}, {}, {}, *policies])
        self.spread_key = constraint["topologyKey"]
        if self.spread_key != HOST:
            self.scenario.interdependent.add(self.name)
        constraint |= {"maxSkew": self.rng.choice([1, 1, 2]), "whenUnsatisfiable": "DoNotSchedule"}
        return {"topologySpreadConstraints": [constraint]}

    def anti_affinity(self):
        app = self._an_app()
        term = self._pod_term(app, [HOST, HOST, ZONE, RACK])
        if term["topologyKey"] != HOST:
            self.scenario.interdependent |= {self.name, app}
        return {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}

    def affinity(self):
        self.scenario.interdependent.add(self.name)
        return {"affinity": {"podAffinity": {REQUIRED: [self._pod_term(self._an_app(), [HOST, ZONE, ZONE, RACK])]}}}

    def preferences(self):
        node = {"weight": 50, "preference": self._node_term(_WELL_KNOWN_LABELS)}
        pod = {"weight": 80, "podAffinityTerm": self._pod_term(self._an_app(), [HOST, ZONE])}
        if self.scenario.kinds[self.name].count("preferences") == 1 and self.rng.random() < 0.3:
            soft = self._pod_term(self.name, [HOST, ZONE]) | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
            return {"topologySpreadConstraints": [soft]}
        kind, term = self.rng.choice([("nodeAffinity", node), ("podAffinity", pod), ("podAntiAffinity", pod)])
        return {"affinity": {kind: {PREFERRED: [term]}}}

    # Its volume, of which each pod has its own

    def zonal_volume(self, pod):
        name, common = self._own(pod), {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        key = self.rng.choice([ZONE, "topology.ebs.csi.aws.com/zone", "failure-domain.beta.kubernetes.io/zone"])
        terms = [
            {"matchExpressions": [_expression(key, "In", zone)]}
            for zone in self._some(ZONES, self.rng.choice([1, 1, 2]))
        ]
        volume = common | {
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name},
            "claimRef": {"namespace": self.namespace, "name": pod},
            "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        }
        self.scenario.referenced.append(_object("v1", "PersistentVolume", name, spec=volume))
        return self._volume_claim(pod, common | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}})

    def new_volume(self, pod):
        return self._volume_claim(pod, self._provisioned(pod))

    def ephemeral_volume(self, pod):
        return {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": self._provisioned(pod)}}}

    def _provisioned(self, pod):
        """Return the spec of a claim whose volume is made in its pod's zone, if its class allows that zone."""
        name, allowed = self._own(pod), {"matchLabelExpressions": [{"key": ZONE, "values": self._some(ZONES, 2)}]}
        fields = {"provisioner": "earmark.dev/simulated", "volumeBindingMode": "WaitForFirstConsumer"}
        fields |= self.rng.choice([{}, {"allowedTopologies": [allowed]}])
        self.scenario.referenced.append(_object("storage.k8s.io/v1", "StorageClass", name, **fields))
        return {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": name,
            "resources": {"requests": {"storage": "1Gi"}},
        }

    def _volume_claim(self, name, spec):
        self.scenario.referenced.append(_object("v1", "PersistentVolumeClaim", name, self.namespace, spec=spec))
        return {"name": "data", "persistentVolumeClaim": {"claimName": name}}


KINDS = {name for name in vars(_Generator) if not name.startswith("_")}

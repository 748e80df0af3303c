"""Seeded clusters of ordinary pods that use every constraint that the planner models."""

from tests import builders as b

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
FUSE = "example.com/fuse"
TYPES = [
    b.sized("c5.large", 2, 4, 0.085, pods=10),
    b.sized("c5.2xlarge", 8, 16, 0.34, pods=20),
    b.sized("r5.xlarge", 4, 32, 0.252, pods=20, **{FUSE: 2}),
    b.sized("m6g.xlarge", 4, 16, 0.154, {"kubernetes.io/arch": "arm64"}, pods=20),
]
SPECIAL = {"key": "special", "effect": "NoSchedule"}
CLUSTER = b.cluster(
    "east",
    b.choosing(
        zones=ZONES, capacityTypes=["reserved", "on-demand"], reservationSelectorTerms=[{"tags": {"purpose": "*"}}]
    ),
    b.choosing("special", zones=ZONES[:1], taints=[SPECIAL], labels={"tier": "special"}),
)


def some_pods(rng, apps):
    for app in (f"app-{number}" for number in range(apps)):
        helper = {"name": "helper", "image": "any", "resources": {"requests": {"cpu": rng.choice(["200m", 3])}}}
        wish = rng.choice(
            [
                {},
                {"nodeSelector": {"kubernetes.io/arch": "arm64"}},
                {"nodeSelector": {"tier": "special"}, "tolerations": [{"key": "special", "operator": "Exists"}]},
                {"nodeSelector": {"tier": "special"}},
                {"extended": {FUSE: 1}},
                {"initContainers": [helper]},
                {"initContainers": [helper | {"restartPolicy": "Always"}]},
                b.on_nodes([("karpenter.k8s.aws/instance-cpu", "Gt", ["4"])], [(ZONE, "In", ZONES[2:])]),
                b.on_nodes([("karpenter.sh/capacity-type", "NotIn", ["reserved"])]),
                b.apart(app),
                b.apart(app, ZONE),
                b.apart(f"app-{rng.randrange(apps)}"),
                b.spread(app),
                b.spread(app, HOST, 2),
            ]
        )
        size = {"cpu": rng.choice(["250m", "500m", 1, 1, 3, 9]), "memory": rng.choice(["512Mi", "1Gi", "6Gi"])}
        yield from b.pods(rng.randint(1, 6), app, labels={"app": app}, **size, **wish)

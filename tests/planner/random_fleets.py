"""Random fleets that use every feature at once, with too little capacity as often as not."""

from tests import builders as b

MACHINES = [
    b.machine("one", 1, price=1, spotPrice="0.4"),
    b.machine("four", 4, price=5, memory="48Gi", capacity={"cpu": 32}),
    b.machine("eight", 8, price=7, memory="80Gi", capacity={"cpu": 96}),
    b.inference_class("unpriced", 2),
]
TYPES, REGIONS, TEAMS = ["one", "four", "eight", "unpriced"], ["us-east-1", "eu-west-1"], ["red", "blue"]
TAINTS = [{"key": "special", "effect": "NoExecute"}]


def sometimes(rng, chance, **fields):
    return fields if rng.random() < chance else {}


def a_reservation(rng, name):
    count = rng.randint(1, 5)
    options = (
        sometimes(rng, 0.3, block=True, endTime=b.stamp(minutes=rng.choice([60, 600, 600])))
        | sometimes(rng, 0.25, namespaces=[rng.choice(TEAMS)])
        | sometimes(rng, 0.1, state=rng.choice(["Scheduled", "Expired"]))
        | sometimes(rng, 0.2, available=rng.randint(0, count), used=0)
    )
    return b.reservation(name, count, rng.choice(TYPES), rng.choice(REGIONS), **options)


def a_pool(rng, name, bought):
    most = rng.choice([1, 2, 3, 6, 50])
    size = {"most": None, "nodeCount": rng.randint(0, 3)} if rng.random() < 0.2 else {"most": most}
    size |= sometimes(rng, 0.25 if size["most"] else 0, minNodeCount=rng.randint(1, min(most, 3))) | sometimes(
        rng, 0.1, taints=TAINTS
    )
    if bought and rng.random() < 0.2:
        chosen = rng.choice(bought)
        return b.strict(chosen["metadata"]["name"], name, chosen["status"]["instanceType"], **size)
    types = rng.choice([["on-demand"], ["reserved"], ["reserved", "on-demand"], ["reserved", "on-demand", "spot"]])
    terms = {"reservationSelectorTerms": [{"tags": {"purpose": "*"}}]} if "reserved" in types else {}
    return b.pool(name, rng.choice(TYPES), capacityTypes=types, **terms, **size)


def an_engine(rng, name):
    options = sometimes(rng, 0.15, pods=rng.randint(2, 3)) | sometimes(rng, 0.15, copies=rng.randint(2, 3))
    options |= sometimes(rng, 0.3, resources={"cpu": rng.choice([4, 12, 20])})
    return b.engine(
        name, gpus=rng.choice([1, 1, 1, 2, 3, 4, 8]), memory=rng.choice(["1Gi", "1Gi", "40Gi", "80Gi"]), **options
    )


def a_deployment(rng, name):
    options = (
        sometimes(rng, 0.3, capacity=rng.choice(["RequireOnDemand", "RequireReserved"]))
        | sometimes(rng, 0.05, reservation="r0")
        | sometimes(rng, 0.2, minClusters=rng.randint(2, 3))
        | sometimes(rng, 0.4, priority=rng.randint(-1, 2))
        | sometimes(rng, 0.2, on={"region": rng.choice(REGIONS)})
        | sometimes(rng, 0.3, spec={"tolerations": [{"operator": "Exists"}]})
    )
    engines = [an_engine(rng, f"e{index}") for index in range(rng.choice([1, 1, 1, 1, 2]))]
    return b.deployment(name, rng.choice([0, 1, 2, 3, 5, 9, 30]), rng.choice(TEAMS), engines, **options)


def a_fleet(rng):
    bought = [a_reservation(rng, f"r{index}") for index in range(rng.randint(0, 8))]
    clusters = []
    for index in range(rng.randint(1, 4)):
        pools, region = [a_pool(rng, f"p{each}", bought) for each in range(rng.randint(1, 4))], rng.choice(REGIONS)
        clusters.append(
            b.cluster(
                f"c{index}", *pools, region=region, labels={"region": region}, **sometimes(rng, 0.1, taints=TAINTS)
            )
        )
    return [
        *b.flattened(MACHINES),
        *bought,
        *clusters,
        *(a_deployment(rng, f"d{index}") for index in range(rng.randint(1, 10))),
    ]

"""What holds of every estimate, on seeded clusters."""

import random

import pytest

from tests import builders as b
from tests.audit.accounts import aws, odcr
from tests.savings import dumps as d

ZONES = ["us-east-1a", "us-east-1b"]


def a_cluster(rng):
    objects = [*d.catalogue(spotPrice="0.05"), d.budget(rng.choice([0, 1, 1]), "db")]
    if rng.random() < 0.8:
        objects += [d.node_pool(name, ["spot", "on-demand"], limits={"cpu": rng.choice([20, 2000])}) for name in "xy"]
    for index in range(rng.randint(1, 40)):
        name, of = f"n{index}", rng.choice(list(d.SIZES))
        labels = {d.CAPACITY_TYPE: rng.choice(["on-demand"] * 5 + ["spot"])}
        objects += d.node(name, of=of, pool=rng.choice("xxxy"), zone=rng.choice(ZONES), labels=labels)
        cores, gpus, _ = d.SIZES[of]
        for number in range(rng.randint(0, 4)):
            app = rng.choice(["web", "web", "web", "db", "apart", "spread"])
            wish = {"apart": b.apart(app), "spread": b.spread(app)}.get(app, {})
            owner = None if rng.random() < 0.05 else "ReplicaSet"
            size = rng.choice([cores / 4, cores / 8]), 0 if number else gpus
            objects.append(d.pod(f"{app}-{name}-{number}", name, *size, owner, **wish))
    idle = [
        odcr(f"cr-{index}", rng.randint(0, 2), 2, InstanceType=rng.choice(list(d.SIZES)))
        for index in range(rng.randint(0, 3))
    ]
    return [*objects, *aws(idle, [])], idle


@pytest.mark.parametrize("seed", range(25))
def test_a_seeded_cluster(seed):
    rng = random.Random(seed)
    objects, reservations = a_cluster(rng)
    report = d.estimated(*objects)
    current, planned, steps = report["currentHourlyCost"], report["plannedHourlyCost"], report["steps"]
    assert planned <= current
    assert sum(step["hourlySaving"] for step in steps) == pytest.approx(current - planned, abs=1e-9)

    def rent(of, capacity_type):
        return {"on-demand": d.SIZES[of][2], "spot": 0.05, "reserved": 0}[capacity_type]

    nodes = {found["metadata"]["name"]: found["metadata"]["labels"] for found in objects if found.get("kind") == "Node"}
    rents = {name: rent(own["node.kubernetes.io/instance-type"], own[d.CAPACITY_TYPE]) for name, own in nodes.items()}
    idle = sum(found["AvailableInstanceCount"] * d.SIZES[found["InstanceType"]][2] for found in reservations)
    assert current == pytest.approx(sum(rents.values()) + idle)
    for step in steps:
        added = sum(new["count"] * rent(new["instanceType"], new["capacityType"]) for new in step["newNodes"])
        assert 0 < step["hourlySaving"] <= sum(rents[name] for name in step["nodes"]) - added + 1e-6
    removed = [name for step in steps for name in step["nodes"]]
    assert len(set(removed)) == len(removed)
    assert {entry["node"] for entry in report["kept"]}.isdisjoint(removed)

    left = [own["node.kubernetes.io/instance-type"] for name, own in nodes.items() if name not in removed]
    left += [new["instanceType"] for step in steps for new in step["newNodes"] for _ in range(new["count"])]
    pods = (found["spec"]["containers"][0] for found in objects if found.get("kind") == "Pod")
    requests = [container["resources"]["requests"] for container in pods]
    for position, resource in enumerate(("cpu", d.GPU)):
        assert sum(d.SIZES[of][position] for of in left) >= sum(float(own.get(resource, 0)) for own in requests)

    rng.shuffle(objects)
    assert d.estimated(*objects) == report

"""How `earmark audit` grows with an account. Exits 1 if ten times the instances take more than 15 times as long."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.audit.accounts import aws, ec2, odcr
from tests.driving import earmark


def account(instances):
    """With a reservation for every twenty instances, and a placement group for every hundred."""
    rng = random.Random(1)

    def drawn():
        return (
            f"g6.{rng.randint(1, 8)}xlarge",
            f"us-east-1{rng.choice('abc')}",
            f"group-{rng.randrange(instances // 100)}",
        )

    reservations = [
        odcr(f"cr-{n}", rng.randrange(10), 10, InstanceType=kind, AvailabilityZone=zone, AvailabilityZoneId=None)
        | ({"PlacementGroupArn": f"arn:aws:ec2:us-east-1:1:placement-group/{group}"} if n % 3 == 0 else {})
        for n in range(instances // 20)
        for kind, zone, group in [drawn()]
    ]
    machines = [
        ec2(f"i-{n}", rng.choice(["open", "none"]), zone, place={"GroupName": group}, InstanceType=kind)
        for n in range(instances)
        for kind, zone, group in [drawn()]
    ]
    return reservations, machines


def seconds_for(instances):
    """The best of three, from starting the command to its end."""
    reservations, machines = account(instances)
    with tempfile.TemporaryDirectory() as folder:
        for index, each in enumerate(aws(reservations, machines)):
            Path(folder, f"{index}.json").write_text(json.dumps(each, indent=4))
        times = []
        for _ in range(3):
            started = time.perf_counter()
            printed = earmark("audit", "-f", folder, "-o", "json").stdout
            times.append(time.perf_counter() - started)
    found = json.loads(printed)
    blamed = sum(len(each["instances"]) for each in found["findings"])
    assert 0 < blamed <= found["idleSlots"] == sum(each["AvailableInstanceCount"] for each in reservations)
    return min(times)


if __name__ == "__main__":
    start, small, large = map(seconds_for, (200, 10_000, 100_000))
    ratio = (large - start) / (small - start)
    print(f"200 instances: {start:.2f} s; 10,000: {small:.2f} s; 100,000: {large:.2f} s")
    print(f"{large / small:.1f} times as long, or {ratio:.1f} without the first figure, which is nearly all start-up")
    sys.exit(ratio > 15)

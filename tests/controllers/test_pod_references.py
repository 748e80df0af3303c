"""What a live cluster's pods and DaemonSets refer to is read, followed, and done without where it is denied."""

from earmark.controllers.cluster.daemon_sets import daemon_sets_of
from earmark.planner.demand.daemons import daemon_record
from tests import builders as b
from tests.referenced import UNSCHEDULABLE, claim_template, daemon_set, limit_range, with_claim

ZONES = ["us-east-1a", "us-east-1b"]
POOL = b.sized("small", 4, 16, 0.2), b.sized("large", 8, 32, 0.4), b.cluster("east", b.choosing(zones=ZONES))


def pods_of(plan):
    return {pod.name: pod for pod in plan.snapshot.cluster_pods["east"].pods}


def nodes_of(plan, field):
    return [getattr(node.group.offering, field) for node in plan.nodes]


async def test_a_limit_range_reaches_a_daemon_set_and_its_record(world):
    await world.start(POOL, daemon_set(namespace="agents"), limit_range("agents", max={"cpu": "2"}))
    await world.apply(b.pod(cpu=3) | UNSCHEDULABLE)
    assert nodes_of(await world.plan(), "instance_type") == ["large"]
    (needs,) = daemon_sets_of(world.connection).values()
    assert '"cpu":"2000m"' in daemon_record(needs)


async def test_a_limit_range_does_not_reach_a_pod_that_was_admitted_before_it(world):
    await world.start(POOL, b.pod(containers=[{"name": "main", "image": "any"}]) | UNSCHEDULABLE)
    await world.apply(limit_range("team", defaultRequest={"cpu": "6"}))
    await world.restart()
    assert pods_of(await world.plan())["pod"].needs.shape.resources == ()


async def test_a_pod_is_digested_again_only_when_what_it_refers_to_changes(world):
    pods = [b.pod(name, **with_claim(name)) | UNSCHEDULABLE for name in ("first", "second")]
    await world.start(POOL, pods, claim_template("first"))
    before = pods_of(await world.plan())
    assert before["second"].needs.problem
    await world.apply(claim_template("second"), claim_template("unused"))
    after = pods_of(await world.plan())
    assert after["first"] is before["first"]
    assert not after["second"].needs.problem

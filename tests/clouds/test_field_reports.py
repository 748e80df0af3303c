"""What went wrong for others who launch into reservations, one test each, named after the public report."""

import asyncio
from datetime import timedelta

import pytest

from earmark.api.kinds import parse
from earmark.api.node_group import NodeGroup
from earmark.controllers.nodegroup.machines import JOIN_TIME, overdue
from earmark.workloads.device_drivers import namespace_and_quota
from tests import builders as b
from tests.clouds.rigs import failure_of
from tests.clouds.standins.server import RefusalError
from tests.planner.planning import Planned

pytestmark = pytest.mark.clouds


async def test_zalando_11623_on_demand_never_opts_out_of_open_reservations_silently(aws):
    aws.reserve("open", opened=True)
    (instance,) = await aws.launch(aws.group(), 1)
    assert aws.request()[0]["CapacityReservationSpecification"] == {"CapacityReservationPreference": "open"}
    assert instance.reservation_id == aws.identity("open")


async def test_karpenter_9518_a_slot_counts_as_ours_until_it_has_freed(aws):
    aws.reserve("bought", 1)
    group = aws.group(on="bought")
    (old,) = await aws.launch(group, 1)
    await aws.cloud.remove_instance(aws.cluster, group, old)
    assert ((status := await aws.read("bought")).used, status.available) == (1, 0)
    (new,) = await aws.launch(group, 1)
    assert (new.id != old.id, new.reservation_id) == (True, aws.identity("bought"))


async def test_karpenter_7867_landing_in_a_reservation_replaces_nothing(aws):
    aws.reserve("open", opened=True)
    running = await aws.launch(aws.group(), 1)
    aws.server.calls.clear()
    assert await aws.launch(aws.group(), 1) == running
    assert {action for action, _ in aws.server.calls if ":Describe" not in action} == set()


async def test_eksctl_8320_the_block_id_reaches_the_template_and_is_read_back(aws):
    aws.reserve("block", ReservationType="capacity-block")
    (instance,) = await aws.launch(aws.group(on="block"), 1)
    target = aws.request()[0]["CapacityReservationSpecification"]["CapacityReservationTarget"]
    assert target["CapacityReservationId"] == instance.reservation_id == aws.identity("block")
    aws.server.ec2.instances[instance.id]["CapacityReservationId"] = None
    assert (await aws.cloud.instances(aws.cluster, aws.group(on="block")))[0].reservation_id is None


@pytest.mark.parametrize("eks", [{"id": ""}, {"resourceGroupArn": "arn:aws:resource-groups:::group/g"}])
def test_eksctl_7906_an_empty_or_unknown_target_is_refused(eks):
    document = b.reservation()
    document["spec"]["eks"] |= eks
    (error,) = Planned(document).errors
    assert f"spec.eks.{next(iter(eks))}" in error


@pytest.mark.parametrize(("kind", "capacity_type"), [("default", "ON_DEMAND"), ("capacity-block", "CAPACITY_BLOCK")])
async def test_awsome_distributed_ai_1263_the_kind_comes_from_the_cloud(aws, kind, capacity_type):
    aws.reserve("bought", ReservationType=kind)
    assert len(await aws.launch(aws.group(on="bought"), 1)) == 1
    assert aws.request()[1]["capacityType"] == capacity_type


async def test_awsome_distributed_ai_1267_the_placement_group_is_carried_into_the_launch(aws):
    aws.reserve("bought", PlacementGroupArn="arn:aws:ec2:us-east-1:111122223333:placement-group/close")
    assert len(await aws.launch(aws.group(on="bought"), 1)) == 1
    assert aws.request()[0]["Placement"] == {"GroupName": "close"}


async def test_modelplane_184_a_mismatch_is_reported_before_anything_is_made(aws):
    aws.reserve("bought", InstanceType="p5.48xlarge")
    await aws.start()
    before = aws.server.inventory()
    error = await failure_of(aws.make(aws.group(on="bought")))
    assert str(error) == "the reservation is for p5.48xlarge, but the group is for g6.xlarge"
    assert aws.server.inventory() == before


async def test_modelplane_600_a_missing_reservation_deletes_nothing(aws):
    aws.reserve("bought")
    running = await aws.launch(aws.group(on="bought"), 1)
    aws.server.ec2.reservations.clear()
    assert await aws.read("bought") is None
    assert await aws.launch(aws.group(on="bought"), 1) == running
    assert len(await aws.launch(aws.group("other"), 1)) == 1


async def test_dstack_1977_optional_fields_may_be_absent(aws):
    aws.reserve("bare", InstanceMatchCriteria=None, OwnerId=None, AvailabilityZoneId=None)
    status = await aws.read("bare")
    assert (status.state, status.zone, status.end_time, status.tags) == ("Active", "us-east-1a", None, {})


async def test_containers_roadmap_2204_a_group_starts_empty_and_is_made_again_if_that_failed(aws):
    await aws.make(aws.group())
    assert aws.request()[1]["scalingConfig"]["desiredSize"] == 0
    issues = [{"code": "AsgInstanceLaunchFailures", "message": "InsufficientInstanceCapacity"}]
    aws.made_group().update(status="CREATE_FAILED", health={"issues": issues})
    assert (await failure_of(aws.make(aws.group()))).kind == "NoCapacity"
    assert len(await aws.launch(aws.group(), 1)) == 1
    assert aws.server.inventory().count("launch-template") == 1


async def test_containers_roadmap_2326_a_degraded_group_is_used_again(aws):
    aws.run_short()
    await failure_of(aws.launch(aws.group(), 1))
    await aws.cloud.resize(aws.cluster, aws.group(), 0)
    aws.made_group()["status"] = "DEGRADED"
    aws.run_short(False)
    assert len(await aws.launch(aws.group(), 1)) == 1


async def test_autoscaler_4489_a_failed_launch_is_known_at_once_and_withdrawn(aws):
    await aws.make(aws.group())
    aws.run_short()
    await aws.cloud.resize(aws.cluster, aws.group(), 2)
    aws.server.tick()
    assert (await failure_of(aws.cloud.resize(aws.cluster, aws.group(), 2))).kind == "NoCapacity"
    await aws.cloud.resize(aws.cluster, aws.group(), 0)
    assert aws.server.sent("autoscaling:SetDesiredCapacity")[-1]["DesiredCapacity"] == 0


async def test_autoscaler_3342_a_node_goes_by_id_and_no_size_is_written_back(aws):
    first, second, third = await aws.launch(aws.group(), 3)
    aws.server.calls.clear()
    for instance, size in ((first, 2), (third, 1)):
        await aws.cloud.remove_instance(aws.cluster, aws.group(), instance)
        await aws.cloud.resize(aws.cluster, aws.group(), size)
    aws.server.tick()
    assert await aws.cloud.instances(aws.cluster, aws.group()) == [second]
    assert aws.server.sent("autoscaling:SetDesiredCapacity") == []


def test_containers_roadmap_1811_an_instance_without_a_node_is_replaced_in_time():
    spec = {"clusterName": "c", "poolName": "p", "className": "k", "capacityType": "spot", "size": 0}
    status = {"nodes": [{"name": "n", "nodeName": "lost", "unreadySince": b.stamp()}]}
    group = parse(NodeGroup, b.manifest("NodeGroup", "g", spec, group="earmark.dev") | {"status": status})
    assert overdue(group, {"lost"}, {}, b.NOW + JOIN_TIME) == set()
    assert overdue(group, {"lost"}, {}, b.NOW + JOIN_TIME + timedelta(seconds=1)) == {"lost"}
    outage = dict.fromkeys(("lost", "second", "third"), False)
    assert overdue(group, {"lost"}, outage, b.NOW + 2 * JOIN_TIME) == set()


async def test_terraform_aws_15118_spot_is_asked_for_on_the_group(aws):
    assert len(await aws.launch(aws.group(capacityType="spot"), 1)) == 1
    template, group = aws.request()
    assert "InstanceMarketOptions" not in template
    with pytest.raises(RefusalError, match="spot market options"):
        aws.server.eks._check_template(template | {"InstanceMarketOptions": {"MarketType": "spot"}}, group)


def test_eksctl_4007_reserved_label_prefixes_are_refused_at_admission():
    (error,) = Planned(b.cluster("east", b.pool(labels={"node-role.kubernetes.io/gpu": "yes"}))).errors
    assert "nodePools[0].labels" in error


async def test_slash_infra_61_the_maximum_is_never_zero_and_a_failed_resize_is_raised(aws):
    await aws.make(aws.group())
    assert aws.request()[1]["scalingConfig"]["maxSize"] >= 1
    aws.server.failing["autoscaling:SetDesiredCapacity"] = RefusalError("AccessDenied", status=403)
    assert (await failure_of(aws.cloud.resize(aws.cluster, aws.group(), 1))).kind == "Denied"


async def test_skypilot_3327_an_automatic_reservation_is_not_named(gcp):
    gcp.reserve("automatic", opened=True)
    (instance,) = await gcp.launch(gcp.group(on="automatic"), 1)
    assert "values" not in gcp.request()["config"]["reservationAffinity"]
    assert instance.reservation_id == gcp.identity("automatic")


async def test_skypilot_9771_a_calendar_reservation_is_known_to_take_its_nodes(gcp):
    gcp.server.reserve_ahead("booked", start="2020-01-01T00:00:00Z", end="2040-01-08T00:00:00Z")
    gcp.reserve("booked", deploymentType="DENSE")
    status = await gcp.read("booked")
    assert (status.state, status.reclaim_time.isoformat()) == ("Active", "2040-01-08T00:00:00+00:00")


async def test_cluster_toolkit_2548_a_shared_reservation_is_read_from_its_owner(gcp):
    gcp.reserve("their-project/shared")
    await gcp.launch(gcp.group(on="their-project/shared"), 1)
    assert ((status := await gcp.read("their-project/shared")).owner_id, status.used) == ("their-project", 1)
    assert await gcp.read("shared") is None


async def test_gsutil_1000_the_whole_shape_is_copied_or_the_difference_is_named(gcp):
    gcp.reserve("disks", shape={"localSsds": [{"interface": "NVME"}] * 2, "minCpuPlatform": "Intel Cascade Lake"})
    assert len(await gcp.launch(gcp.group(on="disks"), 1)) == 1
    gcp.reserve("other", shape={"guestAccelerators": [{"acceleratorType": "nvidia-l4", "acceleratorCount": 2}]})
    error = await failure_of(gcp.make(gcp.group("second", on="other")))
    assert str(error) == "the reservation's machines have 2 nvidia-l4, but the class has 1 nvidia-l4"
    gcp.server.failing["nodePools.create"] = RefusalError("x", "Reservation does not have enough resources", 429)
    assert not (await failure_of(gcp.make(gcp.group("third")))).is_passing


async def test_terraform_google_15579_operations_on_a_cluster_wait_their_turn(gcp):
    await gcp.start()
    groups = [gcp.group(f"group-{number}") for number in range(8)]

    async def all_at_once():
        return all(await asyncio.gather(*(gcp.cloud.ensure_group(gcp.cluster, g, gcp.of_class(g)) for g in groups)))

    await gcp.until(all_at_once)
    assert len(gcp.server.sent("nodePools.create")) == 8


def test_modelplane_202_the_drivers_critical_pods_have_a_quota():
    namespace, quota = namespace_and_quota()
    assert quota["metadata"]["namespace"] == namespace["metadata"]["name"]
    assert "system-node-critical" in quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"]


async def test_modelplane_229_gpu_nodes_have_the_label_that_the_driver_selects(gcp):
    await gcp.make(gcp.group())
    assert gcp.request()["config"]["labels"]["nvidia.com/gpu.present"] == "true"


def test_modelplane_332_a_pool_at_zero_grows_from_its_class():
    assert len(Planned(b.machine(), b.cluster("east", b.pool()), b.deployment(), live=True).nodes) == 1


async def test_karpenter_8368_a_part_of_a_gpu_is_a_gpu(aws):
    listed = (await aws.cloud.catalogue(aws.region))["g6f.large"]
    assert listed.labels["karpenter.k8s.aws/instance-gpu-count"] == "1"

"""What the controllers rely on, from the simulated cloud and from both drivers."""

import pytest

from tests.clouds.rigs import failure_of

pytestmark = pytest.mark.clouds


async def test_a_cluster_is_made_once_and_deleted_whole(rig):
    assert await rig.cloud.find_cluster(rig.cluster) is None
    assert rig.server.inventory() == []
    config = await rig.start()
    await rig.launch(rig.group(), 1)
    made = rig.server.inventory()
    assert await rig.start() == await rig.cloud.find_cluster(rig.cluster) == config
    rig.restart()
    await rig.launch(rig.group(), 1)
    assert rig.server.inventory() == made
    await rig.delete()
    assert rig.server.inventory() == []
    assert await rig.cloud.delete_cluster(rig.cluster)


async def test_storage_is_set_up_once_and_goes_with_its_cluster(rig):
    await rig.start()
    driver, made = await rig.until(lambda: rig.cloud.ensure_storage(rig.cluster)), rig.server.inventory()
    rig.restart()
    assert (await rig.cloud.ensure_storage(rig.cluster), rig.server.inventory()) == (driver, made)
    assert driver["provisioner"] in ("efs.csi.aws.com", "filestore.csi.storage.gke.io", "earmark.dev/simulated")
    await rig.delete()
    assert rig.server.inventory() == []


async def test_reservations_are_read_over_several_pages(rig):
    for number in range(5):
        rig.reserve(f"r{number}", 4, others=number, opened=number == 3)
    status = await rig.read("r3")
    assert (status.state, status.instance_type, status.zone) == ("Active", rig.machine, rig.zone)
    assert (status.total, status.available, status.used, status.instance_match_criteria) == (4, 1, 0, "open")
    assert await rig.read("absent") is None
    listed = await rig.cloud.list_reservations([rig.cluster])
    assert {each.spec.id: each.status.available for each in listed} == {rig.identity(f"r{n}"): 4 - n for n in range(5)}


@pytest.mark.parametrize("opened", [False, True])
async def test_reserved_nodes_sit_in_their_reservation_and_never_fall_back(rig, opened):
    rig.reserve("bought", 4, others=1, opened=opened)
    group = rig.group(on="bought")
    assert [each.reservation_id for each in await rig.launch(group, 3)] == [rig.identity("bought")] * 3
    assert ((status := await rig.read("bought")).used, status.available) == (3, 0)
    assert (await failure_of(rig.launch(group, 4))).kind == "ReservationFull"
    assert rig.server.inventory().count(rig.machine) == 3


@pytest.mark.parametrize(
    ("options", "lands_in_it"), [({}, True), ({"openReservations": "Ignore"}, False), ({"capacityType": "spot"}, False)]
)
async def test_on_demand_nodes_use_open_reservations_unless_told_not_to(rig, options, lands_in_it):
    rig.reserve("open", opened=True)
    rig.reserve("targeted")
    (instance,) = await rig.launch(rig.group(**options), 1)
    assert instance.reservation_id == (rig.identity("open") if lands_in_it else None)
    assert (await rig.read("open")).used == lands_in_it


async def test_the_chosen_node_is_removed_and_no_other(rig):
    group = rig.group()
    first, chosen, third = await rig.launch(group, 3)
    await rig.cloud.resize(rig.cluster, group, 1)
    await rig.cloud.remove_instance(rig.cluster, group, chosen)
    await rig.remove(group, chosen)
    await rig.remove(group, chosen)
    assert set(await rig.cloud.instances(rig.cluster, group)) == {first, third}
    assert rig.server.inventory().count(rig.machine) == 2


async def test_an_unmet_size_is_reported_and_can_be_withdrawn(rig):
    group = rig.group()
    running = await rig.launch(group, 1)
    rig.run_short()
    assert (await failure_of(rig.launch(group, 3))).kind == "NoCapacity"
    await rig.cloud.resize(rig.cluster, group, 0)
    rig.run_short(False)
    rig.server.tick()
    assert await rig.cloud.instances(rig.cluster, group) == running
    assert len(await rig.launch(group, 2)) == 2, "the old failure is not held against it"


async def test_labels_and_taints_change_in_place(rig):
    running = await rig.launch(rig.group(labels={"old": "1"}, taints=[{"key": "old", "effect": "NoSchedule"}]), 1)
    changed = rig.group(labels={"new": "1"}, taints=[{"key": "new", "effect": "NoExecute"}])
    for _ in range(3):
        await rig.make(changed)
        rig.server.tick()
    marks, taints = rig.marks()
    assert (marks.keys() & {"old", "new"}, taints) == ({"new"}, {"new", "nvidia.com/gpu"})
    assert (marks["karpenter.sh/capacity-type"], marks["nvidia.com/gpu.present"]) == ("on-demand", "true")
    assert await rig.cloud.instances(rig.cluster, changed) == running


async def test_a_deleted_group_leaves_nothing_and_spares_its_neighbour(rig):
    await rig.launch(rig.group("neighbour"), 1)
    before, group = rig.server.inventory(), rig.group()
    await rig.launch(group, 2)
    await rig.until(lambda: rig.cloud.delete_group(rig.cluster, group))
    assert rig.server.inventory() == before
    assert await rig.cloud.instances(rig.cluster, group) == []
    assert (await failure_of(rig.cloud.resize(rig.cluster, group, 1))).kind == "Gone"


async def test_an_adopted_cluster_gets_node_groups_and_is_never_deleted(real):
    real.server.their_cluster("theirs")
    before = real.server.inventory()
    real.cluster = real.another_cluster(name="theirs")
    assert len(await real.launch(real.group(), 1)) == 1
    await real.delete()
    assert real.server.inventory() == before


async def test_an_absent_cluster_is_not_made_by_adopting_it(real):
    assert (await failure_of(real.cloud.ensure_cluster(real.another_cluster(name="absent")))).kind == "Gone"
    assert real.server.inventory() == []


async def test_a_namesake_from_another_control_plane_is_left_alone(real):
    real.reserve("bought")
    await real.launch(real.group(on="bought"), 1)
    before, real.cluster = real.server.inventory(), real.another_cluster(uid="another")
    assert "earmark.dev/cloud-owner=0a1b-2c3d" in str(await failure_of(real.start()))
    assert ((status := await real.read("bought")).used, status.available) == (0, 1)
    await real.delete()
    assert real.server.inventory() == before

    real.cluster = real.another_cluster(uid="restored", annotations={"earmark.dev/cloud-owner": "0a1b-2c3d"})
    assert len(await real.launch(real.group(on="bought"), 1)) == 1
    assert real.server.inventory() == before

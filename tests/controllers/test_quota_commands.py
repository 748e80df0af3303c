"""Quotas as `earmark status`, `earmark explain` and a dump show them from a real API server."""

import asyncio
import json

import pytest

from earmark.api.capacity_quota import CapacityQuota
from earmark.api.kinds import KINDS
from earmark.api.model_deployment import ModelDeployment
from earmark.api.node_group import NodeGroup
from earmark.cli import explain, live, status
from earmark.controllers.capacity.quotas import CapacityQuotas
from earmark.kube.client import Client
from earmark.kube.errors import ApiError
from earmark.planner.output.report import report
from earmark.planner.settings import Settings
from tests import builders as b
from tests.planner.planning import Planned


@pytest.fixture(autouse=True)
async def shared(world, monkeypatch):
    world.sold["reservations"] = [b.purchase(count=3)]
    quotas = b.quota("owner", {"bought": 4}), b.quota(limits={"hourlyCost": "5"})
    fleet = b.machine(), b.cluster("east", b.reserved_first()), b.reservation(count=3)
    await world.start(fleet, quotas, b.deployment(replicas=4))
    monkeypatch.setattr(live, "config_of", lambda _: world.config)


async def printed_status(capsys):
    objects, warnings = await asyncio.to_thread(live.read_control_plane, None)
    status.print_status(status.summarise(objects, local=False, warnings=warnings))
    printed = capsys.readouterr()
    return " ".join(printed.out.split()), printed.err


async def explained(target, world, capsys):
    await asyncio.to_thread(explain.run, target, None, [], None, world.clock.stamp(), Settings(), "json")
    return json.loads(capsys.readouterr().out)


async def test_status_shows_no_figure_until_one_is_written_and_then_each_problem_once(world, capsys):
    assert "team - - - - - - $5.00/h" in (await printed_status(capsys))[0]
    await world.plan()
    await world.reconcile(CapacityQuotas)
    text, _ = await printed_status(capsys)
    assert "team 0 4 3 0 1 $1.00 $5.00/h" in text
    assert text.count("CapacityQuota owner Overcommitted") == 1


async def test_a_dump_gives_the_controllers_figures(world):
    planned = report(await world.plan())
    await world.reconcile(CapacityQuotas)
    from_dump = Planned([document for kind in KINDS for document in await world.items(kind)], now=world.clock.now())
    assert (from_dump.errors, from_dump.report["quotas"]) == ([], planned["quotas"])
    assert len(planned["quotas"]) == 2


async def test_a_pod_that_has_to_leave_is_shown_with_its_deadline(world, capsys):
    group, deadline = world.store.all(NodeGroup)[0], b.stamp(minutes=30)
    pod = {"kind": "Pod", "namespace": "team", "name": "job", "node": group.spec.nodes[0]}
    await world.patch(
        NodeGroup, group.name, {"spec": {"evictions": [pod | {"reason": "Reclaimed", "deadline": deadline}]}}
    )
    assert "Must leave by 2027-01-15 12:30 UTC: 1 pod (team/job)" in (await printed_status(capsys))[0]
    assert (await explained("pod/job", world, capsys))["eviction"]["deadline"] == deadline


@pytest.mark.parametrize(("code", "says"), [(403, "you may not list capacityquotas"), (404, "is not installed")])
async def test_quotas_that_cannot_be_listed_are_said_to_be_left_out(world, capsys, monkeypatch, code, says):
    list_objects = Client.list

    async def without_quotas(client, api, *args, **options):
        if api.kind == CapacityQuota.__name__ and client is not world.client:
            raise ApiError(code, "refused")
        return await list_objects(client, api, *args, **options)

    with monkeypatch.context() as patches:
        patches.setattr(Client, "list", without_quotas)
        text, warnings = await printed_status(capsys)
        assert "team/model" in text
        assert says in warnings
        assert says in (await explained("md/model", world, capsys))["warnings"][0]


async def test_explain_takes_the_controllers_word_that_a_replica_waits_for_pods(world, capsys):
    await world.plan()
    await world.reconcile(CapacityQuotas)
    await world.apply(b.deployment(replicas=5))
    waits = {"type": "ReplicasScheduled", "reason": "WaitingForGPUs", "message": "Soon.", "observedGeneration": 2}
    await world.set_status(
        ModelDeployment, ("team", "model"), {"conditions": [world.ready("False")["conditions"][0] | waits]}
    )
    data = await explained("md/model", world, capsys)
    assert (len(data["replicas"]), data["quotas"][0]["used"]) == (4, 4)
    assert data["unplaced"] == {"count": 1, "reason": "Soon."}

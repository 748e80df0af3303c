"""A service that leads to an autoscaled deployment has a route that holds, and gateways have a place to report."""

import pytest

from earmark.api import labels
from earmark.api.gateway_load import LOADS, LoadReport, load_reports_in
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.inference_gateway import InferenceGateway
from earmark.api.model_deployment import ModelDeployment
from earmark.api.model_service import ModelService
from earmark.api.route_table import encoded, proxy_name, table_in
from earmark.controllers.routing.autoscaled_services import on_autoscaled_entries
from earmark.controllers.routing.gateways import Gateways
from earmark.controllers.routing.services import Services
from earmark.kube import apis
from tests import builders as b
from tests.controllers.steps import run_proxy

MODEL = "team", "model"
FLEET = b.machine(), b.cluster("east", b.pool()), b.gateway()


async def max_held(world):
    await world.reconcile(Gateways, "public")
    (route,) = table_in(await world.get(apis.SECRETS, (labels.SYSTEM_NAMESPACE, proxy_name("gateway")))).models
    return route.max_held


async def test_the_route_holds_for_as_long_as_the_deployment_is_autoscaled(world):
    await world.apply(*FLEET, b.service(), b.deployment(replicas=0))
    assert await max_held(world) == 0
    await world.apply(b.autoscaled())
    assert await max_held(world) == 512
    await world.apply(b.service(maxHeldRequests=3))
    assert await max_held(world) == 3
    await world.patch(ModelDeployment, MODEL, {"spec": {"autoscaling": None}})
    assert await max_held(world) == 0


async def test_the_route_follows_the_labels_that_a_cluster_would_give_a_replica(world):
    await world.apply(*FLEET, b.service(endpoints=[{"selector": {"matchLabels": {"zone": "eu"}}}]), b.autoscaled())
    assert await max_held(world) == 0
    await world.patch(InferenceCluster, "east", {"spec": {"placement": {"metadata": {"labels": {"zone": "eu"}}}}})
    assert await max_held(world) == 512


async def test_a_deployments_status_changes_no_route(world):
    await world.apply(b.service(), b.service("other"))
    await world.sync()
    changed = []
    on_autoscaled_entries(world.store, changed.extend)
    await world.apply(b.autoscaled())
    await world.sync()
    await world.set_status(ModelDeployment, MODEL, {"autoscaling": {"replicas": 3}})
    await world.sync()
    assert changed == [MODEL]


@pytest.mark.parametrize(
    ("deployment", "served", "expected"),
    [
        (b.autoscaled(), "team/model", ("True", "HoldingRequests")),
        (b.autoscaled(), "", ("False", "WaitingForRoutes")),
        (b.deployment(replicas=0), "team/model", ("False", "WaitingForRoutes")),
    ],
    ids=["held", "a gateway that does not hold", "not autoscaled"],
)
async def test_a_service_at_zero_is_ready_once_its_requests_would_be_held(world, deployment, served, expected):
    await world.apply(*FLEET, b.service(), deployment)
    await world.set_status(InferenceGateway, "public", {"address": "192.0.2.1"})
    await run_proxy(world, "gateway", {labels.ROUTES_SERVED: served})
    await world.reconcile(Services, MODEL)
    ready = await world.condition(ModelService, MODEL)
    assert (ready["status"], ready["reason"]) == expected


async def test_the_load_reports_come_back_when_deleted_and_lose_the_pods_that_have_gone(world):
    await world.apply(*FLEET)
    await world.reconcile(Gateways, "public")
    await world.delete(apis.CONFIG_MAPS, LOADS)
    await world.reconcile(Gateways, "public")
    await run_proxy(world, "gateway", {})
    reports = dict.fromkeys(["gateway", "gone"], encoded(LoadReport(sequence=1)))
    await world.patch(apis.CONFIG_MAPS, LOADS, {"binaryData": reports})
    await world.reconcile(Gateways, "public")
    assert list(load_reports_in(await world.get(apis.CONFIG_MAPS, LOADS))) == ["gateway"]
    world.writes.clear()
    await world.reconcile(Gateways, "public")
    assert world.writes == []

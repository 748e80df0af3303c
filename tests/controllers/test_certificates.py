"""The proxies' certificates, and the authorities that sign them, are renewed with the clock."""

import pytest

from earmark.api.inference_gateway import InferenceGateway
from earmark.api.route_table import table_in
from earmark.certificates import parsed
from earmark.controllers.cluster.clusters import Clusters
from earmark.controllers.routing.gateways import Gateways
from earmark.controllers.runtime.identities import AUTHORITIES
from earmark.kube import apis
from tests import builders as b
from tests.controllers.steps import reason

RECONCILED_BY = {"gateway": (Gateways, "public"), "edge": (Clusters, "east")}


@pytest.fixture(autouse=True)
async def fleet(world):
    await world.apply(b.machine(), b.cluster("east", b.pool()), b.gateway())


async def identity(world, role="gateway", **wait):
    world.clock.advance(**wait)
    await world.reconcile(*RECONCILED_BY[role])
    await world.sync()
    return table_in(world.connection.table_secret(role)).identity


@pytest.mark.parametrize("role", RECONCILED_BY)
async def test_a_certificate_is_renewed_after_thirty_days(world, role):
    first = await identity(world, role)
    assert await identity(world, role, days=29) == first
    renewed = await identity(world, role, days=2)
    assert renewed.certificate != first.certificate
    assert renewed.authorities == first.authorities


async def test_a_new_authority_is_trusted_for_a_week_before_it_signs(world):
    old_issuer = parsed((await identity(world)).certificate).issuer
    announced = await identity(world, days=3001)
    assert announced.authorities.count("BEGIN CERTIFICATE") == 2
    assert parsed((await identity(world, days=6)).certificate).issuer == old_issuer
    assert parsed((await identity(world, days=2)).certificate).issuer != old_issuer
    assert (await identity(world, days=650)).authorities.count("BEGIN CERTIFICATE") == 1


async def test_damaged_authorities_are_reported_and_replace_no_certificate(world):
    first = await identity(world)
    await world.patch(apis.SECRETS, AUTHORITIES, {"stringData": {"pairs": "damaged"}})
    assert await identity(world, days=31) == first
    assert await reason(world, InferenceGateway, "public") == "Refused"
    await world.delete(apis.SECRETS, AUTHORITIES)
    assert (await identity(world)).authorities != first.authorities

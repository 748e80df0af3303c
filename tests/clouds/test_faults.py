"""A failure at each call, before or after it takes effect, and a crash with it, leave no duplicate and no leak."""

import re

import pytest

from tests.clouds.rigs import rig_for

pytestmark = pytest.mark.clouds


async def life(rig):
    """What exists after each stage."""
    rig.reserve("bought")
    rented = {"fabric": "EFA", "instanceType": "p5.48xlarge"} if rig.provider == "EKS" else {}
    reserved, other = rig.group(on="bought"), rig.group("other", **rented)
    first, _ = await rig.launch(reserved, 2)
    await rig.make(other)
    stages = [rig.server.inventory()]
    await rig.remove(reserved, first)
    await rig.until(lambda: rig.cloud.delete_group(rig.cluster, other))
    stages.append(rig.server.inventory())
    await rig.delete()
    return [*stages, rig.server.inventory()]


@pytest.mark.parametrize("takes_effect", [False, True], ids=["refused", "answer lost"])
@pytest.mark.parametrize("cloud", ["aws", "gcp"])
async def test_every_call_can_fail(cloud, takes_effect, tmp_path):
    with rig_for(cloud, tmp_path) as rig:
        rig.server.page_size = 100
        expected, calls = await life(rig), list(rig.server.calls)
        assert (expected[0].count(rig.machine), expected[1].count(rig.machine), expected[2]) == (2, 1, [])
        rig.tolerated = ("Throttled", "Unavailable")
        for number, (action, _) in enumerate(calls, start=1):
            if takes_effect and re.search(r":(Describe|List|Get)|\.get$|[lL]ist", action):
                continue  # A read has no effect to lose.
            rig.server.calls.clear()
            rig.server.fault = number, takes_effect
            rig.restart()
            assert await life(rig) == expected, f"after call {number}, {action}"

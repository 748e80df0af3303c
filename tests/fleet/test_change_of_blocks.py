"""A big model and a small one live through a change of Capacity Blocks, under streamed requests."""

import pytest

from tests import builders as b
from tests.driving import becomes, condition, eventually
from tests.fleet.traffic import traffic

pytestmark = pytest.mark.fleet

MACHINES = b.machine("h100", gpus=8, price=55, memory="80Gi"), b.machine("l4")
EAST = b.cluster("east", b.pool("h100", capacityTypes=["reserved"]), b.pool("l4"))
MODELS = b.deployment("big", gpus=8, memory="70Gi", priority=1000), b.deployment("small")


def block(name, **times):
    tags = {"karpenter.sh/discovery": "east/CapacityReservation"}
    return b.purchase(name, 1, "h100", type="CapacityBlock", tags=tags, **times)


def homes(fleet):
    """Return each replica's deployment with its reservation or else its capacity type, or None while one is unready."""
    replicas = fleet.items("modelreplicas", "-A")
    if any(condition(replica)["status"] != "True" for replica in replicas):
        return None
    return sorted(
        (
            replica["metadata"]["labels"]["modelplane.ai/deployment"],
            replica["status"].get("reservation") or replica["status"]["capacityType"],
        )
        for replica in replicas
    )


def test_the_small_model_fills_the_next_block_and_leaves_it_for_the_big_one(fleet):
    first, second = block("first", endsIn="30d"), block("second", startsIn="1d", endsIn="60d")
    fleet.buy(first, second)
    fleet.apply(MACHINES, EAST, b.gateway(), b.namespace("team"), MODELS, b.service("big"), b.service("small"))
    becomes(lambda: homes(fleet), [("big", first["id"]), ("small", "on-demand")])
    for ready in (("ig/public",), ("-n", "team", "ms/big"), ("-n", "team", "ms/small")):
        fleet.until(*ready)
    fleet.until(f"capacityreservation/{second['id']}", reason="Scheduled")
    assert fleet.get(f"capacityreservation/{second['id']}")["status"]["total"] == 1

    with traffic(fleet, "team/big") as big_answers, traffic(fleet, "team/small") as small_answers:
        fleet.buy(second | {"startsIn": "-1m"})
        becomes(lambda: homes(fleet), [("big", first["id"]), ("small", second["id"])])
        eventually(lambda: not fleet.items("--context=east", "nodes", "-l", "modelplane.ai/pool=l4"))

        fleet.buy(first | {"endsIn": "69m"})  # Its drain window opened a minute ago.
        becomes(lambda: homes(fleet), [("big", second["id"]), ("small", "on-demand")])

        fleet.buy(first | {"endsIn": "-1m"})
        fleet.until(f"capacityreservation/{first['id']}", reason="Expired")
        answered = len(big_answers), len(small_answers)
        eventually(lambda: len(big_answers) > answered[0] + 4 and len(small_answers) > answered[1] + 4)
    assert homes(fleet) == [("big", second["id"]), ("small", "on-demand")]

    for name in ("big", "small"):
        assert len(fleet.get("-n", "team", f"md/{name}")["status"]["starts"]) >= 1

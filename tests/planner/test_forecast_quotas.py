"""The warnings about reservations that end, for teams with quotas."""

import pytest

from earmark.planner.forecast import stranded
from tests import builders as b
from tests.planner.planning import Planned

ENDING = b.reservation("ending", 4, block=True, namespaces=["search"], endTime=b.stamp(days=1))
PLATFORM = [*b.machine(), b.cluster("east", b.reserved_first(most=20)), ENDING]
SEARCH = b.deployment("ranker", 4, "search")
NEVER_RENTS = {"limits": {"hourlyCost": "0"}}


def losses(result):
    return [(loss.deployment[0], loss.reservation, loss.replicas) for loss in stranded(result.plan)]


def running(*documents, live):
    return Planned(PLATFORM, documents, live=live).then(started=True)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("limit", "lost"), [("0", 4), ("1", 3), ("4", 0)])
def test_replicas_that_their_team_cannot_afford_to_rent_for_are_stranded(limit, lost, live):
    result = running(SEARCH, b.quota("search", limits={"hourlyCost": limit}), live=live)
    assert losses(result) == ([("search", "ending", lost)] if lost else [])
    for loss in stranded(result.plan):
        assert "extend ending, reserve other capacity, or raise its quota's limits." in str(loss)
        assert "limits.hourlyCost" in str(loss)


def test_a_limit_on_gpus_strands_nothing_and_hides_no_loss():
    limited = b.quota("search", limits={"gpus": 4})
    assert losses(running(b.deployment("ranker", 6, "search"), limited, live=True)) == []
    reserved_only = b.deployment("ranker", 6, "search", capacity="RequireReserved")
    waiting = b.deployment("waiting", 4, "search", capacity="RequireOnDemand", priority=-1)
    (loss,) = stranded(running(reserved_only, limited, live=True).then(waiting).plan)
    assert (loss.deployment, loss.replicas, loss.down_until) == (("search", "ranker"), 4, None)


@pytest.mark.parametrize(("lend", "lost"), [(True, 0), (False, 3)])
def test_a_next_reservation_that_is_not_lent_is_no_way_out(lend, lost):
    quotas = b.quota("search", **NEVER_RENTS), b.quota("secret-team", {"next": 3}, lend=lend)
    result = running(SEARCH, quotas, live=True).then(b.reservation("next", 4))
    assert losses(result) == ([("search", "ending", lost)] if lost else [])
    assert all("not lent" in str(loss) and "secret" not in str(loss) for loss in stranded(result.plan))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("can_rent", [False, True])
def test_a_borrower_is_warned_that_an_owner_will_need_its_gpus(can_rent, live):
    borrower = b.deployment("chat", 4, "chat", capacity="Any" if can_rent else "RequireReserved")
    before = running(SEARCH, live=live).then(b.reservation("next", 4), borrower).then(started=True)
    result = before.then(b.quota("search", {"next": 3}))
    assert losses(result) == ([] if can_rent else [("chat", "next", 3)])
    for loss in stranded(result.plan):
        assert "when the team that is guaranteed those GPUs needs them" in str(loss)
        assert "ask for a guarantee in next" in str(loss)
        assert not any(name in str(loss) for name in ("search", "ranker"))

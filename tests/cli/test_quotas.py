"""Quotas in `earmark plan`, `explain` and `simulate`."""

import json

import pytest

from earmark import sdk
from earmark.cli import explain
from earmark.cli.timeline import print_timeline
from earmark.errors import BadInputError
from earmark.planner.output.explain import explain_deployment
from earmark.planner.settings import Settings
from tests import builders as b
from tests.driving import as_list
from tests.planner.planning import Planned
from tests.planner.team_pods import backfill

FLEET = [
    b.machine(price=2, capacity={"cpu": 16, "memory": "64Gi"}),
    b.cluster("east", b.reserved_first()),
    b.reservation(count=4),
]


def planned(*documents, **options):
    return sdk.plan(list(b.flattened(documents)), at=b.NOW, **options)


def running(*documents):
    """The documents, with the nodes, replicas and bound pods of their plan."""
    first = Planned(*documents)
    return list(first.then(list(first.bound()), started=True).given.values())


@pytest.fixture
def explained(tmp_path, capsys):
    def explained(target, *documents, namespace=None, output="text"):
        (path := tmp_path / "fleet.json").write_text(as_list(*documents))
        assert explain.run(target, namespace, [path], None, b.stamp(), Settings(), output) == 0
        printed = capsys.readouterr().out
        assert "rival" not in printed
        return json.loads(printed) if output == "json" else printed

    return explained


def test_a_fleet_without_quotas_gains_only_empty_lists():
    data = planned(FLEET, b.deployment())
    assert [data[key] for key in ("quotas", "evicted", "pendingEvictions", "cappedPriorities")] == [[]] * 4


def test_a_plan_gives_each_quotas_figures_and_the_capped_priorities():
    quotas = b.quota("owner", {"bought": 3}), b.quota(limits={"gpus": 6, "hourlyCost": "9.5"}, maxPriority=10)
    data = planned(FLEET, quotas, b.deployment(namespace="owner"), b.deployment(replicas=5, priority=50))
    fields = "name", "guaranteed", "used", "borrowed", "lent", "rented", "hourlyCost"
    assert [[quota[field] for field in fields] for quota in data["quotas"]] == [
        ["owner", 3, 1, 0, 2, 0, 0],
        ["team", 0, 5, 3, 0, 2, 4],
    ]
    assert data["quotas"][1]["limits"] == {"gpus": 6, "hourlyCost": 9.5}
    assert data["cappedPriorities"] == [
        {
            "kind": "ModelDeployment",
            "namespace": "team",
            "name": "model",
            "priority": 50,
            "countsAs": 10,
            "quota": "team",
        }
    ]


def test_gpus_in_a_reservation_whose_object_has_gone_are_listed_under_its_id():
    after = Planned(FLEET, b.quota(), b.deployment()).then(without=["CapacityReservation"], started=True)
    assert [row["name"] for row in after.report["quotas"][0]["reservations"]] == [b.reservation_id("bought")]


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ({"limits": {"hourlyCost": 100}}, "spec.limits.hourlyCost: must be a string; put quotes around it"),
        ({"limits": {"hourlyCost": "$100"}}, "spec.limits.hourlyCost: must be dollars"),
        ({"reclaimWithin": 30}, "spec.reclaimWithin: must be a time with a unit"),
        ({"reclaimWithin": "1d"}, "spec.reclaimWithin: must be a time with a unit"),
        ({"guaranteed": [{"reservation": "bought", "gpus": 1}] * 2}, "spec.guaranteed: duplicate entry 'bought'"),
    ],
)
def test_a_bad_quota_is_named_and_is_said_not_to_apply(spec, says):
    quota = b.quota()
    data = planned(FLEET, quota | {"spec": quota["spec"] | spec})
    assert f"CapacityQuota team: {says}" in data["errors"][0]
    assert data["warnings"] == ["quota team is invalid, so its guarantees and limits are not applied"]


@pytest.mark.parametrize(
    ("guaranteed", "state", "says"),
    [(2, "Guaranteed", "within its team's guarantee"), (1, "PartlyBorrowed", "1 of its team's 2"), (0, "Borrowed", "")],
)
def test_explain_says_whether_replicas_borrow(explained, guaranteed, state, says):
    quotas = b.quota(guaranteed={"bought": guaranteed}, maxPriority=1), b.quota("rival", {"bought": 2})
    fleet = FLEET, quotas, b.deployment(replicas=2, priority=7), b.deployment("rival", namespace="rival")
    assert [one["share"]["state"] for one in explained("md/model", fleet, output="json")["replicas"]] == [state] * 2
    text = explained("md/model", fleet)
    assert says in text
    assert "Its priority of 7 counts as 1, the maxPriority of quota team." in text


def test_explain_names_the_limits_that_would_place_every_replica(explained):
    model = b.deployment(replicas=7)
    text = explained("md/model", FLEET, model, b.quota(limits={"gpus": 5, "hourlyCost": "3"}))
    assert "limits.gpus of quota team to 7 and limits.hourlyCost of quota team to 6.00 would place 2 more" in text
    assert planned(FLEET, model, b.quota(limits={"gpus": 7, "hourlyCost": "6.00"}))["unplaced"] == []


def test_explain_does_not_offer_a_higher_limit_where_there_is_no_room(explained):
    model = b.deployment(replicas=6, capacity="RequireReserved")
    assert "wouldHelp" not in explained("md/model", FLEET, model, b.quota(limits={"gpus": 4}), output="json")


def test_explain_says_that_idle_gpus_are_not_lent(explained):
    text = explained("md/model", FLEET, b.deployment(), b.quota("rival", {"bought": 4}, lend=False))
    assert "Namespace team is in no quota" in text
    assert "not on bought: guaranteed and not lent" in text


def test_explain_suggests_no_name_from_another_namespace(explained):
    with pytest.raises(BadInputError, match=r"in namespace team$"):
        explained("md/rivals", FLEET, b.deployment("rival", namespace="rival"), namespace="team")


def test_explain_lists_a_quotas_problems_and_its_own_waiting_work(explained):
    quotas = b.quota(guaranteed={"bought": 3}, limits={"gpus": 3}), b.quota("rival", {"bought": 2})
    text = explained("quota/team", FLEET, quotas, b.deployment(replicas=4), b.deployment(namespace="rival", gpus=9))
    for words in ("holds 3 GPUs of the 3 allowed", "Overcommitted: ", "Does not fit: team/model"):
        assert words in text


@pytest.mark.parametrize("policy", ["Never", "PreemptLowerPriority"])
def test_explain_offers_a_guarantee_and_preemption_only_where_they_would_help(explained, policy):
    full = running(
        FLEET, b.quota("rival", {"bought": 3}), b.deployment("rival", 4, "rival", capacity="RequireReserved")
    )
    model = b.deployment(replicas=2, priority=5, capacity="RequireReserved", preemptionPolicy=policy)
    assert explained("md/model", full, model, output="json").get("wouldHelp", []) == [
        "A guarantee of 1 GPU on reservation bought would place 1 more replica.",
        "placement.preemptionPolicy: PreemptLowerPriority would place 1 more replica,"
        " by stopping work of a lower priority.",
    ] * (policy == "Never")


def test_explain_tells_a_borrower_what_it_gives_up(explained):
    lent = running(FLEET, b.quota("rival", {"bought": 4}), b.deployment(replicas=4, capacity="RequireReserved"))
    text = explained("md/model", lent, b.deployment("rival", 1, "rival"))
    assert "It gives up the GPUs of 1 running replica: borrowed GPUs taken back" in text


def test_both_sides_of_a_take_back_are_told_the_deadline():
    lent = Planned(FLEET, b.deployment("rival", 4, "rival"), live=True).then(b.deployment(), started=True)
    plan = lent.then(b.quota(guaranteed={"bought": 1}, reclaimWithin="45m"), started=True).plan
    owner, borrower = (explain_deployment(plan, plan.deployments[key]) for key in [("team", "model"), ("rival",) * 2])
    assert (
        owner["replicas"][0]["notOn"][0]["reason"] == "GPUs being freed for it (by 2027-01-15 12:45 UTC at the latest)"
    )
    assert [one["eviction"]["deadline"] for one in borrower["replicas"] if "eviction" in one] == [b.stamp(minutes=45)]
    assert "rival" not in str(owner)
    assert "team/" not in str(borrower)


def test_an_evicted_pod_is_in_the_plan_its_timeline_and_explain(explained, capsys):
    fleet = running(FLEET, backfill(4)), b.deployment("rival", namespace="rival")
    data = planned(fleet, until=b.stamp(hours=1))
    (evicted,) = data["evicted"]
    assert (evicted["namespace"], evicted["gpus"], evicted["reason"]) == ("batch", 1, "backfill gave way to a model")
    assert data["timeline"][0]["evicted"] == [evicted]
    assert "It is evicted: backfill gave way to a model. It waits." in explained(f"pod/{evicted['name']}", fleet)
    print_timeline(data, b.NOW, b.NOW)
    assert "batch: 1 pod evicted" in capsys.readouterr().out


def test_a_timeline_shows_a_deadline_until_the_borrower_has_moved():
    lent = running(FLEET, b.quota(guaranteed={"bought": 4}), b.deployment("rival", 4, "rival"))
    start, end = planned(lent, b.deployment(), until=b.stamp(hours=1))["timeline"]
    assert [(row["namespace"], row["deadline"]) for row in start["pendingEvictions"]] == [
        ("rival", b.stamp(minutes=30))
    ]
    assert ("pendingEvictions" in end, start["quotas"][0]["used"], end["quotas"][0]["used"]) == (False, 0, 1)


@pytest.mark.parametrize(
    ("within", "waited", "moved", "stopped"), [("30m", 10, 2, 0), ("4m", 4, 0, 2), ("0s", 0, 0, 2)]
)
def test_a_replay_keeps_deadlines_and_adds_up_each_team(within, waited, moved, stopped):
    fleet = FLEET, b.quota(guaranteed={"bought": 4}, reclaimWithin=within), b.deployment("rival", 4, "rival")
    demand = [
        {"time": b.stamp(minutes=at), "deployment": "team/model", "concurrency": load}
        for at, load in {0: 16, 60: 48, 120: 48}.items()
    ]
    documents = list(b.flattened([fleet, b.autoscaled(least=1)]))
    owner, rival = sdk.simulate(documents, demand=demand, policy="hpa")["teams"]
    used = 1 * 2 + 2 * (60 - waited) / 60
    assert (owner["name"], owner["guaranteedGpuHours"], owner["waitedMinutes"]) == ("team", 8, waited)
    assert owner["usedGpuHours"] == pytest.approx(used, abs=0.001)
    assert owner["lentGpuHours"] == rival["borrowedGpuHours"] == 4
    assert (rival["kind"], rival["replicasMoved"], rival["replicasStopped"]) == ("Namespace", moved, stopped)
    later = sdk.simulate(documents, demand=demand, policy="hpa", score_from=b.stamp(minutes=90))["teams"][1]
    assert (later["replicasMoved"], later["replicasStopped"], later["rentedGpuHours"]) == (0, 0, 1.5)

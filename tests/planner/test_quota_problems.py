"""What a quota's conditions and a plan's warnings say about guarantees and limits."""

import pytest

from earmark.planner.output.quota_problems import quota_problems
from tests import builders as b
from tests.planner.planning import Planned

MACHINE = b.machine(gpus=4, price=8)
FLEET = [MACHINE, b.cluster("east", b.reserved_first())]


def problems(*documents, of="team", **options):
    planned = documents[0] if isinstance(documents[0], Planned) else Planned(*documents, **options)
    assert not planned.errors
    found = next(by_type for quota, by_type in quota_problems(planned.plan).items() if quota.name == of)
    for problem in filter(None, found.values()):
        assert "rival" not in problem.message
        assert problem.message.split(". ")[0] in planned.warnings
    return {type: problem and f"{problem.reason}: {problem.message}" for type, problem in found.items()}


def test_a_sound_quota_has_none():
    quotas = b.quota(guaranteed={"bought": 4}, limits={"gpus": 4}, lend=False), b.quota("rival", {"bought": 4})
    found = problems(FLEET, b.reservation(), quotas, b.deployment(replicas=4))
    assert len(found) == 5
    assert not any(found.values())


@pytest.mark.parametrize(
    ("reservation", "reason", "says"),
    [
        (b.reservation(count=1), "Overcommitted", "7 GPUs in all, exceed the 4 that it has. Lower them by 3"),
        (b.reservation(available=1), "Overcommitted", "exceed the 4 of its 8 that other machines leave free"),
        (b.reservation("another"), "NotFound", "there is no CapacityReservation bought"),
        (b.reservation(state="NotFound"), "NotFound", "id and region"),
        (b.reservation(state="Scheduled", startTime=b.stamp(days=1)), "Scheduled", "starts at 2027-01-16 12:00 UTC"),
        (b.reservation(endTime=b.stamp(days=-1)), "Ended", "at 2027-01-14 12:00 UTC"),
        (b.reservation(block=True, endTime=b.stamp(minutes=45)), "Draining", "It outlives the reservation"),
        (b.reservation(total=None, available=None), "Unknown", "no status.total"),
        (b.reservation(region="us-west-2"), "Unusable", "no pool can use reservation bought"),
        (b.reservation(namespaces=["rival"]), "NoAccess", "spec.access.namespaces"),
    ],
)
def test_a_guarantee_that_cannot_be_met(reservation, reason, says):
    found = problems(FLEET, reservation, b.quota(guaranteed={"bought": 3}), b.quota("rival", {"bought": 4}))
    assert found["GuaranteesMet"].startswith(reason)
    assert says in found["GuaranteesMet"]


def test_pools_that_cannot_hold_the_guarantees():
    fleet = [MACHINE, b.cluster("east", b.reserved_first(most=3)), b.reservation(count=4), b.reservation("more")]
    alone = problems(fleet, b.quota(guaranteed={"bought": 13}))["GuaranteesMet"]
    assert "need 4 nodes, and the pools that select it (east/small) may have 3. Raise maxNodeCount by 1" in alone
    together = problems(fleet, b.quota(guaranteed={"bought": 8}), b.quota("rival", {"more": 8}))["GuaranteesMet"]
    assert "need 2 nodes (4 with those on other reservations)" in together


def test_a_reservation_without_gpus():
    pool = {"name": "cpu", "maxNodeCount": 2, "capacityTypes": ["reserved"]}
    pool["requirements"] = [{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["plain"]}]
    pool["reservationSelectorTerms"] = [{"name": "bought"}]
    plain = b.instance_type("plain", capacity={"cpu": "4", "memory": "16Gi"})
    found = problems(plain, b.cluster("east", pool), b.reservation(of="plain"), b.quota(guaranteed={"bought": 1}))
    assert "have no GPUs" in found["GuaranteesMet"]


def test_a_distant_end_is_a_notice():
    found = problems(FLEET, b.reservation(endTime=b.stamp(days=365)), b.quota(guaranteed={"bought": 1}))
    assert found["GuaranteesMet"] is None
    assert "a guarantee outlives reservation bought, which ends at 2028-01-15 12:00 UTC" in found["GuaranteesLast"]


def test_a_guarantee_above_the_limit():
    found = problems(FLEET, b.reservation(), b.quota(guaranteed={"bought": 8}, limits={"gpus": 6}))
    assert "guaranteed 8 GPUs, and limits.gpus lets it hold 6. Raise limits.gpus to 8" in found["GuaranteesMet"]


def test_a_namespace_in_two_quotas():
    found = problems(FLEET, b.quota(), b.quota("rival", namespaces=["rival", "team"]))
    assert "namespace team is in 2 quotas" in found["NamespacesExclusive"]


@pytest.mark.parametrize(
    ("limits", "says"),
    [({"gpus": 2}, "holds 4 GPUs, and limits.gpus is 2"), ({"hourlyCost": "0"}, "rents for $8.00 an hour")],
)
def test_a_lowered_limit(limits, says):
    lowered = Planned(FLEET, b.deployment(replicas=4)).then(b.quota(limits=limits), started=True)
    assert says in problems(lowered)["WithinLimits"]


@pytest.mark.parametrize(
    ("matching", "setting", "is_reported"),
    [("open", "Consume", True), ("open", "Ignore", False), ("targeted", "Consume", False)],
)
def test_gpus_that_the_cloud_would_lend(matching, setting, is_reported):
    cluster = b.cluster("east", b.reserved_first(), openReservations=setting)
    reservation, quota = b.reservation(instanceMatchCriteria=matching), b.quota(guaranteed={"bought": 4}, lend=False)
    found = problems(MACHINE, cluster, reservation, quota)["LendingEnforced"]
    assert ("Set openReservations: Ignore on east" in (found or "")) == is_reported


def test_a_warning_names_every_quota_that_has_the_problem():
    planned = Planned(FLEET, b.reservation(), b.quota(guaranteed={"bought": 8}), b.quota("rival", {"bought": 1}))
    assert [warning.split(":")[0] for warning in planned.report["warnings"]] == ["quotas rival, team"]

"""Which idle slot is blamed on which machine, and why."""

import random
from collections import Counter

import pytest

from earmark.audit.prices import Prices
from tests.audit.accounts import L4, audited, aws, blame, coming_block, ec2, gce_reservation, odcr, vm
from tests.builders import stamp

SSD = {"interface": "NVME", "diskSizeGb": "375"}
N1 = {"machineType": "n1-standard-8"}


@pytest.mark.parametrize(
    ("cause", "reservation", "instance"),
    [
        ("PreferenceNone", odcr(), ec2(preference="none")),
        ("Targeted", odcr(InstanceMatchCriteria="targeted"), ec2()),
        ("Targeted", odcr(InstanceMatchCriteria="targeted"), ec2(preference="none")),
        ("Targeted", odcr(ReservationType="capacity-block"), ec2()),
        ("Targeted", odcr(Interruptible=True), ec2()),
        ("OtherTarget", odcr(), ec2(target="cr-expired")),
        ("Zone", odcr(), ec2(zone="us-east-1b")),
        ("Zone", odcr(OwnerId="999"), ec2(place={"AvailabilityZoneId": "use1-az1"})),
        ("Zone", odcr(OutpostArn="arn:aws:outposts:us-east-1:1:outpost/op-1"), ec2()),
        (
            "PreferenceNone",
            odcr(OwnerId="999"),
            ec2("i-1", "none", "us-east-1c", place={"AvailabilityZoneId": "use1-az4"}),
        ),
        ("Platform", odcr(), ec2(PlatformDetails="Red Hat Enterprise Linux")),
        ("Platform", odcr(), ec2(PlatformDetails=None, Platform="windows")),
        ("Tenancy", odcr(Tenancy="dedicated"), ec2()),
        ("Placement", odcr(PlacementGroupArn="arn:aws:ec2:us-east-1:1:placement-group/close"), ec2()),
        ("PreferenceNone", odcr(), ec2(preference="none", place={"GroupName": "close"})),
        ("Unexplained", odcr(), ec2()),
    ],
)
def test_each_cause_on_aws(cause, reservation, instance):
    assert blame(*aws([reservation], [instance])) == [(cause, 1, "i-1")]


@pytest.mark.parametrize(
    ("cause", "reservation", "instance"),
    [
        ("PreferenceNone", gce_reservation(), vm(affinity="NO_RESERVATION")),
        ("Targeted", gce_reservation(specificReservationRequired=True), vm()),
        ("Zone", gce_reservation(), vm(zone="us-central1-b")),
        ("Shape", gce_reservation(shape={"minCpuPlatform": "Intel Cascade Lake"}), vm()),
        ("Shape", gce_reservation(shape={"localSsds": [SSD, SSD]}), vm(disks=[SSD | {"type": "SCRATCH"}])),
        ("Shape", gce_reservation(shape=N1), vm(guestAccelerators=[L4[0] | {"acceleratorCount": 2}], **N1)),
        ("Tenancy", gce_reservation(), vm(scheduling={"nodeAffinities": [{"key": "group"}]})),
        ("Placement", gce_reservation(resourcePolicies={"placement": "regions/r/resourcePolicies/close"}), vm()),
        ("NotShared", gce_reservation(), vm(project="theirs")),
        (
            "PreferenceNone",
            gce_reservation(shareSettings={"shareType": "SPECIFIC_PROJECTS", "projectMap": {"theirs": {}}}),
            vm(affinity="NO_RESERVATION", project="theirs", disks=[{"type": "PERSISTENT", "diskSizeGb": "100"}]),
        ),
    ],
)
def test_each_cause_on_google(cause, reservation, instance):
    assert blame([reservation], [instance]) == [(cause, 1, "vm-1")]


@pytest.mark.parametrize(
    "documents",
    [
        aws([odcr()], [ec2(preference="none", state="stopped")]),
        aws([odcr()], [ec2(preference="none", InstanceLifecycle="spot")]),
        aws([odcr()], [ec2(CapacityReservationId="cr-other")]),
        aws([odcr()], [ec2(CapacityReservationId="cr-1")]),
        aws([odcr()], [ec2(InstanceLifecycle="capacity-block")]),
        aws([odcr()], [ec2(preference="none", InstanceType="p4d.24xlarge")]),
        aws([odcr()], [ec2(preference="none", zone="us-west-2a")]),
        [[gce_reservation()], [vm(affinity="NO_RESERVATION", status="TERMINATED")]],
        [[gce_reservation()], [vm(affinity="NO_RESERVATION", scheduling={"provisioningModel": "SPOT"})]],
        [[gce_reservation()], [vm(affinity="NO_RESERVATION", scheduling={"preemptible": True})]],
        [[gce_reservation()], [vm(inside="other")]],
        [
            [gce_reservation()],
            [vm(reservationAffinity={"consumeReservationType": "SPECIFIC_RESERVATION", "values": ["x"]})],
        ],
        [[gce_reservation()], [vm()]],  # Older output: it is the one that fills the slot in use.
        [[gce_reservation(shape=N1)], [vm(affinity="NO_RESERVATION", guestAccelerators=[], **N1)]],
    ],
)
def test_look_alikes_are_not_blamed(documents):
    assert blame(*documents) == [("NoDemand", 1)]


def test_what_is_full_over_or_yet_to_start_is_not_idle():
    quiet = [odcr("cr-1", free=0), odcr("cr-2", State="expired"), odcr("cr-3", State="scheduled")]
    future = gce_reservation() | {"kind": "compute#futureReservation", "status": {}, "reservationName": "l4"}
    assert blame(*aws(quiet, [ec2(preference="none")])) == []
    assert blame([gce_reservation(used=0)], [future | {"timeWindow": {"startTime": stamp(days=1)}}]) == []


def test_a_block_that_was_listed_before_its_start_is_idle_at_its_real_size_only_after_it():
    before = audited(*aws([coming_block(4, StartDate=stamp(days=1))], []))
    assert (before["idleSlots"], before["hourlyCost"], before["activeReservations"]) == (0, 0, 0)
    after = audited(*aws([coming_block(4, StartDate=stamp(days=-1))], []))
    assert (after["idleSlots"], after["hourlyCost"], after["activeReservations"]) == (4, 220, 1)


def test_a_started_block_of_unknown_size_is_named():
    (note,) = audited(*aws([coming_block(None, StartDate=stamp(days=-1))], []))["unseen"]
    assert note.startswith("The size of cr-1")


def test_the_closest_machine_is_blamed_and_everything_counts_once():
    reservations = [odcr("cr-1", AvailabilityZone="us-east-1b", AvailabilityZoneId="use1-az1"), odcr("cr-2")]
    once = aws(reservations, [ec2(preference="none")])
    assert blame(*once, *once) == [("PreferenceNone", 1, "i-1"), ("NoDemand", 1)]
    assert audited(*once, *once)["hourlyCost"] == 110


def test_every_cause_that_must_be_cured_is_given():
    (finding,) = audited(*aws([odcr()], [ec2(preference="none", zone="us-east-1b")]))["findings"]
    assert finding["causes"] == ["Zone", "PreferenceNone"]


def test_an_end_under_running_machines():
    block = odcr("cr-1", free=0, total=1, ReservationType="capacity-block", EndDate=stamp(days=2))
    inside = ec2(CapacityReservationId="cr-1", InstanceLifecycle="capacity-block")
    others = [odcr("cr-2", free=0, EndDate=stamp(days=6)), odcr("cr-3", free=0, EndDate=stamp(days=8))]
    assert blame(*aws([block, *others], [inside])) == [("Reclaimed", 1, "i-1"), ("Lapses", 2)]
    calendar = gce_reservation(used=2, reservationMode="CALENDAR", deleteAtTime=stamp(hours=5))
    assert blame([calendar], [vm(inside="l4")]) == [("Reclaimed", 2, "vm-1")]


def test_an_unknown_price_is_not_zero_and_a_list_price_leaves_out_attached_gpus():
    found = audited([gce_reservation(shape=N1)], [], prices=Prices(listed={(None, "n1-standard-8"): 0.38}))
    assert (found["findings"][0]["hourlyCost"], found["unpricedSlots"]) == (None, 1)
    assert "The price of n1-standard-8" in found["unseen"][0]


def test_it_says_what_it_could_not_see():
    reservations, instances = aws([odcr(OwnerId="999")], [ec2(CapacityReservationId="cr-9")])
    assert "describe-instances" in audited(reservations)["unseen"][0]
    unseen = " ".join(audited(reservations, instances | {"NextToken": "more"})["unseen"])
    assert all(each in unseen for each in ("one page", "compared by name", "other AWS accounts", "cr-9"))


def test_it_says_when_a_state_or_a_calendar_end_is_unknown():
    reservations = [gce_reservation("odd", status="PAUSED"), gce_reservation("week", reservationMode="CALENDAR")]
    unseen = " ".join(audited(reservations, [])["unseen"])
    assert "Whether odd is billed" in unseen
    assert "When calendar reservation week ends" in unseen


@pytest.mark.parametrize("seed", range(30))
def test_as_many_as_possible_are_paired_once_in_any_order(seed):
    rng = random.Random(seed)

    def some():
        return {"InstanceType": rng.choice(["p5.48xlarge", "g6.xlarge"])}

    reservations = [
        odcr(f"cr-{n}", rng.randrange(4), 4, Tenancy=rng.choice(["default", "dedicated"]), **some()) for n in range(5)
    ]
    instances = [
        ec2(f"i-{n}", rng.choice(["open", "none"]), f"us-east-1{rng.choice('ab')}", **some())
        for n in range(rng.randrange(15))
    ]
    findings = audited(*aws(reservations, instances))["findings"]
    idle = sum((Counter({each["InstanceType"]: each["AvailableInstanceCount"]}) for each in reservations), Counter())
    blamed = [one["id"] for each in findings for one in each["instances"]]
    assert sum(each["slots"] for each in findings) == idle.total()
    assert len(blamed) == len(set(blamed)) == (idle & Counter(each["InstanceType"] for each in instances)).total()
    assert audited(*aws(reservations[::-1], instances[::-1]))["findings"] == findings

"""The drivers and the audit are given the same records, and must read the same reservations from them."""

from datetime import timedelta

import pytest

from earmark.clouds.aws import reservations as aws_driver
from earmark.clouds.cloud import CloudError
from earmark.clouds.gcp import reservations as gcp_driver
from earmark.clouds.gcp.reservations import Place
from earmark.inventory.records import Records
from tests.audit.accounts import API, aws, blame, coming_block, ec2, gce_reservation, odcr, vm
from tests.builders import NOW, stamp

ZONES = {"use1-az4": "us-east-1a", "use1-az1": "us-east-1b"}
L4 = Place("ours", "us-central1-a", "l4")
WEEK = {"seconds": "604800"}
BLOCK = {"ReservationType": "capacity-block", "EndDate": stamp(days=1)}


class Listed:
    """Answers a driver's list calls with fixed records. It stands in for an AWS Region and for a Google Session."""

    name = "us-east-1"

    def __init__(self, **lists):
        self.lists = lists

    async def every(self, action, key, **params):
        return self.lists.get(key, [])

    async def in_region(self, collection, project, region, **params):
        return self.lists.get(collection, [])


def without(record, *fields):
    return {name: value for name, value in record.items() if name not in fields}


def future(name="request", status="FULFILLED", mode="CALENDAR", **window):
    return {
        "kind": "compute#futureReservation",
        "name": name,
        "zone": f"{API}/ours/zones/us-central1-a",
        "reservationName": "l4",
        "reservationMode": mode,
        "specificSkuProperties": {"totalCount": "4", "instanceProperties": {"machineType": "g2-standard-8"}},
        "timeWindow": window,
        "status": {"procurementStatus": status},
    }


def read_by_audit(*documents):
    records = Records()
    for document in documents:
        records.add("saved.json", document)
    return records.account(NOW).reservations, records.errors


async def read_on_aws(*records):
    zones = [{"ZoneId": zone_id, "ZoneName": name} for zone_id, name in ZONES.items()]
    survey = await aws_driver.survey(Listed(CapacityReservations=records), ZONES, [], {})
    return survey, *read_by_audit({"CapacityReservations": list(records), "AvailabilityZones": zones})


async def read_on_google(records, futures):
    cloud = Listed(reservations=records, futureReservations=futures)
    return await gcp_driver.survey(cloud, "ours", "us-central1", [], NOW), *read_by_audit(records, futures)


def assert_agree(status, audited, expected):
    assert {field: getattr(status, field) for field in expected} == expected
    is_live = status.state in ("Active", "Unknown")
    assert [reservation.as_status(0, status.unusable) for reservation in audited] == ([status] if is_live else [])


def after(**delta):
    return NOW + timedelta(**delta)


EC2_CASES = {
    "plain": (odcr(), {"state": "Active", "total": 2, "available": 1, "reclaim_time": None}),
    "no criteria": (without(odcr(), "InstanceMatchCriteria"), {"instance_match_criteria": "open"}),
    "block with no criteria": (
        without(odcr(**BLOCK), "InstanceMatchCriteria"),
        {"instance_match_criteria": "targeted"},
    ),
    "new criteria": (odcr(InstanceMatchCriteria="invited"), {"instance_match_criteria": "targeted"}),
    "block": (odcr(**BLOCK), {"end_time": after(days=1), "reclaim_time": after(days=1, minutes=-40)}),
    "ultraserver": (odcr(**BLOCK, LaunchStatus="launchable"), {"reclaim_time": after(hours=23)}),
    "null launch status": (odcr(**BLOCK, LaunchStatus=None), {"reclaim_time": after(days=1, minutes=-40)}),
    "unlimited": (odcr(EndDate=stamp(days=1), EndDateType="unlimited"), {"end_time": None}),
    "interruptible": (odcr(Interruptible=True), {"interruptible": True}),
    "more free than total": (odcr(free=5), {"available": 2}),
    "zone by its owner's name": (odcr(OwnerId="999", AvailabilityZone="us-east-1f"), {"zone": "us-east-1a"}),
    "tags": (odcr(Tags=[{"Key": "team", "Value": "a"}, {"Key": "bare"}]), {"tags": {"team": "a", "bare": ""}}),
    "unknown state": (odcr(State="unavailable"), {"state": "Unknown", "available": 1}),
    "delayed": (odcr(State="delayed", StartDate=stamp(days=-1)), {"state": "Scheduled", "start_time": None}),
    "cancelled": (odcr(State="cancelled"), {"state": "Expired"}),
    "block before its start": (coming_block(4), {"state": "Scheduled", "total": 4, "available": 0}),
    "block before it is paid for": (coming_block(4, State="payment-pending"), {"total": 4}),
    "block without its size": (coming_block(None), {"state": "Scheduled", "total": None}),
    "block with an unreadable size": (coming_block("-4"), {"total": None}),
    "block whose payment failed": (coming_block(4, State="payment-failed"), {"state": "Expired", "total": 0}),
    "future-dated without counts": (
        without(odcr(State="scheduled"), "TotalInstanceCount", "AvailableInstanceCount")
        | {"CommitmentInfo": {"CommittedInstanceCount": 8}},
        {"state": "Scheduled", "total": 8, "available": 0},
    ),
}


@pytest.mark.parametrize(("record", "expected"), EC2_CASES.values(), ids=EC2_CASES)
async def test_they_agree_on_ec2(record, expected):
    survey, audited, errors = await read_on_aws(record)
    assert errors == []
    assert_agree(survey.find("cr-1").status, audited, expected)


RUNNING = future(startTime=stamp(days=-6), duration=WEEK)
RECLAIMED_TOMORROW = {"state": "Active", "end_time": after(days=1), "reclaim_time": after(days=1)}
GOOGLE_CASES = {
    "plain": ([gce_reservation()], [], {"state": "Active", "available": 1, "instance_match_criteria": "open"}),
    "calendar without its future reservation": (
        [gce_reservation(reservationMode="CALENDAR", deleteAtTime=stamp(days=1))],
        [],
        RECLAIMED_TOMORROW,
    ),
    "window with a duration": ([gce_reservation()], [RUNNING], RECLAIMED_TOMORROW),
    "calendar on the reservation and the window on its future": (
        [gce_reservation(reservationMode="CALENDAR")],
        [without(RUNNING, "reservationMode")],
        RECLAIMED_TOMORROW,
    ),
    "a later booking hides no running one": (
        [gce_reservation(used=0)],
        [RUNNING, future("next", "APPROVED", startTime=stamp(days=30), duration=WEEK)],
        RECLAIMED_TOMORROW,
    ),
    "an ended booking hides no later one": (
        [gce_reservation(used=0)],
        [
            future(startTime=stamp(days=-9), duration=WEEK),
            future("next", "APPROVED", startTime=stamp(days=30), duration=WEEK),
        ],
        {"state": "Scheduled", "available": 0, "reclaim_time": after(days=37)},
    ),
    "a declined request changes nothing": (
        [gce_reservation(used=0)],
        [future(status="DECLINED", startTime=stamp(days=1), duration=WEEK)],
        {"state": "Active", "available": 2, "reclaim_time": None},
    ),
    "in use before more is delivered": (
        [gce_reservation(used=1)],
        [future(status="APPROVED", mode="DEFAULT", startTime=stamp(days=1))],
        {"state": "Active", "available": 1},
    ),
    "inactive until its start": (
        [gce_reservation(used=0, status="INACTIVE")],
        [future(status="APPROVED", startTime=stamp(days=1))],
        {"state": "Scheduled", "unusable": None},
    ),
    "empty until its start": (
        [gce_reservation(used=0, total=0)],
        [future(status="APPROVED", startTime=stamp(days=1))],
        {"state": "Scheduled", "total": 4, "available": 0},
    ),
    "not made yet": (
        [],
        [future(status="APPROVED", startTime=stamp(days=1), duration=WEEK)],
        {"state": "Scheduled", "total": 4, "instance_type": "g2-standard-8", "reclaim_time": after(days=8)},
    ),
    "deleted after a duration": (
        [gce_reservation(creationTimestamp=stamp(days=-6), deleteAfterDuration=WEEK)],
        [],
        {"end_time": after(days=1), "reclaim_time": None},
    ),
    "unknown status": ([gce_reservation(status="PAUSED")], [], {"state": "Unknown", "available": 1}),
}


@pytest.mark.parametrize(("records", "futures", "expected"), GOOGLE_CASES.values(), ids=GOOGLE_CASES)
async def test_they_agree_on_compute_engine(records, futures, expected):
    for in_order in (futures, futures[::-1]):
        survey, audited, errors = await read_on_google(records, in_order)
        assert errors == []
        assert_agree(survey.find(L4), audited, expected)


@pytest.mark.parametrize("record", [gce_reservation(), None])
async def test_one_reservation_alone_reads_as_it_does_in_a_survey(record):
    booked = RUNNING | {"status": {"procurementStatus": "PROVISIONING"}}
    survey, _, _ = await read_on_google([record] if record else [], [booked])
    assert gcp_driver.status_of(record, booked, L4, 0, NOW) == survey[L4]


@pytest.mark.parametrize(
    "odd",
    [
        odcr("cr-2", free="many"),
        odcr("cr-2", total=2**40),
        odcr("cr-2", **BLOCK) | {"EndDate": "0001-01-01T00:00:00Z"},
        without(odcr("cr-2"), "AvailableInstanceCount"),
        without(odcr("cr-2"), "InstanceType"),
    ],
)
async def test_an_odd_ec2_record_is_an_error_and_hides_no_other(odd):
    survey, audited, (error,) = await read_on_aws(odd, odcr("cr-1"))
    assert list(survey) == [reservation.id for reservation in audited] == ["cr-1"]
    assert "cr-2" in error
    with pytest.raises(CloudError, match="cannot be read"):
        survey.find("cr-2")


@pytest.mark.parametrize(
    "odd",
    [
        gce_reservation("odd", total="many"),
        gce_reservation("odd", deleteAtTime="tomorrow"),
        gce_reservation("odd", creationTimestamp=stamp(), deleteAfterDuration={"seconds": "315576000000"}),
    ],
)
async def test_an_odd_google_record_is_an_error_and_hides_no_other(odd):
    survey, audited, (error,) = await read_on_google([odd, gce_reservation()], [])
    assert (list(survey), [reservation.name for reservation in audited], "odd" in error) == ([L4], ["l4"], True)
    with pytest.raises(CloudError, match="cannot be read"):
        survey.find(L4._replace(name="odd"))


async def test_a_reservation_is_not_taken_for_endless_when_its_future_reservation_is_odd():
    survey, _, errors = await read_on_google([gce_reservation(), gce_reservation("other")], [future(endTime="soon")])
    assert ([place.name for place in survey], len(errors)) == (["other"], 1)
    with pytest.raises(CloudError, match="its future reservation"):
        survey.find(L4)


async def test_an_id_that_no_object_could_point_at_hides_no_other():
    assert list((await read_on_aws(odcr("CR_2"), without(odcr(), "CapacityReservationId"), odcr()))[0]) == ["cr-1"]
    assert list((await read_on_google([gce_reservation("Not_A_Name"), gce_reservation()], []))[0]) == [L4]


async def test_both_find_a_machine_in_a_shared_reservation_by_its_project_number():
    shared = gce_reservation(used=2, reservationMode="CALENDAR", deleteAtTime=stamp(days=1))
    instance = vm(project="theirs", inside="l4", labels={"earmark-owner": "uid"})
    cloud = Listed(reservations=[shared], instances=[instance])
    assert (await gcp_driver.survey(cloud, "ours", "us-central1", [("theirs", "uid")], NOW))[L4].used == 1
    assert blame([shared], [instance]) == [("Reclaimed", 2, "vm-1")]


def test_the_audit_knows_a_placement_group_by_its_id_as_a_launch_does():
    reservation = odcr(PlacementGroupArn="arn:aws:ec2:us-east-1:1:placement-group/pg-0abc")
    instance = ec2(preference="none", place={"GroupName": "close", "GroupId": "pg-0abc"})
    assert blame(*aws([reservation], [instance])) == [("PreferenceNone", 1, "i-1")]


def test_a_reservation_in_an_unknown_state_is_not_passed_over():
    assert blame(*aws([odcr(State="unavailable")], [ec2()])) == [("UnknownState", 1, "i-1")]

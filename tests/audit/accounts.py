"""Records as the clouds' command lines print them, with defaults."""

from datetime import timedelta

from earmark.audit.findings import audit
from earmark.audit.prices import Prices
from earmark.inventory.records import Records
from tests.builders import NOW

OWNER, API = "111122223333", "https://compute.invalid/compute/v1/projects"
L4 = [{"acceleratorType": "nvidia-l4", "acceleratorCount": 1}]


def odcr(name="cr-1", free=1, total=2, **fields):
    return {
        "CapacityReservationId": name,
        "OwnerId": OWNER,
        "InstanceType": "p5.48xlarge",
        "InstancePlatform": "Linux/UNIX",
        "AvailabilityZone": "us-east-1a",
        "AvailabilityZoneId": "use1-az4",
        "Tenancy": "default",
        "TotalInstanceCount": total,
        "AvailableInstanceCount": free,
        "State": "active",
        "InstanceMatchCriteria": "open",
        "EndDateType": "limited" if "EndDate" in fields else "unlimited",
    } | fields


def coming_block(size, **fields):
    """A Capacity Block before its start. A size of None leaves out the tag that gives it."""
    tag = {"Key": "aws:ec2capacityreservation:incrementalRequestedQuantity", "Value": str(size)}
    block = {"State": "scheduled", "ReservationType": "capacity-block", "Tags": [] if size is None else [tag]}
    return odcr(free=0, total=0, **block | fields)


def ec2(name="i-1", preference="open", zone="us-east-1a", state="running", target=None, place=None, **fields):
    wish = {"CapacityReservationTarget": {"CapacityReservationId": target}} if target else {}
    return {
        "InstanceId": name,
        "InstanceType": "p5.48xlarge",
        "State": {"Name": state},
        "Placement": {"AvailabilityZone": zone, "GroupName": "", "Tenancy": "default"} | (place or {}),
        "PlatformDetails": "Linux/UNIX",
        "CapacityReservationSpecification": wish or {"CapacityReservationPreference": preference},
    } | fields


def aws(reservations, instances):
    return [{"CapacityReservations": reservations}, {"Reservations": [{"OwnerId": OWNER, "Instances": instances}]}]


def _zonal(kind, name, project, zone):
    return {"kind": f"compute#{kind}", "name": name, "zone": f"{API}/{project}/zones/{zone}"}


def gce_reservation(name="l4", used=1, total=2, shape=None, project="ours", zone="us-central1-a", **fields):
    properties = {"machineType": "g2-standard-8", "guestAccelerators": L4} | (shape or {})
    sized = {"count": str(total), "inUseCount": str(used), "instanceProperties": properties}
    return _zonal("reservation", name, project, zone) | {"status": "READY", "specificReservation": sized} | fields


def vm(name="vm-1", affinity="ANY_RESERVATION", inside=None, project="ours", zone="us-central1-a", **fields):
    consumed = {"reservationConsumptionInfo": {"consumedReservation": f"projects/123/reservations/{inside}"}}
    return (
        _zonal("instance", name, project, zone)
        | {"status": "RUNNING", "machineType": f"{API}/{project}/zones/{zone}/machineTypes/g2-standard-8"}
        | {"guestAccelerators": L4, "reservationAffinity": {"consumeReservationType": affinity}}
        | ({"resourceStatus": consumed} if inside else {})
        | fields
    )


def audited(*documents, prices=None):
    records = Records()
    for each in documents:
        records.add("saved.json", each)
    assert records.errors == []
    return audit(records.account(NOW), prices or Prices({"p5.48xlarge": 55, "g2-standard-8": 1}), NOW, timedelta(7))


def blame(*documents):
    return [(e["cause"], e["slots"], *(one["id"] for one in e["instances"])) for e in audited(*documents)["findings"]]

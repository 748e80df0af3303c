"""Works out which fields a query has dropped from a saved record, and what is unknown without them.

A cloud gives some fields always, so their absence is a gap. It leaves others out when they are false or empty. Their
absence is a gap only if the record does not look whole, and its document shows no sign that the query kept them.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from earmark.api.base import Json
from earmark.inventory import ec2
from earmark.inventory.account import UNDECIDED, Gap, Machine, MissingField, Reservation, Traits
from earmark.inventory.compute_engine import ComputeInstance, ComputeReservation, FutureReservation, takes_attached_gpus
from earmark.inventory.ec2_platforms import WINDOWS
from earmark.inventory.replies import SAVE_WHOLE, Item, RecordType

OfferT = TypeVar("OfferT", Reservation, Machine)

_NESTED_UNDER = {
    "AvailabilityZone": "Placement",
    "AvailabilityZoneId": "Placement",
    "Tenancy": "Placement",
    "GroupName": "Placement",
    "CapacityReservationPreference": "CapacityReservationSpecification",
}
"""The nested fields of an EC2 instance that a query may have lifted to the top under their own names."""

_ALWAYS_ON_EC2_INSTANCES = Gap("CapacityReservationSpecification", "preference"), Gap("Placement.Tenancy", "tenancy")
_SHAPE = "specificReservation.instanceProperties"


class UnusableRecordError(ValueError):
    """A saved record lacks a field that its idle slots are counted from, or has a value that no cloud would give."""


def renested(instance: Json) -> Json:
    """Return an EC2 instance with the fields that a query flattened, such as `State:State.Name`, back in place."""
    if isinstance(instance.get("State"), str):
        instance = instance | {"State": {"Name": instance["State"]}}
    for name in _NESTED_UNDER.keys() & instance.keys():
        if isinstance(parent := instance.get(_NESTED_UNDER[name], {}), dict):
            instance = instance | {_NESTED_UNDER[name]: {name: instance[name]} | parent}
    return instance


def _has(content: Json, *paths: str) -> bool:
    """Return whether the record has a value at any of the dotted paths."""
    for path in paths:
        if content.get(path) is not None:
            return True
        name, _, rest = path.partition(".")
        if rest and isinstance(nested := content.get(name), dict) and _has(nested, rest):
            return True
    return False


class Projection:
    """The fields that one document has kept. One query made all of its records."""

    def __init__(self, items: list[Item], null_fields: frozenset[str]) -> None:
        self._items = items
        self.null_fields = null_fields
        """`--query` prints null for a field that it asks for and that the cloud left out."""
        self._kept: dict[tuple[RecordType, str], bool] = {}
        self._shared_gaps: dict[frozenset[Gap], frozenset[Gap]] = {}

    def gaps_of(self, item: Item) -> frozenset[Gap]:
        """Return what the record does not say. Raise UnusableRecordError if it says too little to be used."""
        find = _FINDERS.get(item.record_type)
        gaps = frozenset(find(item, self) if find else ())
        return self._shared_gaps.setdefault(gaps, gaps)

    def keeps(self, item: Item, *paths: str) -> bool:
        """Return whether the query asked for any of these fields of such records."""
        for path in paths:
            if (item.record_type, path) not in self._kept:
                alike = (other.content for other in self._items if other.record_type is item.record_type)
                is_kept = any(path in content or _has(content, path) for content in alike)
                self._kept[item.record_type, path] = is_kept or path.rpartition(".")[2] in self.null_fields
        return any(self._kept[item.record_type, path] for path in paths)

    def dropped(self, item: Item, *gaps: Gap) -> Iterator[Gap]:
        """Yield those of the gaps whose field the query did not ask for."""
        return (gap for gap in gaps if not self.keeps(item, gap.field))


def _absent(content: Json, *gaps: Gap) -> list[Gap]:
    return [gap for gap in gaps if not _has(content, gap.field)]


def _require(content: Json, *paths: str) -> None:
    if absent := [path for path in paths if not _has(content, path)]:
        raise UnusableRecordError("; ".join(f"{path}: required" for path in absent))


def _ec2_reservation_gaps(item: Item, projection: Projection) -> Iterator[Gap]:
    record = item.content
    for name in ("Tenancy", "ReservationType", "EndDateType"):
        if _has(record, name) and not re.match(ec2.KEYWORD, str(record[name])):
            raise UnusableRecordError(f"{name}: must be spelt as EC2 spells it, in lower case")
    if ec2.state_of(str(record.get("State"))) == "Unknown":
        _require(record, "TotalInstanceCount", "AvailableInstanceCount")
    absent = _absent(record, Gap("InstancePlatform", "platform"), Gap("Tenancy", "tenancy"))
    absent += _absent(record, Gap("InstanceMatchCriteria", "criteria"))
    if record.get("EndDateType") == "limited":
        absent += _absent(record, Gap("EndDate", "end"))
    elif not projection.keeps(item, "EndDate"):
        absent += _absent(record, Gap("EndDateType", "end"))
    yield from absent
    if ec2.state_of(str(record.get("State"))) == "Scheduled":
        yield from _absent(record, Gap("StartDate", "start"))
    if _has(record, "EphemeralStorage") or (item.is_wrapped and not absent):
        return
    yield from projection.dropped(item, Gap("PlacementGroupArn", "placement"), Gap("OutpostArn", "outpost"))
    if record.get("InstanceMatchCriteria") != "open" and record.get("ReservationType") != ec2.CAPACITY_BLOCK:
        yield from projection.dropped(item, Gap("ReservationType", "market"), Gap("Interruptible", "market"))


def _ec2_instance_gaps(item: Item, projection: Projection) -> Iterator[Gap]:
    record = item.content
    absent = _absent(record, *_ALWAYS_ON_EC2_INSTANCES)
    if not _has(record, "PlatformDetails", "UsageOperation"):
        absent.append(Gap("PlatformDetails", "platform"))
    yield from absent
    if _has(record, "AmiLaunchIndex") or (item.is_wrapped and _has(record, "CapacityReservationSpecification")):
        return
    yield from projection.dropped(
        item,
        Gap("CapacityReservationId", "inside"),
        Gap("Placement.GroupName", "placement"),
        Gap("OutpostArn", "outpost"),
    )
    if not projection.keeps(item, "InstanceLifecycle"):
        # With every field that EC2 always gives and no null, nothing shows that a query picked the fields.
        yield Gap("InstanceLifecycle", "lifecycle" if absent or projection.null_fields else "presumed_lifecycle")


def _google_reservation_gaps(item: Item, projection: Projection) -> Iterator[Gap]:
    record = item.content
    if _has(record, "aggregateReservation"):
        return
    _require(record, f"{_SHAPE}.machineType")
    if _has(record, "kind"):
        return
    if not projection.keeps(item, "specificReservation.inUseCount"):
        _require(record, "specificReservation.inUseCount")
    yield from projection.dropped(
        item,
        Gap("specificReservationRequired", "criteria"),
        Gap("shareSettings", "sharing"),
        Gap("resourcePolicies", "placement"),
    )
    if not projection.keeps(item, "deleteAtTime", "deleteAfterDuration"):
        yield Gap("deleteAtTime", "end")
    if not _has(record, "specificReservation.assuredCount"):  # With this, `specificReservation` was kept whole.
        yield from projection.dropped(
            item,
            Gap(f"{_SHAPE}.guestAccelerators", "gpus"),
            Gap(f"{_SHAPE}.localSsds", "local_ssd"),
            Gap(f"{_SHAPE}.minCpuPlatform", "cpu_platform"),
        )


def _google_instance_gaps(item: Item, projection: Projection) -> Iterator[Gap]:
    record = item.content
    if "projects/" not in f"{record.get('selfLink')} {record.get('zone')}":
        yield Gap("selfLink", "sharing")
    if _has(record, "labelFingerprint") or (_has(record, "kind") and _has(record, "scheduling", "reservationAffinity")):
        return
    yield from projection.dropped(
        item,
        Gap("reservationAffinity", "preference"),
        Gap("resourceStatus", "inside"),
        Gap("guestAccelerators", "gpus"),
        Gap("disks", "local_ssd"),
        Gap("minCpuPlatform", "cpu_platform"),
        Gap("resourcePolicies", "placement"),
    )
    if not projection.keeps(item, "scheduling.provisioningModel", "scheduling.preemptible"):
        yield Gap("scheduling.provisioningModel", "lifecycle")
    if not projection.keeps(item, "scheduling.nodeAffinities", "scheduling.onHostMaintenance"):
        yield Gap("scheduling.nodeAffinities", "tenancy")


def _future_reservation_gaps(item: Item, projection: Projection) -> Iterator[Gap]:
    if not _has(item.content, "kind"):
        yield from projection.dropped(
            item,
            Gap("reservationName", "delivery"),
            Gap("status.procurementStatus", "delivery"),
            Gap("specificSkuProperties", "delivery"),
            Gap("reservationMode", "market"),
        )


_FINDERS: dict[RecordType, Callable[[Item, Projection], Iterator[Gap]]] = {
    ec2.CapacityReservation: _ec2_reservation_gaps,
    ec2.Instance: _ec2_instance_gaps,
    ComputeReservation: _google_reservation_gaps,
    ComputeInstance: _google_instance_gaps,
    FutureReservation: _future_reservation_gaps,
}


def with_gaps(offer: OfferT, gaps: frozenset[Gap]) -> OfferT:
    """Return the reservation or machine with its gaps, and with None in place of the defaults that filled them."""
    if not gaps:
        return offer
    changes: dict[str, Any] = {}
    if isinstance(offer, Reservation):
        # Another field, or a future reservation, may have answered the question.
        answered = {"end": offer.end_time, "criteria": offer.market, "market": offer.market}
        gaps = frozenset(gap for gap in gaps if not answered.get(gap.fact))
    facts: set[str] = {gap.fact for gap in gaps}
    if offer.traits.platform == WINDOWS:  # The field Platform tells this much, though not which edition.
        facts.discard("platform")
    if isinstance(offer, Reservation) and "sharing" in facts:
        changes["consumers"] = None
    if "gpus" in facts:  # A list price is then not known to be the whole price.
        changes["has_attached_gpus"] = takes_attached_gpus(offer.instance_type)
    unknown: dict[str, Any] = dict.fromkeys(facts.intersection(Traits._fields))
    return dataclasses.replace(offer, gaps=gaps, traits=offer.traits._replace(**unknown), **changes)


def missing_fields(record: str, gaps_by_record: Iterable[frozenset[Gap]]) -> list[MissingField]:
    """Count the records of one kind that lack each field."""
    counts = Counter(gap for gaps in gaps_by_record for gap in gaps)
    return [MissingField(record, gap.field, count, UNDECIDED[gap.fact]) for gap, count in sorted(counts.items())]


def note_of(missing: list[MissingField]) -> str:
    """Return a note on the missing fields of one kind of record."""
    records = f"{max(field.records for field in missing)} of the {missing[0].record}s"
    fields = "; ".join(f"{field.field} ({field.undecided})" for field in missing)
    return f"Fields that are missing from {records}: {fields}. {SAVE_WHOLE}."

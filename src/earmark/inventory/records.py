"""Tells the clouds' records apart by their content, however a command line or its --query has wrapped them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from earmark.api.base import Json
from earmark.api.kinds import InvalidError, parse
from earmark.inventory import compute_engine, ec2
from earmark.inventory.account import Account
from earmark.inventory.compute_engine import ComputeInstance, ComputeReservation, FutureReservation

_RecordType = type[BaseModel]

_LIST_FIELDS: dict[str, _RecordType | None] = {
    "CapacityReservations": ec2.CapacityReservation,
    "Reservations": ec2.Instance,
    "Instances": ec2.Instance,
    "AvailabilityZones": ec2.Zone,
    "items": None,
    "value": None,  # Windows PowerShell's ConvertTo-Json wraps an array in this.
}
"""The fields that hold lists of records, with the records' type where the field's name gives it."""

_TELLING_FIELDS: dict[str, _RecordType] = {
    "InstanceId": ec2.Instance,
    "CapacityReservationId": ec2.CapacityReservation,
    "ZoneId": ec2.Zone,
    "machineType": ComputeInstance,
    "specificReservation": ComputeReservation,
    "aggregateReservation": ComputeReservation,
    "timeWindow": FutureReservation,
}
"""The fields that give a record's type away. The first that a record has decides."""

_GOOGLE_KINDS: dict[str, _RecordType] = {
    "compute#instance": ComputeInstance,
    "compute#reservation": ComputeReservation,
    "compute#futureReservation": FutureReservation,
}
_COMMANDS: dict[_RecordType, str] = {
    ec2.CapacityReservation: "aws ec2 describe-capacity-reservations",
    ec2.Instance: "aws ec2 describe-instances",
    ComputeReservation: "gcloud compute reservations list --format=json",
    ComputeInstance: "gcloud compute instances list --format=json",
}
_NAME_FIELDS = ("InstanceId", "CapacityReservationId", "name")
_MAX_DEPTH = 6


def _type_of(content: Json) -> _RecordType | None:
    by_field = (record_type for field, record_type in _TELLING_FIELDS.items() if field in content)
    return _GOOGLE_KINDS.get(str(content.get("kind"))) or next(by_field, None)


def is_cloud_output(content: object, depth: int = 0) -> bool:
    """Return whether a document looks like the output of a cloud's command line. A list is judged by its first item."""
    if isinstance(content, list):
        return depth < _MAX_DEPTH and (not content or is_cloud_output(content[0], depth + 1))
    if not isinstance(content, dict) or "apiVersion" in content:
        return False
    wrapped = (value for field, value in content.items() if field in _LIST_FIELDS)
    return bool(_type_of(content)) or any(is_cloud_output(value, depth + 1) for value in wrapped)


class Records:
    """The records of reservations, instances and zones that were found in any number of documents.

    A record that is given twice counts once. One that cannot be read is named in `errors`, and hides no other.
    """

    def __init__(self) -> None:
        self._found: dict[_RecordType, dict[object, Any]] = {}
        """By type and key. A type whose list was given is present, even if the list was empty."""
        self._has_empty_list = False
        """gcloud prints the same for no reservation as for no instance."""
        self.errors: list[str] = []
        self.unseen: list[str] = []

    def add(self, where: str, content: Any) -> None:
        """Add the records in one document. `where` names the document in errors."""
        self._has_empty_list |= content == []
        self._walk(where, "", content, None, None, 0)

    def _walk(self, where: str, path: str, content: Any, listed: _RecordType | None, owner: Any, depth: int) -> None:
        """Add the records under `path`. The enclosing list may have given their type and their AWS account."""
        if isinstance(content, list) and depth < _MAX_DEPTH:
            for index, item in enumerate(content):
                self._walk(where, f"{path}[{index}]", item, listed, owner, depth + 1)
        elif isinstance(content, dict) and not _type_of(content) and content.keys() & _LIST_FIELDS:
            self._unwrap(where, path, content, depth)
        elif isinstance(content, dict) and (record_type := listed or _type_of(content)):
            try:
                record = parse(record_type, {"OwnerId": owner} | content if owner else content)
                self._found.setdefault(record_type, {})[getattr(record, "key", record)] = record
            except InvalidError as error:
                name = next((content[field] for field in _NAME_FIELDS if field in content), "")
                self._refuse(where, f"{path} {name!s:.100}", str(error))
        else:
            commands = ", or ".join(f"`{command}`" for command in _COMMANDS.values())
            self._refuse(where, path, f"not the JSON output of {commands}")

    def _unwrap(self, where: str, path: str, wrapper: Json, depth: int) -> None:
        if wrapper.get("NextToken") or wrapper.get("nextPageToken"):
            self.unseen.append(f"What follows {where}, which is one page of a longer list.")
        for field, record_type in _LIST_FIELDS.items():
            if field not in wrapper:
                continue
            if record_type:
                self._found.setdefault(record_type, {})
            self._walk(where, f"{path}.{field}", wrapper[field], record_type, wrapper.get("OwnerId"), depth + 1)

    def _refuse(self, where: str, path: str, problem: str) -> None:
        self.errors.append(": ".join(filter(None, (where, path.removeprefix(".").strip(), problem))))

    def _all(self, record_type: _RecordType) -> list[Any]:
        return list(self._found.get(record_type, {}).values())

    def _missing_lists(self) -> Iterator[str]:
        """Yield a note for each cloud of which only the reservations, or only the instances, were given."""
        pairs: list[tuple[_RecordType, _RecordType]] = [(ec2.CapacityReservation, ec2.Instance)]
        if not self._has_empty_list:
            pairs.append((ComputeReservation, ComputeInstance))
        for reservations, instances in pairs:
            if instances in self._found and reservations not in self._found:
                yield f"The account's reservations. Add the output of `{_COMMANDS[reservations]}`."
            elif reservations in self._found and instances not in self._found:
                yield f"The account's instances. Add the output of `{_COMMANDS[instances]}`."

    def account(self, now: datetime) -> Account:
        """Return the reservations and machines of both clouds, as they stand at this time."""
        aws = ec2.account_of(self._all(ec2.Zone), self._all(ec2.CapacityReservation), self._all(ec2.Instance))
        google = compute_engine.account_of(
            self._all(ComputeReservation), self._all(FutureReservation), self._all(ComputeInstance), now
        )
        return Account(
            reservations=aws.reservations + google.reservations,
            machines=aws.machines + google.machines,
            unseen=[*self.unseen, *self._missing_lists(), *aws.unseen, *google.unseen],
            scheduled=aws.scheduled + google.scheduled,
        )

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

_LISTS: dict[str, type[BaseModel] | None] = {
    "CapacityReservations": ec2.CapacityReservation,
    "Reservations": ec2.Instance,
    "Instances": ec2.Instance,
    "AvailabilityZones": ec2.Zone,
    "items": None,
    "value": None,  # Windows PowerShell's ConvertTo-Json wraps an array in this.
}
_MARKS: dict[str, type[BaseModel]] = {
    "InstanceId": ec2.Instance,
    "CapacityReservationId": ec2.CapacityReservation,
    "ZoneId": ec2.Zone,
    "machineType": ComputeInstance,
    "specificReservation": ComputeReservation,
    "aggregateReservation": ComputeReservation,
    "timeWindow": FutureReservation,
}
_GOOGLE_KINDS: dict[str, type[BaseModel]] = {
    "compute#instance": ComputeInstance,
    "compute#reservation": ComputeReservation,
    "compute#futureReservation": FutureReservation,
}
_COMMANDS = {
    ec2.CapacityReservation: "aws ec2 describe-capacity-reservations",
    ec2.Instance: "aws ec2 describe-instances",
    ComputeReservation: "gcloud compute reservations list --format=json",
    ComputeInstance: "gcloud compute instances list --format=json",
}
_MAX_DEPTH = 6


def _model_of(content: Json) -> type[BaseModel] | None:
    return _GOOGLE_KINDS.get(str(content.get("kind"))) or next((m for k, m in _MARKS.items() if k in content), None)


def is_cloud_output(content: object, depth: int = 0) -> bool:
    if isinstance(content, list):
        return depth < _MAX_DEPTH and all(is_cloud_output(each, depth + 1) for each in content[:1])
    if not isinstance(content, dict) or "apiVersion" in content:
        return False
    wrapped = (each for name, each in content.items() if name in _LISTS)
    return bool(_model_of(content)) or any(is_cloud_output(each, depth + 1) for each in wrapped)


class Records:
    """One that is given twice counts once."""

    def __init__(self) -> None:
        self._found: dict[type[BaseModel], dict[object, Any]] = {}
        self._empty_lists = 0
        """gcloud prints the same for no reservation as for no instance."""
        self.errors: list[str] = []
        self.unseen: list[str] = []

    def add(self, where: str, content: Any) -> None:
        self._empty_lists += content == []
        self._walk(where, "", content, None, None, 0)

    def _walk(
        self, where: str, path: str, content: Any, listed: type[BaseModel] | None, owner: Any, depth: int
    ) -> None:
        if isinstance(content, list) and depth < _MAX_DEPTH:
            for index, each in enumerate(content):
                self._walk(where, f"{path}[{index}]", each, listed, owner, depth + 1)
        elif isinstance(content, dict) and not _model_of(content) and content.keys() & _LISTS:
            if content.get("NextToken") or content.get("nextPageToken"):
                self.unseen.append(f"What follows {where}, which is one page of a longer list.")
            for name in (each for each in _LISTS if each in content):
                self._found.update({model: self._found.get(model, {})} if (model := _LISTS[name]) else {})
                self._walk(where, f"{path}.{name}", content[name], model, content.get("OwnerId"), depth + 1)
        elif isinstance(content, dict) and (model := listed or _model_of(content)):
            try:
                record = parse(model, {"OwnerId": owner} | content if owner else content)
                self._found.setdefault(model, {})[getattr(record, "key", record)] = record
            except InvalidError as error:
                name = next((content[k] for k in ("InstanceId", "CapacityReservationId", "name") if k in content), "")
                self._refuse(where, f"{path} {name!s:.100}", str(error))
        else:
            self._refuse(where, path, f"not the JSON output of {', or '.join(map('`{}`'.format, _COMMANDS.values()))}")

    def _refuse(self, where: str, path: str, problem: str) -> None:
        self.errors.append(": ".join(filter(None, (where, path.removeprefix(".").strip(), problem))))

    def _all(self, model: type[BaseModel]) -> list[Any]:
        return list(self._found.get(model, {}).values())

    def _missing(self) -> Iterator[str]:
        for pair, could_be_empty in (
            ((ec2.CapacityReservation, ec2.Instance), False),
            ((ComputeReservation, ComputeInstance), self._empty_lists > 0),
        ):
            absent = [each for each in pair if each not in self._found]
            if len(absent) == 1 and not could_be_empty:
                what = "reservations" if absent[0] is pair[0] else "instances"
                yield f"The account's {what}. Add the output of `{_COMMANDS[absent[0]]}`."

    def account(self, now: datetime) -> Account:
        aws = ec2.account_of(self._all(ec2.Zone), self._all(ec2.CapacityReservation), self._all(ec2.Instance))
        google = compute_engine.account_of(
            self._all(ComputeReservation), self._all(FutureReservation), self._all(ComputeInstance), now
        )
        unseen = [*self.unseen, *self._missing(), *aws.unseen, *google.unseen]
        return Account(aws.reservations + google.reservations, aws.machines + google.machines, unseen)

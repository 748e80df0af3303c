"""The page's view of files: the results of `plan` and `audit`, or the input of either."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from earmark.accounting.fleet_view import Dollars, FleetView
from earmark.accounting.overview import overview
from earmark.api.base import Count, Json
from earmark.api.kinds import InvalidError, parse
from earmark.audit.findings import ENDING_WITHIN_DAYS, audit
from earmark.files.accounts import MAX_BYTES, SavedAccount
from earmark.files.documents import Document, documents_in, files_in
from earmark.files.manifests import is_manifest
from earmark.files.what_if import what_if
from earmark.inventory.records import is_cloud_output
from earmark.planner.settings import Settings


class _Printed(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, serialize_by_alias=True)


class _Instance(_Printed):
    id: str
    name: str


class _Finding(_Printed):
    kind: str
    cause: str
    reservation: str
    instance_type: str
    zone: str
    slots: Count
    instances: list[_Instance]
    why: str
    cure: str
    hourly_cost: Dollars | None = None
    monthly_cost: Dollars | None = None


class _Audit(_Printed):
    findings: list[_Finding]
    hourly_cost: Dollars
    idle_slots: Count
    unpriced_slots: Count
    active_reservations: Count
    unseen: list[str]
    errors: list[str] = Field(default_factory=list)


def _plan_page(title: str, printed: Json) -> Json:
    snapshot = parse(FleetView, printed)
    waiting = [
        {
            "kind": each.kind,
            "namespace": each.namespace,
            "name": each.name,
            "reason": "Unplaced",
            "message": each.reason,
        }
        for each in snapshot.unplaced
    ]
    notes = {"waiting": waiting, "warnings": snapshot.warnings, "errors": snapshot.errors}
    return {"kind": "plan", "title": title} | overview(snapshot) | notes


def _audit_page(title: str, printed: Json) -> Json:
    return {"kind": "audit", "title": title} | parse(_Audit, printed).model_dump()


class SavedFiles:
    def __init__(self, paths: list[Path], settings: Settings) -> None:
        self._paths, self._settings = paths, settings
        self._stdin = list(documents_in({each for each in paths if str(each) == "-"}, MAX_BYTES))

    def version(self) -> object:
        found = []
        for path in (file for each in self._paths for file in files_in(each)):
            with contextlib.suppress(OSError):
                found.append((path, path.stat().st_mtime_ns, path.stat().st_size))
        return found

    async def view(self) -> Json:
        return await asyncio.to_thread(self._read)

    def _read(self) -> Json:
        pages, problems, manifests, clouds = [], [], list[Document](), list[Document]()
        for each in (*self._stdin, *documents_in((e for e in self._paths if str(e) != "-"), MAX_BYTES)):
            fields = each.content.keys() if isinstance(each.content, dict) else set()
            try:
                if each.problem:
                    problems.append(f"{each.where}: {each.problem}")
                elif "findings" in fields:
                    pages.append(_audit_page(Path(each.where).name, each.content))
                elif "addedHourlyCost" in fields:
                    pages.append(_plan_page(Path(each.where).name, each.content))
                elif is_manifest(each.content):
                    manifests.append(each)
                elif is_cloud_output(each.content):
                    clouds.append(each)
                else:
                    problems.append(f"{each.where}: neither the JSON of `plan` or `audit`, nor the input of either")
            except InvalidError as error:
                problems.append(f"{each.where}: {error}")
        now = datetime.now(UTC)
        if clouds:
            saved = SavedAccount([*clouds, *manifests])
            found = audit(saved.records.account(now), saved.prices, now, timedelta(ENDING_WITHIN_DAYS))
            pages.append(_audit_page("Audit", found | {"errors": saved.errors}))
        if manifests and (
            (planned := what_if(manifests, now, self._settings)).plan.snapshot.supply.clusters or not clouds
        ):
            pages.append(_plan_page("Plan", planned.report()))
        return {"pages": pages, "problems": problems}

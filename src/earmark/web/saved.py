"""The page's view of files: the results of `plan` and `audit`, or the input of either."""

import asyncio
import contextlib
from collections.abc import Iterator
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
    """The part of a command's JSON output that the page shows. A file is checked against it before it is shown."""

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
    monthly_cost: Dollars | None = None
    complete: bool = True
    idle_slots: Count
    spare_slots: Count = 0
    unpriced_slots: Count
    active_reservations: Count
    unseen: list[str]
    errors: list[str] = Field(default_factory=list)


class _Limits(_Printed):
    gpus: Count | None = None
    hourly_cost: Dollars | None = None


class _Quota(_Printed):
    name: str
    namespaces: list[str]
    guaranteed: int = Field(ge=0, le=2**53)
    used: Count
    borrowed: Count
    lent: Count
    rented: Count
    hourly_cost: Dollars | None
    limits: _Limits
    lend: bool


class _Quotas(_Printed):
    quotas: list[_Quota] = Field(default_factory=list)


def _plan_page(title: str, printed: Json) -> Json:
    fleet = parse(FleetView, printed)
    waiting = [
        {
            "kind": unplaced.kind,
            "namespace": unplaced.namespace,
            "name": unplaced.name,
            "reason": "Unplaced",
            "message": unplaced.reason,
        }
        for unplaced in fleet.unplaced
    ]
    notes = {"waiting": waiting, "warnings": fleet.warnings, "errors": fleet.errors}
    return {"kind": "plan", "title": title} | overview(fleet) | parse(_Quotas, printed).model_dump() | notes


def _audit_page(title: str, printed: Json) -> Json:
    return {"kind": "audit", "title": title} | parse(_Audit, printed).model_dump()


class SavedFiles:
    """A dashboard source that shows files, and reads them again whenever one changes."""

    def __init__(self, paths: list[Path], settings: Settings) -> None:
        self._paths, self._settings = [path for path in paths if str(path) != "-"], settings
        self._stdin = list(documents_in({path for path in paths if str(path) == "-"}, MAX_BYTES))
        """Standard input can be read only once."""

    def version(self) -> object:
        """Return the name, the time of change and the size of every file."""
        found = []
        for file in (file for path in self._paths for file in files_in(path)):
            with contextlib.suppress(OSError):
                found.append((file, file.stat().st_mtime_ns, file.stat().st_size))
        return found

    async def view(self) -> Json:
        """Return a page for each saved result, one for an audit of the clouds' records, and one for a plan."""
        return await asyncio.to_thread(self._read)

    def _read(self) -> Json:
        pages, problems, manifests, cloud_records = [], [], list[Document](), list[Document]()
        for document in (*self._stdin, *documents_in(self._paths, MAX_BYTES)):
            where, content = document.where, document.content
            fields = content.keys() if isinstance(content, dict) else set()
            try:
                if document.problem:
                    problems.append(f"{where}: {document.problem}")
                elif "findings" in fields:
                    pages.append(_audit_page(Path(where).name, content))
                elif "addedHourlyCost" in fields:
                    pages.append(_plan_page(Path(where).name, content))
                elif is_manifest(content):
                    manifests.append(document)
                elif is_cloud_output(content):
                    cloud_records.append(document)
                else:
                    problems.append(f"{where}: neither the JSON of `plan` or `audit`, nor the input of either")
            except InvalidError as error:
                problems.append(f"{where}: {error}")
        return {"pages": [*pages, *self._computed_pages(manifests, cloud_records)], "problems": problems}

    def _computed_pages(self, manifests: list[Document], cloud_records: list[Document]) -> Iterator[Json]:
        now = datetime.now(UTC)
        if cloud_records:
            saved = SavedAccount([*cloud_records, *manifests])
            found = audit(saved.account(now), saved.prices, now, timedelta(ENDING_WITHIN_DAYS))
            yield _audit_page("Audit", found | {"errors": saved.errors})
        if manifests:
            planned = what_if(manifests, now, self._settings)
            # Beside the clouds' records, manifests without a cluster are there only to give prices.
            if planned.plan.snapshot.supply.clusters or not cloud_records:
                yield _plan_page("Plan", planned.report())

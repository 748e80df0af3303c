"""A replay from manifests and recorded demand alone."""

import dataclasses
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from earmark.api.base import Json
from earmark.api.capacity_reservation import CapacityReservation
from earmark.api.kinds import Stored, kind_of, only
from earmark.api.model_deployment import ModelDeployment
from earmark.autoscaling import report
from earmark.autoscaling.outcome import Loads, Outcome, span_of
from earmark.autoscaling.policies import earmark_policy, hpa_policy
from earmark.autoscaling.replay import DEFAULT_TARGET, replay
from earmark.errors import BadInputError
from earmark.files.cluster_pods import read_pods
from earmark.files.demand import Row, read_loads
from earmark.files.documents import Document, without_collecting
from earmark.files.manifests import Manifests, read_manifests
from earmark.files.unread import unread_warnings
from earmark.options import ReplayOptions
from earmark.planner.refusals import first_few, plural
from earmark.planner.settings import Settings
from earmark.planner.snapshot import Snapshots
from earmark.planner.supply.reservations import ceiling, has_ended, stamp

MAX_DEPLOYMENT_MINUTES = 2_000_000
"""The limit on the deployments times the minutes, which sets both the work and the size of the JSON."""

_MAX_NAMES = 5


class Simulation(NamedTuple):
    """A replay, with the manifests and the options that it was made from."""

    given: Manifests
    options: ReplayOptions
    outcome: Outcome
    warnings: list[str]

    def summary(self) -> Json:
        """Return the report without its minutes."""
        data = {"policy": self.options.policy} | report.summary(self.outcome, self.options.capacity)
        return data | {
            "warnings": [*self.given.warnings, *unread_warnings(self.given.unread), *self.warnings, *data["warnings"]],
            "unread": [entry._asdict() for entry in self.given.unread],
            "errors": self.given.errors,
        }

    def report(self) -> Json:
        """Return what `earmark simulate -o json` prints."""
        return self.summary() | {"minutes": report.minutes(self.outcome)}


def simulate(
    documents: Iterable[Document], rows: Iterable[Row], options: ReplayOptions, settings: Settings
) -> Simulation:
    """Read the documents and the demand, and replay it.

    Raise BadInputError if the demand cannot be replayed. The manifests' errors then come first, a line for each.
    """
    with without_collecting():
        given = read_manifests(documents)
        pods = read_pods(given)
        objects = list(given.objects.values())
        named = {
            f"{stored.namespace}/{stored.name}": stored for stored in objects if kind_of(stored) is ModelDeployment
        }
        deployments = {name: stored for name, stored in named.items() if isinstance(stored, ModelDeployment)}
        try:
            recorded = read_loads(rows, named)
            loads = {name: samples for name, samples in recorded.items() if name in deployments}
            _check_size(loads, len(deployments), options.score_from)
        except BadInputError as error:
            raise BadInputError("\n".join([*given.errors, str(error)])) from None
    start, end = span_of(loads)
    dated = [_as_of(stored, start) if isinstance(stored, CapacityReservation) else stored for stored in objects]
    snapshot = dataclasses.replace(Snapshots(what_if=True).take(dated, *pods), settings=settings)
    policy = hpa_policy(options.hpa_window) if options.policy == "hpa" else earmark_policy()
    outcome = replay(snapshot, loads, policy, new_node=options.new_node, running_node=options.running_node)
    warnings = [*_about_deployments(deployments, recorded, options), *_about_times(objects, start, end)]
    return Simulation(given, options, outcome.part(options.score_from or start, end), warnings)


def _check_size(loads: Loads, deployments: int, score_from: datetime | None) -> None:
    if not loads:
        raise BadInputError("every deployment that the demand names is invalid, so there is nothing to replay")
    start, end = span_of(loads)
    if (minutes := (end - start) // timedelta(minutes=1)) * deployments > MAX_DEPLOYMENT_MINUTES:
        raise BadInputError(
            f"{minutes:,} minutes of {deployments:,} deployments is more than the limit of {MAX_DEPLOYMENT_MINUTES:,}"
            f" for the two multiplied; replay up to {MAX_DEPLOYMENT_MINUTES // deployments:,} minutes at once"
        )
    if score_from and not start <= score_from < end:
        lasts = f"which lasts from {stamp(start)} to {stamp(end)}"
        raise BadInputError(f"the time to score from, {stamp(score_from)}, is not within the demand, {lasts}")


def _as_of(reservation: CapacityReservation, start: datetime) -> CapacityReservation:
    """Return a reservation as it stood at the start, by its dates. Its state is from whenever it was saved."""
    status, update = reservation.status, dict[str, object]()
    expires_later = status.state == "Expired" and status.end_time and status.end_time > start
    if expires_later:
        update = {"state": "Active", "available": None}
    if status.start_time and status.start_time > start and (expires_later or status.state in (None, "Active")):
        # All of a scheduled reservation counts as ours, so the slots that others hold are left out.
        ours = ceiling(reservation, 0, start) if status.state == "Active" else status.total
        update |= {"state": "Scheduled", "total": ours}
    return reservation.model_copy(update={"status": status.model_copy(update=update)})


def _about_deployments(
    deployments: dict[str, ModelDeployment], recorded: Loads, options: ReplayOptions
) -> Iterator[str]:
    autoscaled = {name for name, deployment in deployments.items() if deployment.spec.autoscaling}
    held = "" if options.capacity else f", and without a capacity each replica holds {DEFAULT_TARGET} requests"
    for names, what in (
        (recorded.keys() - deployments.keys(), "invalid, so the demand is left out"),
        (autoscaled - recorded.keys(), "autoscaled but in no row of the demand, so replayed with no load"),
        ((recorded.keys() & deployments.keys()) - autoscaled, f"not autoscaled, so spec.replicas is kept{held}"),
    ):
        if names:
            yield f"{first_few(sorted(names), _MAX_NAMES)}: {what}"


def _about_times(objects: list[Stored], start: datetime, end: datetime) -> Iterator[str]:
    if start == end:
        yield "every row has the same time, so the replay lasts no time; add a row at the time when it should end"
    outside = [
        reservation.name
        for reservation in only(CapacityReservation, objects)
        if has_ended(_as_of(reservation, start).status, start) or (reservation.status.start_time or end) > end
    ]
    if outside:
        yield (
            f"{plural(len(outside), 'reservation')} ended before the demand's first time or will start after its last,"
            f" and so held nothing: {first_few(sorted(outside), _MAX_NAMES)}"
        )

"""Finds the replicas that will have nowhere to go when a reservation ends, and for how long."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from earmark.api.reasons import ConditionReason
from earmark.planner.plan import Plan
from earmark.planner.refusals import Reason, plural
from earmark.planner.settings import HORIZON as HORIZON
from earmark.planner.state.deployments import DeploymentState
from earmark.planner.state.node import unlink_nodes
from earmark.planner.supply.calendar import Calendar
from earmark.planner.supply.reservations import stamp
from earmark.planner.timeline import Playback, Step, reservation_moments
from earmark.planner.timeline import carried_out as carried_out

_FEWEST_PLANS, _REPLICAS_PLANNED = 8, 100_000
"""The bound on the work. A large fleet with many starts and ends has some of them taken together."""
_LONGEST_LOSS = timedelta(days=366)
"""A reservation that starts later than this is not counted as the end of a loss."""


class Stranded(NamedTuple):
    """Replicas of one deployment that will have to leave a reservation, and for which there will be no room."""

    reservation: str
    drains_at: datetime
    deployment: tuple[str, str]
    replicas: int
    why: str
    down_from: datetime | None = None
    down_until: datetime | None = None
    """When their replacements would serve. None if no reservation that is known would take them."""
    is_preempted: bool = False
    """They make way for other work, by default of a higher priority. The reservation is empty if they were on none."""
    is_reclaimed: bool = False
    """That work is of a team that is guaranteed the GPUs which they borrow."""
    is_at_quota_limit: bool = False
    """A limit of their own team's keeps them from some of the room that there is."""

    def __str__(self) -> str:
        place = f"reservation {self.reservation}" if self.reservation else "the nodes"
        when = f"must leave {place} from {stamp(self.drains_at)}"
        if self.is_reclaimed:
            when += ", when the team that is guaranteed those GPUs needs them"
        elif self.is_preempted:
            when += ", when work of a higher priority needs the room"
        sentences = (
            f"{plural(self.replicas, 'replica')} {when}, and would have nowhere to go.",
            self._outage,
            self._cure,
        )
        return " ".join(filter(None, (*sentences, self.why)))

    @property
    def _outage(self) -> str | None:
        if self.down_from is None:
            return None
        down = f"{'It' if self.replicas == 1 else 'They'} would be down from {stamp(self.down_from)}"
        if self.down_until is None:
            return f"{down}, and no reservation that is known would end that."
        return f"{down} to {stamp(self.down_until)}, which is {self._minutes}."

    @property
    def _minutes(self) -> str:
        assert self.down_from
        assert self.down_until
        return plural(-((self.down_from - self.down_until) // timedelta(minutes=1)), "minute")

    @property
    def _cure(self) -> str:
        extend = f"extend {self.reservation}" + (f" by at least {self._minutes}" if self.down_until else "")
        first = "raise the deployment's priority" if self.is_preempted else extend
        first = f"ask for a guarantee in {self.reservation}" if self.is_reclaimed else first
        last = "raise its quota's limits" if self.is_at_quota_limit else "let it use a pool with on-demand room"
        return f"To avoid that, {first}, reserve other capacity, or {last}."


def stranded(result: Plan, between_steps: Callable[[], None] = lambda: None) -> Iterator[Stranded]:
    """Play a plan forward to the horizon, with moves that take no time, and yield each loss of replicas in turn.

    `between_steps` is called often, and may pause or raise.
    """
    calendar, settings = Calendar(result.snapshot.supply, result.now), result.snapshot.settings
    if not calendar.reclaimed_within(HORIZON + settings.drain_lead) & result.state.occupied:
        return iter(())
    playback = Playback(dataclasses.replace(result.snapshot, to_the_end=True), result.now, between_steps)
    playback.carry_out(result)
    losses, times = _Losses(result, calendar), _times(result)
    is_draining = any(deployment.leaving and deployment.missing > 0 for deployment in result.deployments.values())
    if is_draining or any(group.evictions for group in result.groups):
        times.insert(0, result.now)
    for time in times:
        if time - result.now > HORIZON and not losses.are_open:
            break
        losses.note(step := playback.go_to(time, save=False))
        unlink_nodes(step.plan.state.groups)
    return losses.found()


def _times(result: Plan) -> list[datetime]:
    """Return the moments within the horizon, and after it the starts, which tell how long a loss would last."""
    moments = {moment.time for moment in reservation_moments(result)}
    starts_in = Calendar(result.snapshot.supply, result.now).starts_in.values()
    starts = {result.now + duration for duration in starts_in if duration <= _LONGEST_LOSS}
    times = sorted(time for time in moments if time - result.now <= HORIZON or time in starts)
    most = max(_FEWEST_PLANS, _REPLICAS_PLANNED // max(1, len(result.replicas)))
    return times if len(times) <= most else [times[len(times) * part // most - 1] for part in range(1, most + 1)]


class _Losses:
    """Follows how many replicas each deployment lacks, from one step to the next."""

    def __init__(self, first: Plan, calendar: Calendar) -> None:
        self._calendar, self._settings = calendar, first.snapshot.settings
        self._open: dict[tuple[str, str], list[Stranded]] = {}
        """One entry for each replica that is lost and has not been placed again, the earliest first."""
        self._closed: list[Stranded] = []
        self._waiting = {
            key: max(0, unplaced.replicas - len(first.deployments[key].leaving))
            for key, unplaced in first.unplaced.items()
        }
        """The replicas that each deployment lacks for other reasons."""

    @property
    def are_open(self) -> bool:
        return any(self._open.values())

    def note(self, step: Step) -> None:
        for key in dict.fromkeys((*step.plan.unplaced, *self._open, *self._waiting)):
            deployment, lost = step.plan.deployments[key], self._open.setdefault(key, [])
            more = max(0, deployment.missing) + deployment.over_limit - len(lost) - self._waiting.get(key, 0)
            while more < 0 and lost:
                self._closed.append(lost.pop(0)._replace(down_until=step.plan.now + deployment.demand.expected_start))
                more += 1
            new = list(self._new_losses(step, deployment))[:more] if more > 0 else []
            lost += new
            self._waiting[key] = self._waiting.get(key, 0) + more - len(new)

    def _new_losses(self, step: Step, deployment: DeploymentState) -> Iterator[Stranded]:
        """Yield an entry for each replica that is on an ending reservation or has just gone, the latest loss first."""
        result, demand, calendar = step.plan, deployment.demand, self._calendar
        unplaced, lead = result.unplaced[demand.key], self._settings.lead_for(demand.start_time)
        is_at_limit = unplaced.reason is ConditionReason.QUOTA_LIMIT_REACHED
        loss = partial(Stranded, deployment=demand.key, replicas=1, why=unplaced.message, is_at_quota_limit=is_at_limit)
        found = []
        gone = (replica for replica in step.removed if replica.deployment_key == demand.key)
        for replica in (*deployment.leaving, *gone):
            groups = filter(
                None, (result.state.groups.get(assignment.group or "") for assignment in replica.assignments)
            )
            places = [group.reservation_id for group in groups if group.reservation_id]
            reason = step.removed[replica].reason if replica in step.removed else None
            if reason in (Reason.PREEMPTED, Reason.RECLAIMED):
                name, is_reclaimed = calendar.name_of(places[0]) if places else "", reason is Reason.RECLAIMED
                found.append(loss(name, result.now, down_from=result.now, is_preempted=True, is_reclaimed=is_reclaimed))
            elif ending := [place for place in places if place in calendar.reclaimed_in]:
                place = min(ending, key=calendar.reclaimed_in.__getitem__)
                reclaimed = calendar.now + calendar.reclaimed_in[place]
                if reclaimed - result.now <= lead and calendar.reclaimed_in[place] - lead <= HORIZON:
                    found.append(loss(calendar.name_of(place), reclaimed - lead, down_from=reclaimed))
        return iter(sorted(found, key=lambda loss: loss.drains_at, reverse=True))

    def found(self) -> Iterator[Stranded]:
        """Yield the losses with equal ones added up. One that ends before the cloud takes the nodes is none."""
        losses = Counter((*self._closed, *(loss for lost in self._open.values() for loss in lost)))
        for loss in sorted(losses, key=lambda loss: (loss.drains_at, loss.deployment)):
            if not (loss.down_from and loss.down_until and loss.down_until <= loss.down_from):
                yield loss._replace(replicas=losses[loss])

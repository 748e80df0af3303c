"""Plays generated weeks of reservations forward, and compares each with an exact solve. Exits 1 if a target is missed.

An extension is known from the start of the week. The fleets have no ordinary pods, which a timeline does not list.
"""

import argparse
import sys
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import yaml

from benchmarks import calendar_exact
from benchmarks.calendar_exact import Schedule
from benchmarks.calendar_fleets import WEEK, generate, manifests
from benchmarks.calendar_timelines import Timeline
from earmark import sdk
from earmark.options import DISRUPTION_BUDGET_PERCENT
from tests.builders import NOW

COST_TARGET = 0.02
_CENT = 0.01


class Comparison(NamedTuple):
    seed: int
    played: Timeline
    exact: Schedule

    @property
    def faults(self):
        """The rules that the timeline breaks. One that does better than the exact solve shows a fault in either."""
        faults = [f"{clock(time)}: {fault}" for time, fault in self.played.broken_rules()]
        if (self.played.stranded, self.played.cost * 1.001 + _CENT) < (self.exact.stranded, self.exact.cost):
            faults.append("it does better than the exact solve")
        return faults

    @property
    def strands_more(self):
        return self.played.stranded > self.exact.stranded

    @property
    def avoidable_minutes(self):
        """The replica-minutes that the exact solve saves, at the highest priority at which the two differ."""
        pairs = zip(self.played.stranded, self.exact.stranded, strict=True)
        return next((played - exact for played, exact in pairs if played != exact), 0)

    @property
    def strands_the_same(self):
        return self.played.stranded == self.exact.stranded

    @property
    def costs_more(self):
        return self.strands_the_same and self.played.cost > self.exact.cost * (1 + COST_TARGET) + _CENT

    @property
    def excess(self):
        return _excess(self.played.cost, self.exact.cost)

    def __str__(self):
        stranded = ["/".join(f"{minutes:g}" for minutes in side.stranded) for side in (self.played, self.exact)]
        return (
            f"seed {self.seed}: stranded {stranded[0]} against {stranded[1]} replica-minutes by priority;"
            f" ${self.played.cost:,.2f} against ${self.exact.cost:,.2f} ({self.excess:+.1%})"
        )


def _excess(cost, least):
    return (cost - least) / max(least, _CENT)


def compare(seed, disruption_budget=DISRUPTION_BUDGET_PERCENT, **solver_options):
    calendar = generate(seed)
    report = sdk.plan(
        manifests(calendar), at=NOW, until=NOW + timedelta(minutes=WEEK), disruption_budget=disruption_budget
    )
    return Comparison(seed, Timeline(calendar, report), calendar_exact.solve(calendar, **solver_options))


def clock(minutes):
    return f"{NOW + timedelta(minutes=minutes):%m-%d %H:%M}"


def _listed(counts):
    return ", ".join(f"{count} {what}" for what, count in sorted(counts.items())) or "nothing"


def _print_calendar(calendar):
    for pool in calendar.pools:
        machine = pool.machine
        supply = f"up to {pool.maximum} at ${machine.price}" if pool.can_rent else "reserved only"
        print(f"pool {pool}: {machine.gpus} x {machine.memory} GiB, {supply}")
    for reservation in calendar.reservations:
        term = f"from {clock(reservation.start)}, {'drains' if reservation.is_block else 'lapses'}"
        print(f"{reservation.name}: {reservation.count} in {reservation.pool} {term} {clock(reservation.closes)}")
    for model in calendar.models:
        shape = f"{model.replicas} of {model.pods} x {model.gpus} x {model.memory} GiB"
        limits = f", on {model.provider} only" * bool(model.provider) + ", on no block" * model.avoids_blocks
        print(f"{model.name}: {shape}, priority {model.priority}{limits}")


def _print_timeline(timeline):
    for time, _, entry in timeline.entries:
        places = {node["name"]: node["reservation"] or f"{node['cluster']}/{node['pool']}" for node in entry["nodes"]}
        replicas = Counter(
            f"{replica['deployment']}@{places.get(replica['pods'][0]['node'])}{'*' * replica['new']}"
            for replica in entry["replicas"]
        )
        unplaced = {unplaced["name"]: unplaced["count"] for unplaced in entry["unplaced"]}
        short = f"; unplaced {_listed(unplaced)}" * bool(unplaced)
        print(f"{clock(time)} {_listed(replicas)}{short}; ${entry['addedHourlyCost']:g}/h ({entry['cause']})")


def _print_schedule(schedule):
    before = None
    for time, serving, starting in schedule.steps:
        replicas = {f"{model.name}@{offering}": count for (model, offering), count in serving.items()}
        replicas |= {f"{model.name}@{offering}*": count for (model, offering), count in starting.items()}
        if replicas != before:
            print(clock(time), _listed(replicas))
        before = replicas


def show(comparison):
    _print_calendar(comparison.played.calendar)
    print("\nEarmark's timeline (* is starting)")
    _print_timeline(comparison.played)
    print("\nThe exact schedule")
    _print_schedule(comparison.exact)
    print("", comparison, *comparison.faults, sep="\n")


def summarise(comparisons):
    """Print the figures, and return whether every target is met."""
    broken = sum(bool(comparison.faults) for comparison in comparisons)
    stranding = sum(comparison.strands_more for comparison in comparisons)
    print(f"{len(comparisons)} calendars; {broken} break a rule (target 0)")
    played = sum(sum(comparison.played.stranded) for comparison in comparisons)
    exact = sum(sum(comparison.exact.stranded) for comparison in comparisons)
    print(
        f"{stranding} strand more than the exact solve (target 0); {played:,.0f} replica-minutes against {exact:,.0f}"
    )
    slight = sum(0 < comparison.avoidable_minutes <= 60 for comparison in comparisons)
    whole = [comparison for comparison in comparisons if not any(comparison.exact.stranded)]
    print(f"{slight} of them by 60 replica-minutes or less, at the highest priority that differs")
    print(f"{sum(one.strands_more for one in whole)} of the {len(whole)} in which the exact solve strands nothing")
    equal = [comparison for comparison in comparisons if comparison.strands_the_same]
    dearer = sum(comparison.costs_more for comparison in equal)
    if equal:
        cost, least = sum(same.played.cost for same in equal), sum(same.exact.cost for same in equal)
        worst = max(equal, key=lambda comparison: comparison.excess)
        print(f"{len(equal)} strand the same, and cost ${cost:,.0f} against ${least:,.0f}: {_excess(cost, least):+.2%}")
        print(f"{dearer} of them are over by more than {COST_TARGET:.0%} (target 0); the worst is {worst}")
    return not (broken or stranding or dearer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many calendars to play")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=calendar_exact.STEPS, help="of the exact solve, at each change")
    parser.add_argument(
        "--disruption-budget", type=int, default=DISRUPTION_BUDGET_PERCENT, help="Earmark's, in percent"
    )
    parser.add_argument("--show", type=int, metavar="SEED", help="print one calendar, its timeline and its schedule")
    parser.add_argument("--manifests", type=int, metavar="SEED", help="print one calendar for `earmark plan -f -`")
    options = parser.parse_args()
    if options.manifests is not None:
        yaml.safe_dump_all(sdk.load(manifests(generate(options.manifests))), sys.stdout)
    elif options.show is not None:
        show(compare(options.show, options.disruption_budget, steps=options.steps, fewest_starts=True))
    else:
        comparisons = []
        for seed in range(options.first, options.first + options.seeds):
            comparisons.append(comparison := compare(seed, options.disruption_budget, steps=options.steps))
            if (faults := comparison.faults) or comparison.strands_more or comparison.costs_more:
                print(comparison, *faults[:3], sep="\n  ", flush=True)
        sys.exit(not summarise(comparisons))


if __name__ == "__main__":
    main()

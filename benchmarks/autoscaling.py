"""Replays a week of real load under fixed counts, an HPA and Earmark's autoscaler. Exits 1 if a target is missed."""

import argparse
import math
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.autoscaling_fleet import CAPACITY, Point, bound, by_minute, read_loads, snapshot, time_of
from benchmarks.chart import trade_off_chart
from earmark.autoscaling.decision import Capacity
from earmark.autoscaling.policies import earmark_policy, hpa_policy, scheduled_policy
from earmark.autoscaling.replay import replay

WEEK = 7 * 24 * 60
TARGETS = [115, 108, 102, 96, 90, 83, 75]
FIXED_TARGETS = [220, 190, 160, 140, 120, 100]
PRICES_OF_DELAY = [4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256]
COMPARED_SHARES = [0.02, 0.01, 0.005, 0.0025, 0.001]
FIXED, HPA, EARMARK, NO_SPARES, BOUND = "Fixed counts", "Best HPA", "Earmark", "Earmark, no spares", "Knows the future"


class Scenario(NamedTuple):
    """Start times in minutes, and what is made of the data."""

    new_node: int = 10
    running_node: int = 3
    is_smooth: bool = False
    left_out: tuple[str, ...] = ()


SCENARIOS = {
    "main": Scenario(),
    "smooth": Scenario(is_smooth=True),
    "quick-starts": Scenario(new_node=2, running_node=2),
    "slow-starts": Scenario(new_node=15),
    "no-repeats": Scenario(left_out=("deepseek-r1", "mm-image")),
}


class Experiment:
    """One scenario, from one minute of the data to another."""

    def __init__(self, steps, scenario, first, end):
        self.scenario, self.first, self.end = scenario, first, end
        minutes = by_minute(steps, is_smooth=scenario.is_smooth)
        self.minutes = {model: loads for model, loads in minutes.items() if model not in scenario.left_out}
        self.reported = {model: loads[first:end] for model, loads in self.minutes.items()}
        self.loads = {
            f"team/{model}": [(time_of(first + minute), load) for minute, load in enumerate([*loads.tolist(), 0.0])]
            for model, loads in self.reported.items()
        }

    def run(self, policy, **autoscaling):
        new_node, running_node = (timedelta(minutes=minutes) for minutes in self.scenario[:2])
        fleet = snapshot(self.minutes, autoscaling, new_node)
        outcome = replay(fleet, self.loads, policy, new_node=new_node, running_node=running_node)
        assert not any(state.unplaced for state in outcome.states)
        return Point(outcome.added_cost(), outcome.delay(CAPACITY).share)

    def having_watched(self, policy):
        """Return the policy with scalers that have seen the four days before the replay."""

        def scaler_for(name, spec):
            scale, count = policy.scaler_for(name, spec), 1
            loads, start_time = self.minutes[name.removeprefix("team/")], timedelta(minutes=self.scenario.new_node)
            for minute in range(max(self.first - 4 * 24 * 60 - 60, 0), self.first):
                count = scale(time_of(minute), float(loads[minute]), Capacity(count, start_time), count)
            return scale

        return policy._replace(scaler_for=scaler_for)

    def fixed(self, target):
        counts = {f"team/{model}": math.ceil(loads.max() / target) for model, loads in self.reported.items()}
        return self.run(scheduled_policy(lambda name, _: counts[name]))

    def hpa(self, target, window):
        return self.run(self.having_watched(hpa_policy(timedelta(minutes=window))), targetConcurrency=target)

    def earmark(self, target, delay, spare="PaidFor"):
        policy = self.having_watched(earmark_policy())
        return self.run(policy, targetConcurrency=target, scaleDownAfter=f"{delay}m", spare=spare)

    def bound(self, price):
        return bound(self.reported, self.scenario.new_node, price)


def swept(name, run, settings):
    """Print and return what each setting gives."""
    points = []
    for setting in settings:
        points.append(point := run(*setting))
        print(f"  {name} {setting}: ${point.cost:,.0f}, {point.delayed_share:.3%} delayed", flush=True)
    return points


def frontier(points):
    """Return the points that no other beats on both counts, the cheapest first."""
    best = []
    for point in sorted(points):
        if not best or point.delayed_share < best[-1].delayed_share:
            best.append(point)
    return best


def cost_at(points, share):
    """Return the cost for a delayed share, between the two nearest settings. It is NaN outside the sweep."""
    costs, logs = _axes(points)
    return float(np.interp(math.log(share), logs[::-1], costs[::-1], math.nan, math.nan))


def share_at(points, cost):
    return math.exp(np.interp(cost, *_axes(points), math.nan, math.nan))


def _axes(points):
    best = [point for point in frontier(points) if point.delayed_share]
    return [point.cost for point in best] or [math.nan], [math.log(point.delayed_share) for point in best] or [math.nan]


def compared(series):
    """Print each policy's cost at equal delay, and return whether Earmark meets both targets throughout."""
    verdicts = []
    for share in COMPARED_SHARES:
        costs = {name: cost_at(points, share) for name, points in series.items()}
        saving, delay = 1 - costs[EARMARK] / costs[HPA], share_at(series[EARMARK], costs[HPA]) / share
        print(f"At {share:.2%} delayed: " + "; ".join(f"{name} ${cost:,.0f}" for name, cost in costs.items()))
        if math.isnan(saving + delay):
            print("  The sweeps do not reach this share.")
            continue
        print(f"  {saving:.1%} less cost than the HPA (target 20%); at its cost, {delay:.2f} of the delay (target 0.5)")
        verdicts.append(saving >= 0.2 and delay <= 0.5)
    return bool(verdicts) and all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with servegen_per_minute.csv")
    parser.add_argument("--scenario", choices=SCENARIOS, default="main")
    parser.add_argument("--week", type=int, choices=(1, 2), default=2, help="tune on the first, report the second")
    parser.add_argument("--targets", type=int, nargs="+", default=TARGETS, help=f"a replica holds {CAPACITY}")
    parser.add_argument("--windows", type=int, nargs="+", default=[0, 10, 30], help="the HPA's, in minutes")
    parser.add_argument("--delays", type=int, nargs="+", default=[10], help="scaleDownAfter, in minutes")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if not (path := args.folder / "servegen_per_minute.csv").is_file():
        parser.error(f"{args.folder} is not a folder with {path.name}")
    experiment = Experiment(read_loads(path), SCENARIOS[args.scenario], (args.week - 1) * WEEK, args.week * WEEK)
    ours = [(target, delay) for delay in args.delays for target in args.targets]
    sweeps = {
        BOUND: (experiment.bound, [(price,) for price in PRICES_OF_DELAY]),
        HPA: (experiment.hpa, [(target, window) for window in args.windows for target in args.targets]),
        EARMARK: (experiment.earmark, ours),
    }
    if args.scenario == "main":
        sweeps[NO_SPARES] = experiment.earmark, [(*setting, "None") for setting in ours]
        sweeps[FIXED] = experiment.fixed, [(target,) for target in FIXED_TARGETS]
    series = {name: swept(name, *sweep) for name, sweep in sweeps.items()}
    if args.chart:
        lines = {name: [(100 * share, cost) for cost, share in frontier(points)] for name, points in series.items()}
        args.chart.write_text(trade_off_chart("Added cost of a week, in dollars", "Demand that is delayed", lines))
    return not compared(series)


if __name__ == "__main__":
    sys.exit(main())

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


def swept(name, run, targets, *settings):
    """Print and return what each target gives with the same other settings. Those points make one curve."""
    curve = []
    for target in targets:
        curve.append(point := run(target, *settings))
        print(f"  {name} {(target, *settings)}: ${point.cost:,.0f}, {point.delayed_share:.3%} delayed", flush=True)
    return curve


def cost_at(curves, share):
    """Return the least cost of a delayed share on any curve, between its two nearest points. NaN if none reaches it."""
    return _least(
        np.interp(math.log(share), logs[::-1], costs[::-1], math.nan, math.nan) for costs, logs in _axes(curves)
    )


def share_at(curves, cost):
    return math.exp(_least(np.interp(cost, costs, logs, math.nan, math.nan) for costs, logs in _axes(curves)))


def _least(values):
    return min((float(value) for value in values if not math.isnan(value)), default=math.nan)


def _axes(curves):
    """Yield each curve's costs, rising, and the logarithms of its delayed shares, falling."""
    for curve in curves:
        costs, logs = [], []
        for cost, share in sorted(curve):
            if share and (not logs or math.log(share) < logs[-1]):
                costs.append(cost)
                logs.append(math.log(share))
        if costs:
            yield costs, logs


def chart(series):
    """Draw the points of each policy that none of its other curves beats."""
    lines = {}
    for name in filter(series.__contains__, (BOUND, HPA, FIXED, EARMARK, NO_SPARES)):
        curves = series[name]
        points = sorted(point for curve in curves for point in curve)
        lines[name] = [(100 * share, cost) for cost, share in points if share and cost <= cost_at(curves, share) + 0.01]
    return trade_off_chart("Added cost of a week, in dollars", "Demand that is delayed", lines)


def compared(series):
    """Print each policy's cost at equal delay, and return whether Earmark meets both targets throughout."""
    verdicts = []
    for share in COMPARED_SHARES:
        costs = {name: cost_at(curves, share) for name, curves in series.items()}
        saving, delay = 1 - costs[EARMARK] / costs[HPA], share_at(series[EARMARK], costs[HPA]) / share
        reached = (f"{name} ${cost:,.0f}" for name, cost in costs.items() if not math.isnan(cost))
        print(f"At {share:.2%} delayed: {'; '.join(reached)}")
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
    series = {
        BOUND: [swept(BOUND, experiment.bound, PRICES_OF_DELAY)],
        HPA: [swept(HPA, experiment.hpa, args.targets, window) for window in args.windows],
        EARMARK: [swept(EARMARK, experiment.earmark, args.targets, delay) for delay in args.delays],
    }
    if args.scenario == "main":
        series[NO_SPARES] = [swept(NO_SPARES, experiment.earmark, args.targets, delay, "None") for delay in args.delays]
        series[FIXED] = [swept(FIXED, experiment.fixed, FIXED_TARGETS)]
    if args.chart:
        args.chart.write_text(chart(series))
    return not compared(series)


if __name__ == "__main__":
    sys.exit(main())

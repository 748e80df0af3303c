"""How long the planner takes, beside an earlier release. Exits 1 if it is more than a tenth slower. Linux only.

A virtual machine's speed can change by half from one second to the next. So both versions run their own benchmark at
the same time on the same core, where every change reaches both, and each counts only its own CPU time.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compatibility.releases import RELEASES, unpack

BENCHMARKS = {"planner": ["--only", "plain"], "pods": ["--plain"]}
"""The arguments with which today's benchmark does the same work as the release's."""
SLOWEST_RATIO = 1.1
ON_CPU_TIME = "import time; time.perf_counter = time.process_time; from benchmarks.{name} import main; main()"


def start(name, folder, environment, arguments=()):
    command = [sys.executable, "-c", ON_CPU_TIME.format(name=name), *arguments]
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def seconds_of(benchmark):
    """Wait for a benchmark, and return the time in its first line."""
    printed, _ = benchmark.communicate()
    found = re.search(r" in ([\d.]+) s:", printed)  # A target that it misses on a shared core does not matter here.
    assert found, printed
    return float(found[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=RELEASES, default=list(RELEASES)[-1])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        environment = unpack(RELEASES[args.release], Path(folder))
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for name, arguments in BENCHMARKS.items():
            ratios = []
            for _ in range(args.rounds):
                released = start(name, folder, environment)
                current = start(name, Path(__file__).parents[1], {}, arguments)
                ratios.append(seconds_of(current) / seconds_of(released))
            ratio = statistics.median(ratios)
            missed |= ratio > SLOWEST_RATIO
            print(
                "MISSED" if ratio > SLOWEST_RATIO else "ok    ",
                f"{name}: {ratio:.2f} times the CPU time of {args.release} ({min(ratios):.2f} to {max(ratios):.2f})",
            )
    return missed


if __name__ == "__main__":
    sys.exit(main())

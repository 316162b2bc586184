"""What the times, the flight recorder and the surveys cost, against the last commit without them.

The method is that of compare_release.py.
"""

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path

import compare_release
import scenario

WITHOUT = "3597515"


def main() -> None:
    """Run the comparison and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=100)
    flags = parser.parse_args()
    choices = itertools.product(["shm", "tcp"], compare_release.SIZES, ["exact", "int8"])
    cases = [compare_release.Case(*choice) for choice in choices]
    old = compare_release.build(WITHOUT)
    end = time.monotonic() + flags.seconds
    rows = []
    for case, times in compare_release.run_trials(old, Path(sys.executable), cases, end).items():
        ratios = compare_release.median_with_interval([each.new / each.old for each in times])
        cost, least, most = (f"{ratio - 1:+.1%}" for ratio in ratios)
        without = f"{1e6 * statistics.median(each.old for each in times):,.2f}"
        size = case.size.replace("MiB", " MiB").replace("8B", "8 B")
        rows.append([case.transport, size, f"`{case.codec}`", without, cost, f"{least} to {most}"])
    titles = ["Transport", "Bytes", "Codec", "Without (µs)", "Cost", "95% interval"]
    print(scenario.markdown(titles, rows, labels=3), scenario.measured_on([]), sep="\n\n")


if __name__ == "__main__":
    main()

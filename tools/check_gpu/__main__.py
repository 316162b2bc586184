"""Build lpcoll, test and time it on this machine's GPU, and write one report."""

import argparse
import signal
import sys
import time
from pathlib import Path

from . import ROOT, machine, packages, process, report, schedule
from .stages import Plan

_LAST_LINES = 15  # of a failed stage's output, on the terminal


def main() -> int:
    """Return 0 if every stage passed, and 1 if any failed or could not run."""
    start = time.monotonic()
    parser = _parser()
    flags = parser.parse_args()
    if flags.mib < 1 or not 0 < flags.minutes < 1e4:
        parser.error("--mib and --minutes must be above 0")
    folder, wheels = flags.folder.resolve(), flags.wheels.resolve()
    path = flags.report or folder / "report.md"
    found = machine.inspect(wheels)
    stages = Plan(found, folder / "venv/bin/python", folder, wheels, flags.mib << 20).stages()
    names = [stage.name for stage in stages]
    if unknown := [name for name in flags.stages if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}: choose of {', '.join(names)}")
    stages = [s for s in stages if s.essential or s.name in (flags.stages or names)]
    print(report.of_machine(found), end="\n\n", flush=True)

    results: list[schedule.Result] = []
    try:
        packages.make_environment(folder / "venv", wheels)
        path.write_text(report.whole(found, results, len(stages)))
    except OSError as error:
        parser.error(str(error))
    seconds = 60 * flags.minutes - (time.monotonic() - start) - process.GRACE_SECONDS
    try:
        for result in schedule.run_all(stages, found.missing, seconds):
            results.append(result)
            # After each stage, in case the next takes the machine down.
            path.write_text(report.whole(found, results, len(stages)))
            shown = result.output.splitlines()[-_LAST_LINES:] if result.problem else []
            print(report.of_stage(result), *shown, sep="\n    ", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")
    print(f"\n{report.of_figures(results)}\n\n{report.verdict(results, len(stages))}")
    print(f"The report is {path}")
    return int(sum(not result.problem for result in results) < len(stages))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("make check-gpu ARGS=", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="those to run after the build (all)")
    add("--minutes", type=float, default=7.75, help="the time for all stages (%(default)s)")
    add("--mib", type=int, default=256, help="the size of the timed arrays (%(default)s)")
    add("--wheels", type=Path, default=packages.WHEELS, metavar="FOLDER", help="(wheels)")
    add("--folder", type=Path, default=ROOT / "build/check-gpu", help="(build/check-gpu)")
    add("--report", type=Path, metavar="FILE", help="(report.md in that folder)")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too
    sys.exit(main())

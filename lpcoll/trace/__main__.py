"""Merge the ranks' traces into one file for Perfetto, and say where the time went."""

import argparse
import datetime
import fnmatch
import importlib.util
import signal
import sys
from pathlib import Path

from lpcoll.trace._files import PATTERN, TraceError, read_folder
from lpcoll.trace._findings import find
from lpcoll.trace._job import Job, find_jobs
from lpcoll.trace._merge import write_merged
from lpcoll.trace._plot import plot
from lpcoll.trace._summary import summarize

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _path(text: str) -> Path:
    return Path(text.strip()).expanduser()


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m lpcoll.trace", description=__doc__)
    parser.add_argument("folder", nargs="?", type=_path, help="the one that LPCOLL_TRACE named")
    parser.add_argument("-o", "--output", type=_path, help="by default, merged.json in the folder")
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        type=_path,
        metavar="FILE",
        help="draw the ranks over time, and the links' speeds; by default, trace.png in the folder",
    )
    parser.add_argument(
        "--job", type=int, metavar="N", help="of several in the folder, from 1; by default the last"
    )
    options = parser.parse_args(arguments)
    if not options.folder and isinstance(options.plot, Path) and options.plot.is_dir():
        options.folder, options.plot = options.plot, True
    if not options.folder:
        parser.error("give the folder that LPCOLL_TRACE named")
    options.output = options.output or options.folder / "merged.json"
    options.plot = options.folder / "trace.png" if options.plot is True else options.plot
    if fnmatch.fnmatch(options.output.name, PATTERN):
        parser.error(f"--output {options.output}: that is the name of a rank's trace")
    if options.plot and options.plot.suffix.lower() not in _PLOT_SUFFIXES:
        parser.error(f"--plot {options.plot}: end the name in {', '.join(_PLOT_SUFFIXES)}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs Matplotlib (`pip install matplotlib`)")
    return options


def _choose(jobs: list[Job], number: int | None) -> Job:
    number = len(jobs) if number is None else number
    if not 1 <= number <= len(jobs):
        raise TraceError(f"--job is {number}, but the folder has jobs 1 to {len(jobs)}")
    job = jobs[number - 1]
    if len(jobs) > 1:
        date = datetime.datetime.fromtimestamp(job.date).isoformat(" ", "seconds")
        print(f"This is job {number} of {len(jobs)} in the folder, from {date}; see --job.")
    return job


def _run(options: argparse.Namespace) -> None:
    traces, unreadable = read_folder(options.folder)
    for path in unreadable:
        print(f"Skipped {path}, which ends before its heading does, or has none.")
    job = _choose(find_jobs(traces), options.job)
    print("\n".join(summarize(job, find(job))), end="\n\n", flush=True)
    write_merged(job, options.output)
    print(f"Wrote {options.output}, to open at https://ui.perfetto.dev")
    if options.plot:
        plot(job, options.plot)
        print(f"Wrote {options.plot}")


def main(arguments: list[str]) -> int:
    """Return 0, or 2 if the trace cannot be read or the result cannot be written."""
    try:
        _run(_parse(arguments))
    except (TraceError, OSError) as error:
        print(f"lpcoll.trace: error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as under `| head`
    sys.exit(main(sys.argv[1:]))

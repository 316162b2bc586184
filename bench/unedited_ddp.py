"""A DDP script as it is, under LPCOLL_COMPRESS, and with a call of `compress` put into it.

It needs PyTorch, and for the emulated hosts root and Open MPI. Each case is a job of its own, and
they take turns, so that noise hits all alike.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import scenario

from lpcoll.bench._flags import Parser, UsageError, parse_codec, whole_number, word
from lpcoll.bench._timing import quartiles

SCRIPT = Path(__file__).with_name("unedited_train.py")
WARMUP_STEPS = 2  # DDP rebuilds its buckets in the second
AS_UNDER_TORCHRUN = 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=$OMPI_COMM_WORLD_SIZE exec "$@"'


def edited(codec: str) -> str:
    """Return the script with the one line."""
    before, after = SCRIPT.read_text().split("\noptimizer =")
    line = f"import lpcoll.torch; lpcoll.torch.compress(model, {codec!r})"
    return f"{before}\n{line}\noptimizer ={after}"


def run_job(launcher: list[str], script: Path, variable: str, steps: int) -> Any:
    """Return what the script prints."""
    rank = ["env", f"LPCOLL_COMPRESS={variable}", "OMP_NUM_THREADS=1", sys.executable, str(script)]
    command = [*launcher, "sh", "-c", AS_UNDER_TORCHRUN, "sh", *rank, str(WARMUP_STEPS + steps)]
    environment = os.environ | scenario.OPEN_MPI_ANYWHERE
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    if done.returncode != 0:
        sys.exit(f"the job failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])  # torch 2.9's Gloo prints there too


def table(results: dict[str, list[Any]]) -> str:
    """Return each case's step, its speed against the first's, and whose weights it ends with."""
    times = {
        name: quartiles([each for job in jobs for each in job["seconds"][WARMUP_STEPS:]])
        for name, jobs in results.items()
    }
    (plain, *_), (*_, with_call) = times.values(), results.values()
    rows = [
        [
            name,
            f"{median * 1e3:.0f}",
            f"{q1 * 1e3:.0f} to {q3 * 1e3:.0f}",
            f"{plain[1] / median:.2f}",
            "yes" if results[name][0]["weights"] == with_call[0]["weights"] else "no",
        ]
        for name, (q1, median, q3) in times.items()
    ]
    titles = [
        "Script",
        "Step (ms)",
        "Quartiles (ms)",
        "Speed vs Gloo",
        "Weights as with `compress`",
    ]
    return scenario.markdown(titles, rows)


def main() -> None:
    """Run the jobs, and print the table."""
    parser = Parser("python bench/unedited_ddp.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(2), default=2)
    add("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    add("--codec", type=parse_codec, default="adaptive:bits=8")
    add("--steps", type=whole_number(1), default=10, help="timed steps of a job (%(default)s)")
    add("--rounds", type=whole_number(1), default=3, help="jobs of each case (%(default)s)")
    try:
        flags = parser.parse_args()
    except UsageError as error:
        parser.exit(2, f"{error}\n")

    launcher = scenario.netlab(flags.hosts, flags.rate)
    with tempfile.TemporaryDirectory() as folder:
        with_call = Path(folder, SCRIPT.name)
        with_call.write_text(edited(flags.codec))
        cases = {
            "Unedited": (SCRIPT, ""),
            f"Unedited, `LPCOLL_COMPRESS={flags.codec}`": (SCRIPT, flags.codec),
            f'With `compress(model, "{flags.codec}")`': (with_call, ""),
        }
        results: dict[str, list[Any]] = {name: [] for name in cases}
        for _ in range(flags.rounds):
            for name, case in cases.items():
                results[name].append(run_job(launcher, *case, flags.steps))

    setting = f"{flags.hosts} emulated hosts at {scenario.link_in_words(flags.rate)}"
    measured = scenario.measured_on([f"torch {version('torch')}"])
    summary = f"{setting}; the median of {flags.rounds * flags.steps} steps. {measured}"
    print(table(results), summary, sep="\n\n")


if __name__ == "__main__":
    main()

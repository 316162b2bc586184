"""Launches the adapters' examples, and the test files of on_ranks/ on every rank of a job."""

import re
import sys
from pathlib import Path

from harness import ROOT, mpirun, run

EXAMPLES = ROOT / "examples"
ON_RANKS = Path(__file__).parent / "on_ranks"
DEADLINE = 300.0


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def under_mpirun(size, *arguments):
    """With `-m mpi4py`, a rank that fails ends the job, and does not wait for the others."""
    return output_of(mpirun(size, sys.executable, "-m", "mpi4py", *arguments, timeout=DEADLINE))


def under_torchrun(size, *arguments):
    launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}")
    return output_of(run(sys.executable, *launcher, *arguments, timeout=DEADLINE))


def check_on_ranks(launch, size, file):
    """Run pytest on every rank, and insist that on each all tests passed."""
    options = ("-xq", "--color=no", "--tb=short", "-pno:cacheprovider")
    options += ("--timeout=120", "--timeout-method=thread")  # shows where a rank hangs
    output = launch(size, "-m", "pytest", *options, ON_RANKS / file)
    assert len(re.findall(r"\d+ passed", output)) == size, output
    assert "skipped" not in output


def figure(label, output):
    """Return the number that an example last printed after `label`."""
    return float(re.findall(rf"{label} ([-+.\de]+\d)", output)[-1])

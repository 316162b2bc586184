"""Run whole programs, as a user would from a shell with this Python's environment active."""

import shutil

import harness
import pytest
from harness import PATH, ROOT


def require(*programs):
    """Skip the test unless these programs are installed."""
    for program in programs:
        if not shutil.which(program, path=PATH):
            pytest.skip(f"{program} is not installed")


def run(*command, ranks=None, cwd=ROOT, env=None, status=0, timeout=harness.DEADLINE):
    """Run a command, under mpirun if `ranks` is given, and insist on its exit status."""
    # Open MPI would otherwise wait two seconds to end a job that has failed.
    env = {"PATH": PATH, "OMPI_MCA_odls_base_sigkill_timeout": "0", **(env or {})}
    options = {"cwd": cwd, "env": env, "timeout": timeout}
    done = harness.mpirun(ranks, *command, **options) if ranks else harness.run(*command, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done

"""Runs tests/mpi under mpirun."""

import re
import shutil
import sys

import pytest
from harness import DEADLINE, IMPORTABLE, ROOT, mpirun

TESTS = ROOT / "tests"
MANY = [pytest.param(size, marks=pytest.mark.many_ranks) for size in (5, 8)]


def run_pytest(size, folder):
    # Every rank would pay for loading the other plugins.
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **IMPORTABLE}
    options = ["-p", "pytest_mpi", "-p", "no:cacheprovider", "--with-mpi", "-q"]
    command = [sys.executable, "-m", "pytest", *options, folder]
    return mpirun(size, *command, env=env, timeout=3 * DEADLINE)


@pytest.mark.parametrize("size", [1, 2, 3, *MANY])
def test_mpi_suite(size):
    done = run_pytest(size, TESTS / "mpi")
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"(\d+) passed", done.stdout)
    assert len(passed) == size, done.stdout
    assert len(set(passed)) == 1, done.stdout


def test_a_failure_on_one_rank_ends_the_run(tmp_path):
    shutil.copy(TESTS / "mpi" / "conftest.py", tmp_path)
    (tmp_path / "test_one_rank.py").write_text(
        "def test_it(comm):\n    assert comm.rank == 0\n    comm.barrier()\n"
    )
    done = run_pytest(2, tmp_path)
    assert done.returncode != 0
    assert "failed on rank 1" in done.stderr

"""The benchmark's --collective, in real processes."""

import json
import sys

import pytest
from harness import mpirun

OTHERS = ["reduce", "broadcast", "reduce_scatter", "allgather", "alltoall"]

# One start of the ranks serves all collectives: first as they are, then doing nothing.
SCRIPT = """
import sys
import lpcoll
from lpcoll.bench.__main__ import main

folder, *collectives = sys.argv[1:]
flags = ["-b", "0", "-e", "256K", "-f", "64", "-n", "1", "-w", "0", "--compare", "mpi"]
for name in collectives:
    assert main(["--collective", name, *flags, "--json", f"{folder}/{name}.json"]) == 0
    setattr(lpcoll.Communicator, name, lambda *arguments, **keywords: None)
    assert main(["--collective", name, *flags, "-b", "256K"]) == 1
"""


def test_each_collective_is_timed_and_checked(tmp_path):
    done = mpirun(3, sys.executable, "-c", SCRIPT, tmp_path, *OTHERS)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in OTHERS:
        document = json.loads((tmp_path / f"{name}.json").read_text())
        assert document["collective"] == name
        exact, _, int8, _, _, mpi = document["rows"][-6:]
        assert max(exact["error"], mpi["error"]) < 1e-7 < 1e-3 < int8["error"] < 0.01
        assert int8["bits_per_value"] == pytest.approx(8.25, abs=0.05)
        factor = 1 if name in ("reduce", "broadcast") else 2 / 3
        assert exact["busbw"] == pytest.approx(factor * exact["algbw"])

"""The benchmark's rows for Gloo and for lpcoll's backend."""

import json
import sys

import pytest
from harness import mpirun

from lpcoll.bench._collectives import COLLECTIVES

pytest.importorskip("torch")
pytestmark = pytest.mark.torch_slow

SCRIPT = """
import sys
import torch.distributed as dist
from lpcoll.bench.__main__ import main

backends, send = [], dist.send
dist.send = lambda *a, group: (backends.append(dist.get_backend(group)), send(*a, group=group))
assert main(sys.argv[1:]) == 0
assert list(dict.fromkeys(backends)) == ["gloo", "lpcoll"], backends
"""


def test_gloo_and_lpcolls_backend_run_every_collective(tmp_path):
    flags = ["--collective", ",".join(COLLECTIVES), "--sizes", "3M", "-n", "1", "-w", "0"]
    flags += ["--codec", "exact", "--compare", "gloo,lpcoll-torch", "--single-calls"]
    command = sys.executable, "-c", SCRIPT, *flags, "--json", "run.json"
    done = mpirun(3, *command, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stdout + done.stderr

    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [(row["collective"], row["library"]) for row in rows] == [
        (name, library) for name in COLLECTIVES for library in ("lpcoll", "gloo", "lpcoll-torch")
    ]
    assert max(row["error"] for row in rows) < 1e-7

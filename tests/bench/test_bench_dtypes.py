"""The benchmark's --dtype, in real processes."""

import importlib.util
import json
import sys

import ml_dtypes
import numpy as np
import pytest
from harness import ROOT
from launcher import run

import lpcoll
from lpcoll.bench.__main__ import main

SAMPLE = ROOT / "tests/data/distilgpt2-gradients.npy"
TYPED = {"BF16": ml_dtypes.bfloat16, " half": np.float16, "torch.float64": np.float64}

# One start of the ranks serves all runs.
SCRIPT = """
import json, sys
from lpcoll.bench.__main__ import main

for index, flags in enumerate(json.loads(sys.argv[1])):
    assert main([*flags, "-n", "1", "-w", "0", "--json", f"{index}.json"]) == 0
"""


def benchmark(folder, runs):
    command = sys.executable, "-c", SCRIPT, json.dumps(runs)
    output = run(*command, ranks=2, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout
    return output, [json.loads((folder / f"{i}.json").read_text()) for i in range(len(runs))]


def test_errors_are_against_the_sum_of_the_arrays_own_values(tmp_path):
    flags = ["--input", str(SAMPLE), "--codec", "exact,int8", "--compare", "mpi"]
    runs = [[*flags, "--algorithm", "direct", "--dtype", name] for name in TYPED]
    runs.append([*flags, "--collective", "allgather", "--dtype", "bfloat16"])
    output, (*sums, gathered) = benchmark(tmp_path, runs)

    for document, dtype in zip(sums, map(np.dtype, TYPED.values()), strict=True):
        arrays = np.load(SAMPLE)[:2].astype(dtype)
        truth = arrays.astype(np.float64).sum(axis=0)
        exact, int8, *mpi = document["rows"]
        assert (document["dtype"], exact["bytes"]) == (dtype.name, arrays[0].nbytes)
        for row, bits in ((exact, 8 * dtype.itemsize), (int8, 8.25)):
            result = lpcoll.simulate(list(arrays), row["codec"], "direct").astype(np.float64)
            error = np.linalg.norm(result - truth) / np.linalg.norm(truth)
            assert row["error"] == pytest.approx(error)
            assert row["bits_per_value"] == pytest.approx(bits, abs=0.05)
        assert [row["bits_per_value"] for row in mpi] == [64] * (dtype == np.float64)
    assert "# No mpi row: standard MPI cannot sum bfloat16" in output
    mpi = gathered["rows"][-1]
    assert (mpi["library"], mpi["bits_per_value"], mpi["error"]) == ("mpi", 16, 0)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_gloo_and_the_process_group_get_the_same_arrays(tmp_path):
    flags = ["-b", "256K", "-e", "256K", "--codec", "exact", "--transport", "tcp,process_group"]
    runs = [[*flags, "--compare", "gloo,gloo-bf16", "--dtype", name] for name in TYPED]
    output, documents = benchmark(tmp_path, runs)

    for document, bits in zip(documents, ([16] * 3, [16] * 3, [64, 64, 64, 16]), strict=True):
        rows = document["rows"]
        assert [row["bits_per_value"] for row in rows] == pytest.approx(bits, rel=0.01)
        assert len({row["error"] for row in rows[:3]}) == 1  # two ranks make one addition
    assert "# No gloo-bf16 row: float16 has 16 bits without the cast" in output


def test_bfloat16_names_the_package_that_it_needs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert main(["--dtype", "bf16"]) == 2
    assert "pip install ml_dtypes" in capsys.readouterr().err

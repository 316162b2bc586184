"""bench/collective_sweep.py makes its tables of the right rows, here from runs that are made up."""

import importlib
import sys

import pytest
from harness import ROOT

# By library. lpcoll's `send` takes four times as long, and its calls over TCP twice.
SECONDS = {"lpcoll": 1, "lpcoll-torch": 2, "gloo": 5, "Open MPI": 3, "MPICH": 4}


def made_up_run(launcher, flags):
    def listed(flag):
        return flags[flags.index(flag) + 1].split(",")

    def seconds(library, collective):
        if library == "lpcoll":
            return (
                SECONDS[library] * (4 if collective == "send" else 1) * (1 + ("none" in launcher))
            )
        return SECONDS[mpi if library == "mpi" else library]

    mpi = "MPICH" if launcher[0].endswith("with-mpich") else "Open MPI"
    rows = [
        dict.fromkeys(("algorithm", "transport", "threads", "rails"))
        | {"collective": collective, "bytes": int(size), "library": library, "codec": "exact"}
        | {"seconds": seconds(library, collective)}
        for collective in listed("--collective")
        for size in listed("--sizes")
        for library in ("lpcoll", *listed("--compare"))
    ]
    return {"rows": rows, "peers": {"mpi": mpi}}


@pytest.fixture
def table_lines(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    sweep = importlib.import_module("collective_sweep")
    monkeypatch.setattr(sweep.scenario, "benchmark", made_up_run)

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["sweep", *flags.split()])
        sweep.main()
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if line.startswith("|") and "---" not in line]

    return run


def test_a_cell_is_the_speed_over_the_fastest_baseline_and_a_loss_is_bold(table_lines):
    assert table_lines("--collectives allgather send --sizes 32M 64") == [
        "| One call | 64 | 32M |",
        "| `allgather` | 3.00 / 1.50 | 3.00 / 1.50 |",
        "| `send` | **0.75** / **0.38** | **0.75** / **0.38** |",
        "| Calls in a row | 64 |",
        "| `allgather` | 3.00 / 1.50 |",
        "| `send` | **0.75** / **0.38** |",
    ]


def test_the_backend_is_set_against_gloo_in_each_run(table_lines):
    assert table_lines("--backend --collectives send --layouts host --sizes 32M --runs 2") == [
        "| One call | 32M |",
        "| `send`, run 1 | 2.50 |",
        "| `send`, run 2 | 2.50 |",
    ]

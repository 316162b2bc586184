"""The benchmark's command line, in real processes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT
from launcher import run

import lpcoll
from lpcoll.bench.__main__ import main
from lpcoll.bench._timing import quartiles

BENCH = [sys.executable, "-m", "lpcoll.bench"]
SAMPLE = ROOT / "tests/data/distilgpt2-gradients.npy"
STORED_RUN = ROOT / "tests/data/states/benchmark-v1.json"
STORED_STUDY = ROOT / "tests/data/states/accuracy-v1.json"
PNG = b"\x89PNG"

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def rows_of(path):
    document = json.loads(path.read_text())
    assert document["format"] == 1
    return document["rows"]


def true_error(result, rows):
    exact = np.sum(rows, axis=0, dtype=np.float64)
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def test_real_gradients_beside_mpi(tmp_path):
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    flags = ["--input", SAMPLE, "--codec", "exact,bf16,int8", "--algorithm", "direct", "-n", "2"]
    flags += ["--compare", "mpi", "--json", results, "--plot", plot]
    output = run(*BENCH, *flags, ranks=3).stdout

    exact, bf16, int8, mpi = rows = rows_of(results)
    assert [row["bits_per_value"] for row in rows] == pytest.approx([32, 16, 8.25, 32], abs=0.05)
    assert max(exact["error"], mpi["error"]) < 1e-7
    gradients = np.load(SAMPLE)[:3]
    for row in (bf16, int8):
        simulated = lpcoll.simulate(list(gradients), codec=row["codec"], algorithm="direct")
        assert row["error"] == pytest.approx(true_error(simulated, gradients))
        assert row["algbw"] == pytest.approx(gradients[0].nbytes / row["seconds"])
        assert row["busbw"] == pytest.approx(row["algbw"] * 4 / 3)
    (line,) = (line.split() for line in output.splitlines() if " int8 " in line)
    assert line[:3] == ["1M", "int8", "direct"]
    assert int8["seconds_q1"] < int8["seconds"] < int8["seconds_q3"]
    spread = (int8["seconds_q3"] - int8["seconds_q1"]) / int8["seconds"]
    assert line[4:6] == [f"{int8['seconds'] * 1e6:.1f}", f"{spread:.0%}"]
    assert line[-2:] == [f"{mpi['seconds'] / int8['seconds']:.2f}x", "ok"]
    assert plot.read_bytes().startswith(PNG)


def test_quartiles():
    assert quartiles([100, 1, 3, 2, 4]) == [2, 3, 4]
    assert quartiles([7]) == [7, 7, 7]


def test_a_stored_run_keeps_its_keys_and_values(tmp_path):
    """The flags are those that wrote it, as people type them."""
    flags = ["-b", "64KiB", "-e", "64 kB", "-n", " 3", "--codec", " Exact,", "INT8"]
    flags += ["--algorithm", "Direct", "--compare=MPI", ",", "mpi", "--collective", "AllReduce"]
    run(*BENCH, *flags, "--device", "CPU", "--json", tmp_path / "run.json", ranks=2)
    stored, new = (json.loads(p.read_text()) for p in (STORED_RUN, tmp_path / "run.json"))

    assert list(new["peers"]) == list(stored["peers"])
    assert (new.pop("dtype"), new.pop("single_calls")) == ("float32", False)
    assert new | {key: stored[key] for key in ("lpcoll", "peers", "rows")} == stored
    for new_row, stored_row in zip(new["rows"], stored["rows"], strict=True):
        assert list(new_row) == [*stored_row, "seconds_q1", "seconds_q3", "rails", "collective"]
        untimed = stored_row.keys() - {"seconds", "algbw", "busbw"}
        assert {k: new_row[k] for k in untimed} == pytest.approx(
            {k: stored_row[k] for k in untimed}
        )


def test_a_stored_study_of_accuracy_keeps_its_keys_and_values(tmp_path):
    flags = ["--codec", "Int8", "--algorithm", "RING", "--ranks", "2"]
    assert main(["accuracy", *flags, "--json", str(tmp_path / "run.json")]) == 0
    stored, new = (json.loads(p.read_text()) for p in (STORED_STUDY, tmp_path / "run.json"))
    # Independent standard normal values: the variance of their sum is its energy.
    added = {"added_variance": pytest.approx(new["rows"][0]["error"] ** 2, rel=0.02)}
    added |= {"worst_variance_tensor": None, "worst_added_variance": None}
    rows = [{key: pytest.approx(row[key]) for key in row} | added for row in stored["rows"]]
    assert new == stored | {"lpcoll": lpcoll.__version__, "rows": rows}


def test_transports_stand_side_by_side(tmp_path):
    results = tmp_path / "results.json"
    flags = ["-b", "0", "-e", "100K", "-f", "100", "--codec", "int8", "--transport", "tcp,shm"]
    output = run(*BENCH, *flags, "-n", "2", "--json", results, ranks=2).stdout

    rows = rows_of(results)
    assert [row["bytes"] for row in rows[::2]] == [0, 4, 400, 40000, 102400]
    tcp, shm = rows[-2:]
    assert (tcp["transport_used"], shm["transport_used"]) == ("tcp", "shm")
    assert "auto" not in {row["algorithm_used"] for row in rows}
    times = [f"{row['seconds'] * 1e6:.1f}" for row in (tcp, shm)]
    ratio = f"{tcp['seconds'] / shm['seconds']:.2f}x"
    assert output.splitlines()[-2].split() == ["100K", "int8", "auto", *times, ratio]


def test_threads_and_link_reach_the_communicators(tmp_path, monkeypatch, capsys):
    made, results = [], tmp_path / "results.json"
    create = lpcoll.Communicator.__init__

    def record(comm, **options):
        made.append((options.get("threads"), options["link"]))
        create(comm, **options)

    monkeypatch.setattr(lpcoll.Communicator, "__init__", record)
    flags = "-e 1K -n 1 --codec int8 --transport auto,tcp --threads 1,2 --link 200mbit:100ms"
    assert main([*flags.split(), "--json", str(results), "--plot", str(tmp_path / "plot.png")]) == 0
    assert made == [(threads, "200mbit:100ms") for threads in (None, 1, 2, 1, 2)]
    assert [row["threads"] for row in rows_of(results)] == [1, 2, 1, 2]
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if " int8 " in line]
    assert [line[4] for line in lines[:4]] + [line[3] for line in lines[4:]] == ["1", "2"] * 3


def test_rails_and_auto_reach_the_communicators(tmp_path, monkeypatch):
    made, results = [], tmp_path / "results.json"
    create = lpcoll.Communicator.__init__

    def record(comm, **options):
        made.append((options.get("threads"), options.get("rails")))
        create(comm, **options)

    monkeypatch.setattr(lpcoll.Communicator, "__init__", record)
    flags = ["-e", "1K", "-n", "1", "--codec", "int8", "--threads", "Auto", "--rails", "2, auto"]
    assert main([*flags, "--json", str(results)]) == 0
    assert made[1:] == [("auto", 2), ("auto", "auto")]
    assert [(row["threads"], row["rails"]) for row in rows_of(results)] == made[1:]


@needs_torch
def test_gloo_under_torchrun_needs_no_mpi(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["-b", "64K", "-e", "64K", "--codec", "exact", "--compare", "gloo,gloo-bf16"]
    run(*torchrun, "-m", "lpcoll.bench", *flags, "--json", "results.json", cwd=tmp_path)

    ours, gloo, gloo_bf16 = (row["error"] for row in rows_of(tmp_path / "results.json"))
    assert ours == gloo < 1e-7
    assert 1e-3 < gloo_bf16 < 4e-3


BY_PROCESS_GROUP = """
import sys
from lpcoll.bench.__main__ import main

for name in ("reduce_scatter", "allgather", "allreduce"):
    assert main(["--collective", name, *sys.argv[1:], "--json", f"{name}.json"]) == 0
"""


@needs_torch
def test_the_process_group_stands_beside_lpcolls_own_transport(tmp_path):
    flags = ["-b", "0", "-e", "768K", "-f", "1000000", "-n", "1", "-w", "0", "--threads", "2"]
    flags += ["--transport", "process_group,tcp", "--codec", "exact,int8,adaptive:tol=0.1"]
    command = sys.executable, "-c", BY_PROCESS_GROUP, *flags
    output = run(*command, ranks=2, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout

    for name, sent in (("reduce_scatter", 0.5), ("allgather", 0.5), ("allreduce", 1)):
        rows = [row for row in rows_of(tmp_path / f"{name}.json") if row["bytes"] == 768 << 10]
        assert [row["transport_used"] for row in rows] == ["tcp", "process_group"] * 2 + ["tcp"]
        _, exact, own, int8, _ = rows
        assert exact["error"] < 1e-7 < 1e-3 < int8["error"] == pytest.approx(own["error"], rel=0.3)
        assert [exact["bits_per_value"], int8["bits_per_value"]] == pytest.approx([32, 8.25], 0.01)
        assert int8["bytes_sent"] == pytest.approx(sent * (768 << 10) * 8.25 / 32, rel=0.01)
    assert "# No process_group row for adaptive:tol=0.1: " in output
    both, only_tcp = (line.split()[-3:] for line in output.splitlines()[-3:-1])
    times = [f"{row['seconds'] * 1e6:.1f}" for row in (int8, own)]
    assert both == [*times, f"{int8['seconds'] / own['seconds']:.2f}x"]
    assert only_tcp[::2] == ["-", "-"]


def can_make_hosts():
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "tc", "unshare", "mpirun"])):
        return False
    permitted = subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0
    return permitted and "open-mpi.org" in run("mpirun", "--version").stdout


@pytest.mark.skipif(not can_make_hosts(), reason="needs root, iproute2, namespaces and Open MPI")
def test_interface_counts_a_quarter_of_the_bytes_for_int8(tmp_path):
    results = tmp_path / "results.json"
    flags = ["-b", "4M", "-e", "4M", "-n", "3", "--codec", "exact,int8", "--counters", "eth0"]
    run(ROOT / "tools/netlab", 2, "1gbit", *BENCH, *flags, "--json", results)

    exact, int8 = (row["interface_bytes"] for row in rows_of(results))
    assert 4 << 20 < exact < 1.1 * (4 << 20)
    assert 0.25 < int8 / exact <= 0.27


SABOTAGE = """
import runpy
import lpcoll

allreduce = lpcoll.Communicator.allreduce
calls = 0

def sabotaged(comm, x, **options):
    global calls
    allreduce(comm, x, **options)
    if x.size and options.get("codec") == "int4":
        calls += 1
        if calls == 4:
            {}
    return x

lpcoll.Communicator.allreduce = sabotaged
runpy.run_module("lpcoll.bench", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        ("x[-20000:] = 0", "beyond what rounding explains"),
        ("x.view('u4')[0] ^= comm.rank", "ranks got different results"),
    ],
)
def test_one_wrong_result_fails_the_run(sabotage, fault):
    flags = ["-b", "1M", "-e", "1M", "-n", "4", "--codec", "int8,int4"]
    output = run(sys.executable, "-c", SABOTAGE.format(sabotage), *flags, ranks=2, status=1).stdout
    int8, int4 = output.splitlines()[-3:-1]
    assert int8.endswith(" ok")
    assert "WRONG" in int4
    assert fault in int4


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--codec", "int99"], "int99"), (["--input", "nan.npy"], "rank 2: row 2 of nan.npy")],
)
def test_many_ranks_give_one_error(flags, message, tmp_path):
    np.save(tmp_path / "nan.npy", np.array([[1.0], [2.0], [np.nan]]))
    done = run(*BENCH, *flags, ranks=3, cwd=tmp_path, status=2)
    assert done.stdout == ""
    assert done.stderr.count("lpcoll.bench: error") == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("good.npy", np.ones((2, 8), np.float32))
    np.save("large.npy", np.full((2, 8), 1e5, np.float32))
    np.save("flat.npy", np.ones(8, np.float32))
    np.save("ints.npy", np.ones((2, 8), np.int32))
    np.save("objects.npy", np.full((2, 8), None))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-4])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "short.json").write_text('{"format": 1, "tensors": [{"name": "a", "count": 7}]}')
    (tmp_path / "newer.json").write_text('{"format": 2}')
    return {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fast", "unrecognized arguments: --fast"),
        ("-b 3", "multiple of 4 bytes"),
        ("-e 12Q", "such as 4096, 64K"),
        ("-b 2M -e 1M", "-b 2M is above -e 1M"),
        ("-e 100000G", "lower -e"),
        ("--sizes 1K,2K -e 1M", "without -b and -e"),
        ("--sizes 1K,3", "multiple of 4 bytes"),
        ("--collective allreduce,scan", "unknown collective 'scan'"),
        ("--collective sendrecv", "sendrecv needs 2 ranks or more"),
        ("--collective allreduce,send", "send needs 2 ranks or more"),
        ("--collective sendrecv --codec exact,int8", "sendrecv is always exact: leave int8 out"),
        ("--collective allreduce,gather --codec bf16", "gather is always exact"),
        ("--collective allgather --algorithm ring", "hierarchical"),
        ("--collective send --algorithm ring", "--algorithm is for allreduce"),
        ("--collective send --transport process_group", "has no send"),
        ("-f 1", "2 or more"),
        ("-n 0", "1 or more"),
        ("--codec int8,,int4", "empty entry"),
        ("--codec int8, -n 1", "empty entry"),
        ("--codec float9", "adaptive"),
        ("--algorithm star", "doubling"),
        ("--transport pigeon", "tcp"),
        ("--transport process_group --collective reduce", "has no reduce"),
        ("--transport process_group --algorithm ring", "only the algorithm direct"),
        ("--threads 0", "1 or more"),
        ("--link fast", "mbit"),
        ("--compare ucc", "mpi, gloo, gloo-bf16, nccl"),
        ("--compare nccl", "is for --device cuda"),
        ("--device cuda --compare mpi", "is for --device cpu"),
        ("--device tpu", "cuda"),
        ("--dtype int8", "float32, bfloat16, float16, float64"),
        ("--dtype half --input large.npy", "beyond float16"),
        ("--device cuda --compare nccl-bf16 --collective reduce", "compare reduce with nccl"),
        ("--counters nowhere0", "lo"),
        ("--input missing.npy", "No such file"),
        ("--input flat.npy", "x[None]"),
        ("--input ints.npy", "holds int32"),
        ("--input objects.npy", "shape [ranks, n]"),
        ("--input cut.npy", "shape [ranks, n]"),
        ("--input empty.npy", "shape [ranks, n]"),
        ("--json missing/results.json", "a folder that exists"),
        ("--input good.npy --json good.npy", "the same file"),
        ("--json short.json --plot plot.txt", ".png"),
        ("accuracy --ranks 2000", "2 to 1024"),
        ("accuracy --algorithm star", "doubling"),
        ("accuracy --input good.npy --tensors newer.json", "version 2"),
        ("accuracy --separate", "needs --tensors"),
        ("accuracy --input good.npy --tensors short.json", "7 values, and a row has 8"),
        ("accuracy --input good.npy --tensors good.npy", "must be JSON such as"),
    ],
)
def test_mistakes_are_named_before_any_run(flags, message, files, capsys):
    assert main(flags.split()) == 2
    output, error = capsys.readouterr()
    assert output == ""
    assert message in error
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_plot_keeps_the_collectives_apart(tmp_path):
    flags = ["--collective", "reduce,gather", "--sizes", "1K,4K", "-n", "1", "--codec", "exact"]
    assert main([*flags, "--plot", str(tmp_path / "plot.svg")]) == 0
    plot = (tmp_path / "plot.svg").read_text()
    assert "reduce, exact" in plot
    assert "gather, exact" in plot


def test_one_rank_needs_no_launcher(tmp_path, capsys):
    assert main(["-e", "4K", "-n", "1", "--plot", str(tmp_path / "plot.png")]) == 0
    output = capsys.readouterr().out
    assert "1 rank on 1 host" in output
    rows = [line.split() for line in output.splitlines() if line.split()[0] == "4K"]
    defaults = ["exact", "bf16", "int8", "adaptive:bits=8", "adaptive:bits=4"]
    assert [(row[1], row[5]) for row in rows] == [(codec, "-") for codec in defaults]
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize("separate", [False, True])
def test_accuracy_finds_the_tensor_that_suffers(separate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gradients = np.random.default_rng(0).standard_normal((4, 4000), np.float32)
    gradients[:, 1000:1010] *= 1e-6  # in a flat array, it shares a block with larger values
    gradients[:, 3000:] = 0
    np.save("gradients.npy", gradients)
    counts = {"large": 1000, "small": 10, "long": 1990, "frozen": 1000}
    tensors = [{"name": name, "count": count} for name, count in counts.items()]
    (tmp_path / "tensors.json").write_text(json.dumps({"format": 1, "tensors": tensors}))
    flags = "--input gradients.npy --tensors tensors.json --codec int8 --algorithm direct,ring"
    flags += " --json results.json --plot plot.png" + " --separate" * separate
    assert main(["accuracy", *flags.split()]) == 0

    rows = rows_of(tmp_path / "results.json")
    cases = [(row["ranks"], row["algorithm"]) for row in rows]
    assert cases == [(2, "direct"), (2, "ring"), (4, "direct"), (4, "ring")]
    if separate:
        assert rows[-1]["error"] < rows[-1]["worst_tensor_error"] < 0.02
    else:
        result = lpcoll.simulate(list(gradients), codec="int8", algorithm="ring")
        assert rows[-1]["error"] == pytest.approx(true_error(result, gradients))
        assert (rows[-1]["worst_tensor"], rows[-1]["worst_tensor_error"]) == ("small", 1)
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)

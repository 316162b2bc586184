"""The examples and the benchmark, under real launchers."""

import importlib.util
import os
import re
import socket
import sys

import pytest
from harness import ROOT, mpirun, run

EXAMPLES = ROOT / "examples"


def needs_torch(test):
    missing = importlib.util.find_spec("torch") is None
    return pytest.mark.torch_slow(pytest.mark.skipif(missing, reason="needs PyTorch")(test))


def torchrun(*script, **env):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(*launcher, *rendezvous, *script, env={"GLOO_SOCKET_IFNAME": "lo", **env})


def check_training(done):
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([-+.e\d]+)", done.stdout)]
    assert losses[-1] < losses[0] / 3, done.stdout


def check_training_and_savings(done, factor):
    check_training(done)
    sent, saved = map(float, re.search(r"sent (.*) MB, saved (.*) MB", done.stdout).groups())
    assert sent + saved > factor * sent


def test_numpy_example():
    done = mpirun(4, sys.executable, EXAMPLES / "numpy_mpi4py.py")
    check_training(done)
    assert "8.25 bits per value" in done.stdout


@needs_torch
@pytest.mark.parametrize(("example", "factor"), [("ddp.py", 7), ("fsdp2.py", 2)])
def test_example_under_torchrun_without_mpi(tmp_path, example, factor):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('there is no MPI here')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    check_training_and_savings(torchrun(EXAMPLES / example, PYTHONPATH=path), factor)


@needs_torch
def test_a_script_may_end_with_a_future_pending_and_its_group_open(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('lpcoll')\n"
        "dist.irecv(torch.zeros(1), 1 - dist.get_rank()).get_future()\n"
        "dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future().wait()\n"
    )
    done = torchrun(script)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


@needs_torch
def test_ddp_example_under_mpirun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    script = 'RANK=${OMPI_COMM_WORLD_RANK:-$PMI_RANK} WORLD_SIZE=2 exec "$0" "$1"'
    done = mpirun(2, "sh", "-c", script, sys.executable, EXAMPLES / "ddp.py", env=env)
    check_training_and_savings(done, 7)


@needs_torch
@pytest.mark.usefixtures("lab")  # skips where network namespaces cannot be made
def test_the_benchmark_prints_its_table():
    if "Open MPI" not in mpirun(1, "--version").stdout:
        pytest.skip("tools/netlab needs Open MPI")
    done = run(sys.executable, ROOT / "bench/ddp_step.py", "--steps=2", "--codecs=INT8")
    assert done.returncode == 0, done.stderr
    line = r"^\| (.+) \| (\d+) \| (\d+) to (\d+) \| ([.\d]+) \| ([.\d]+) \| ([.\d]*) \|$"
    found = re.findall(line, done.stdout, re.M)
    rows = {name: [*map(float, filter(None, cells))] for name, *cells in found}
    median, q1, q3, *speeds = rows["lpcoll int8"]
    by_group, *_, against_tcp = rows["lpcoll int8, process_group"]
    assert against_tcp == pytest.approx(by_group / median, rel=0.03)
    assert q1 <= median <= q3
    baselines = [rows[name][0] for name in ("Gloo, float32", "Gloo, bf16 hook")]
    assert speeds == pytest.approx([each / median for each in baselines], rel=0.03, abs=0.01)


def rows_of(done):
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "|" in line]
    return {name: cells for name, *cells in rows[2:]}


@needs_torch
def test_the_fsdp_benchmark_trains_every_case_alike():
    flags = "--steps=1", "--batch=4", "--codecs=exact,int8"
    rows = rows_of(torchrun(ROOT / "bench/fsdp_step.py", *flags))
    losses = {name: float(cells[-2]) for name, cells in rows.items()}
    rounded = losses.pop("`compress`, int8")
    assert list(losses.values()) == [losses["Gloo"]] * 4
    assert rounded == pytest.approx(losses["Gloo"], rel=0.02)


@needs_torch
def test_the_benchmark_of_the_backend_times_every_form():
    rows = rows_of(torchrun(ROOT / "bench/backend_forms.py", "--sizes=1M", "--turns=3"))
    assert len(rows) == 19
    assert all(len(cells) == 1 and float(cells[0].strip("*")) >= 0 for cells in rows.values())

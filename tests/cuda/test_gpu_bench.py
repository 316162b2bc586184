"""The benchmark's `--device cuda`, `--compare nccl` and `kernels`."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
from gpus import RealGPU, TorchGPU
from harness import mpirun, run, torchrun

from lpcoll._arrays.cuda.memory import device_count
from lpcoll.bench._collectives import COLLECTIVES

BENCH = [sys.executable, "-m", "lpcoll.bench"]
QUICK = ["--device", "cuda", "-b", "0", "-e", "256K", "-f", "256", "-n", "1", "-w", "1"]

# One start of the ranks serves all collectives.
EACH_COLLECTIVE = """
import os, sys
from lpcoll.bench.__main__ import main
from lpcoll.bench._collectives import COLLECTIVES

for name, collective in COLLECTIVES.items():
    if collective.point_to_point and os.environ.get("WORLD_SIZE") == "1":
        continue
    exact = [] if collective.takes_codec else ["--codec", "exact"]
    assert main(["--collective", name, *sys.argv[1:], *exact, "--json", f"{name}.json"]) == 0
"""


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.real_gpu)])
def environment(request):
    if request.param == "standin":
        return request.getfixturevalue("standin").environment
    if reason := type("AnyGPU", (RealGPU,), {"library": "lpcoll"}).why_not():
        pytest.skip(reason)
    return {}


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refused(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stdout + done.stderr
    assert done.stderr.count("lpcoll.bench: error") == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def rows_of(path):
    return json.loads(path.read_text())["rows"]


def test_each_collective_has_the_errors_that_it_has_on_the_cpu(environment, tmp_path):
    command = sys.executable, "-c", EACH_COLLECTIVE, *QUICK, "--codec", "exact,bf16,int8"
    errors, launch = {}, mpirun if environment else torchrun
    for device in ("cpu", "cuda"):
        output = succeeded(launch(3, *command, "--device", device, env=environment, cwd=tmp_path))
        rows = [row for name in COLLECTIVES for row in rows_of(tmp_path / f"{name}.json")]
        errors[device] = [row["error"] for row in rows]
    assert errors["cuda"] == errors["cpu"]
    assert max(errors["cuda"]) > 1e-3
    gpus = json.loads((tmp_path / "allreduce.json").read_text())["gpus"]
    assert len(gpus) == 3
    assert f"# Arrays on: {gpus[0]}" in output


def test_a_call_that_leaves_the_device_as_it_was_fails_the_run(standin):
    script = """
import sys, lpcoll
from lpcoll.bench.__main__ import main
real = lpcoll.Communicator.allreduce
lpcoll.Communicator.allreduce = lambda c, x, **k: x if hasattr(x, "address") else real(c, x, **k)
sys.exit(main(sys.argv[1:]))
"""
    done = mpirun(2, sys.executable, "-c", script, *QUICK, "-b", "256K", env=standin.environment)
    assert done.returncode == 1
    assert "5 of 5 rows WRONG" in done.stdout


@pytest.fixture
def imitated_nccl(standin, tmp_path):
    """Return the environment in which `import torch` finds imitated_torch.py."""
    shutil.copy(Path(__file__).with_name("imitated_torch.py"), tmp_path / "torch.py")
    return standin.environment | {"PYTHONPATH": str(tmp_path)}


def test_nccl_gets_each_ranks_own_gpu_and_is_waited_for(imitated_nccl, tmp_path):
    flags = *QUICK, "--codec", "int8", "--compare", "nccl,nccl-bf16", "--transport", "auto"
    output = succeeded(
        mpirun(2, *BENCH, *flags, "--json", tmp_path / "rows.json", env=imitated_nccl)
    )
    ours, nccl, bf16 = rows_of(tmp_path / "rows.json")[-3:]
    assert nccl["error"] < 1e-7 < 1e-3 < bf16["error"] < 4e-3 < ours["error"]
    assert (bf16["library"], bf16["bits_per_value"]) == ("nccl-bf16", 16)
    assert nccl["seconds"] >= 0.002  # which the imitation takes, once it is waited for
    ratios = [f"{baseline['seconds'] / ours['seconds']:.2f}x" for baseline in (nccl, bf16)]
    assert output.splitlines()[-4].split()[-3:] == [*ratios, "ok"]


def test_beside_nccl_both_paths_are_timed(standin, tmp_path):
    flags = *QUICK, "-b", "256K", "--codec", "int8,int8:refine=1", "--compare", "nccl,nccl-bf16"
    command = sys.executable, Path(__file__).with_name("posed_benchmark.py"), *flags
    output = succeeded(torchrun(2, *command, "--json", tmp_path / "rows.json"))
    rows = rows_of(tmp_path / "rows.json")
    assert [(row["library"], row["codec"], row["transport_used"]) for row in rows] == [
        ("lpcoll", "int8", "shm"),
        ("lpcoll", "int8", "process_group"),
        ("lpcoll", "int8:refine=1", "shm"),
        ("nccl", "exact", None),
        ("nccl-bf16", "bf16", None),
    ]
    assert rows[1]["bits_per_value"] == pytest.approx(8.25, rel=0.01)
    assert 1e-3 < rows[1]["error"] < 0.02
    assert "# No process_group row for int8:refine=1: " in output


def test_nccl_is_refused_for_ranks_that_share_a_gpu(imitated_nccl):
    error = refused(mpirun(3, *BENCH, *QUICK, "--compare", "nccl", env=imitated_nccl))
    assert "ranks 0 and 2 share one" in error


def test_nccl_is_refused_without_a_torch_for_cuda(standin, tmp_path):
    command, environment = [*BENCH, *QUICK, "--compare", "nccl"], standin.environment
    if importlib.util.find_spec("torch") and TorchGPU.why_not():
        assert "can use CUDA and NCCL" in refused(run(*command, env=environment))
    (tmp_path / "torch.py").write_text("raise ImportError")
    environment |= {"PYTHONPATH": str(tmp_path)}
    assert "pip install torch" in refused(mpirun(2, *command, env=environment))


@pytest.mark.real_gpu
def test_real_nccl(tmp_path):
    if reason := TorchGPU.why_not():
        pytest.skip(reason)
    command = sys.executable, "-c", EACH_COLLECTIVE, *QUICK, "--compare", "nccl"
    succeeded(torchrun(min(device_count(), 2), *command, cwd=tmp_path))
    *_, own, by_group, nccl = rows_of(tmp_path / "allreduce.json")
    assert (own["transport"], by_group["transport"]) == ("auto", "process_group")
    assert nccl["library"] == "nccl"


@pytest.mark.parametrize("flags", [["--device", "cuda"], ["kernels"]])
def test_no_gpu_is_one_clear_error(flags):
    done = mpirun(2, *BENCH, *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "needs an NVIDIA GPU" in refused(done)


def test_kernels_stand_beside_a_copy(environment, tmp_path):
    flags = "--size", "256K", "-n", "2", "--json", tmp_path / "rows.json"
    output = succeeded(run(*BENCH, "kernels", *flags, env=environment))
    rows = rows_of(tmp_path / "rows.json")
    assert [row["kernel"] for row in rows] == ["copy", "encode", "decode_sum", "decode"] * 4
    copy, encode = rows[4:6]
    assert encode["throughput"] == pytest.approx(256 * 1024 / encode["seconds"])
    ratio = f"{copy['seconds'] / encode['seconds']:.2f}x"
    assert [ratio] == [
        line.split()[-1] for line in output.splitlines() if line.split()[:2] == ["int4", "encode"]
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--codec int8,exact", "exact"), ("--gpu 9", "sees GPUs 0 to"), ("--size 0", "such as 256M")],
)
def test_mistakes_about_kernels(standin, flags, message):
    done = run(*BENCH, "kernels", "--size", "64K", *flags.split(), env=standin.environment)
    assert message in refused(done)


def test_each_dtype_has_the_errors_that_it_has_on_the_cpu(environment, tmp_path):
    script = """
import itertools, sys
from lpcoll.bench.__main__ import main

for device, dtype in itertools.product(("cpu", "cuda"), ("bfloat16", "float16", "float64")):
    flags = ["--device", device, "--dtype", dtype, "--json", f"{device}-{dtype}.json"]
    assert main([*sys.argv[1:], *flags]) == 0
"""
    command = sys.executable, "-c", script, *QUICK, "-b", "256K", "--codec", "exact,int8"
    succeeded((mpirun if environment else torchrun)(2, *command, env=environment, cwd=tmp_path))
    cpu, cuda = (
        [row["error"] for path in sorted(tmp_path.glob(f"{device}-*")) for row in rows_of(path)]
        for device in ("cpu", "cuda")
    )
    assert cuda == cpu
    assert len(set(cuda)) == 6

"""LPCOLL_COMPRESS on whole scripts, under real launchers."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, mpirun, run, torchrun

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SCRIPT = Path(__file__).with_name("unedited_script.py")
ENV = {"LPCOLL_COMPRESS": " INT8 ", "GLOO_SOCKET_IFNAME": "lo"}
DEADLINE = 300
NOTHING = "warning: LPCOLL_COMPRESS=int8 found nothing to compress"


def lines_of(launch, kind, folder):
    command = (sys.executable, SCRIPT, launch, kind, folder)
    if launch == "torchrun":
        done = torchrun(2, *command, env=ENV, timeout=DEADLINE)
    else:
        done = run(*command, env=ENV, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    assert "lpcoll" not in done.stdout.lower()  # where torch 2.9's Gloo prints too
    return re.findall(r"lpcoll: (.*)", done.stderr)


def check_report(lines, rank=0):
    first, last = lines
    assert first == "LPCOLL_COMPRESS=int8 compresses the gradients of Linear (DDP) on 2 ranks"
    pattern = rf"saved (.*) kB \(7\d%\): rank {rank} sent (.*) kB in place of (.*) kB, in 4 steps"
    saved, sent, exact = map(float, re.search(pattern, last).groups())
    assert exact == pytest.approx(4 * (96 * 96 + 96) * 4 / 1000, rel=0.01)
    assert 0 <= int(re.search(r"; waited for communication (\d+)% of the time", last)[1]) <= 100
    assert saved + sent == pytest.approx(exact, rel=0.01)


LOAD_WITHOUT_LPCOLL = """
import sys, torch, torch.distributed as dist
sys.modules["lpcoll"] = sys.modules["_lpcoll"] = sys.modules["_lpcoll_torch"] = None
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
saved = torch.load(sys.argv[1], weights_only=False)
for model in (saved["whole"], saved["copy"]):
    model.load_state_dict(saved["state"])
    model(torch.ones(96)).sum().backward()
dist.destroy_process_group()
"""


@pytest.mark.torch_slow
def test_torchrun_gives_two_lines_and_a_checkpoint_that_needs_no_lpcoll(tmp_path):
    check_report(lines_of("torchrun", "ddp", tmp_path))
    env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "GLOO_SOCKET_IFNAME": "lo"}
    done = run(sys.executable, "-c", LOAD_WITHOUT_LPCOLL, tmp_path / "checkpoint.pt", env=env)
    assert done.returncode == 0, done.stderr


@pytest.mark.torch_slow
def test_a_script_that_spawns_its_ranks(tmp_path):
    check_report(lines_of("spawn", "ddp", tmp_path))


@pytest.mark.torch_slow
def test_forked_ranks_of_which_the_first_has_no_model(tmp_path):
    check_report(lines_of("fork", "not on rank 0", tmp_path), rank=1)


@pytest.mark.torch_slow
@pytest.mark.parametrize("launch", ["torchrun", "alone"])
def test_one_process_warns_if_there_was_nothing_to_compress(launch, tmp_path):
    (line,) = lines_of(launch, "plain", tmp_path)
    assert line.startswith(NOTHING)


def test_a_bad_value_stops_the_launcher():
    done = torchrun(2, "echo", "started", env={"LPCOLL_COMPRESS": "adaptive:bits=80"})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("lpcoll: LPCOLL_COMPRESS: invalid codec 'adaptive:bits=80'")


CHANGES = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(*sorted(name for name in sys.modules if "lpcoll" in name and "editable" not in name))
c10d, ddp = dist.distributed_c10d, torch.nn.parallel.DistributedDataParallel
functions = [*vars(dist).values(), *vars(c10d).values(), *vars(ddp).values()]
functions += sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks.values()
sources = (f.__code__.co_filename for f in functions if type(f) is type(lambda: 0))
print(sum("lpcoll/torch" in each or "_lpcoll_torch" in each for each in sources))
dist.destroy_process_group()
"""


@pytest.mark.torch_slow
def test_unset_it_imports_and_patches_nothing():
    def changes(value):
        done = run(sys.executable, "-c", CHANGES, env=ENV | {"LPCOLL_COMPRESS": value})
        assert done.returncode == 0, done.stderr
        modules, patched = done.stdout.splitlines()[-2:]
        return modules.split(), int(patched)

    assert changes(" ") == (["_lpcoll_torch", "_lpcoll_torch.registry"], 0)
    modules, patched = changes("int8")  # which shows that the above would see it
    assert ("lpcoll" in modules, patched > 0) == (True, True)


@pytest.mark.torch_slow
@pytest.mark.usefixtures("lab")  # skips where network namespaces cannot be made
def test_the_benchmark_prints_its_table():
    if "Open MPI" not in mpirun(1, "--version").stdout:
        pytest.skip("tools/netlab needs Open MPI")
    script = ROOT / "bench/unedited_ddp.py"
    done = run(sys.executable, script, "--steps=2", "--rounds=1", timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^\| .+ \| (\d+) \| \d+ to \d+ \| ([.\d]+) \| (\w+) \|$", done.stdout, re.M)
    assert [is_same for *_, is_same in rows] == ["no", "yes", "yes"]
    for milliseconds, speed, _ in rows:
        assert float(speed) == pytest.approx(int(rows[0][0]) / int(milliseconds), rel=0.03)

"""Restarts under real torchrun agents, whose store keeps the keys of earlier attempts."""

import importlib.util
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import run

pytestmark = [
    pytest.mark.torch_slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]

WORKER = Path(__file__).with_name("restarted_worker.py")


def run_agents(folder, *crashes, nodes, workers):
    """Run two agents; return each worker's results and count of restarts, and all output."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def agent(index):
        settings = f"is_host={index == 0},last_call_timeout=10,keep_alive_interval=3"
        return run(
            *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"),
            *(f"--nproc-per-node={workers[index]}", f"--max-restarts={len(crashes)}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"),
            f"--rdzv-conf={settings}",
            f"--local-addr=127.0.0.{index + 1}",  # torchrun orders the nodes by these
            *(WORKER, folder, *crashes),
        )

    with ThreadPoolExecutor(2) as pool:
        output = "".join(done.stdout + done.stderr for done in pool.map(agent, range(2)))
    return re.findall(r"finished (\[.*?\]) after (\d+) restarts", output), output


def test_crashes_at_any_time_on_agents_that_count_differently(tmp_path):
    crashes = "before-set-up", "before-the-backend", "during-set-up", "after-set-up"
    finished, output = run_agents(tmp_path, *crashes, nodes="2", workers=(1, 1))
    assert [results for results, _ in finished] == ["[2, 2, 2.0]"] * 2, output
    assert int(finished[0][1]) < int(finished[1][1]) == len(crashes)


def test_a_job_goes_on_with_fewer_ranks_after_losing_a_node(tmp_path):
    finished, output = run_agents(tmp_path, "with-its-node", nodes="1:2", workers=(2, 1))
    assert (tmp_path / "life-0-2").exists()
    assert [results for results, _ in finished] == ["[2, 2, 2.0]"] * 2, output

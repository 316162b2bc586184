"""PyTorch's own tests of a backend, as they ship in its wheel.

As a program, it prints those that a backend passes on the CPU, and why the others fail:

    python tests/pytorch/torch_suite.py gloo > tests/data/torch-distributed-tests.txt
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

SIZE = 3


def load_suite(backend, seconds):
    """Return the class of all tests. None asks for a backend by its name, or for 8 ranks."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(SIZE))
    from torch.testing._internal import common_distributed, common_utils

    common_utils.skip_but_pass_in_sandcastle = lambda *_: lambda test: test
    common_utils.skip_but_pass_in_sandcastle_if = common_utils.skip_but_pass_in_sandcastle
    common_distributed.skip_if_small_worldsize = lambda test: test

    from torch.testing._internal.distributed import distributed_test

    distributed_test.PROFILING_SUPPORTED_BACKENDS.append(backend)
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def _barrier(self, *_, timeout=None, **options):
            super()._barrier(timeout=seconds, **options)  # its own 10 s suit only idle machines

        def run_as(self, rank, folder):
            """Run the test's body in a new default group. All ranks give the same new folder."""
            for subfolder in ("barrier", "test_dir", "init_dir"):
                (folder / subfolder).mkdir(parents=True, exist_ok=True)
            os.environ["TEMP_DIR"] = str(folder)
            distributed_test.INIT_METHOD = f"file://{folder}/init_dir/store"
            distributed_test.Barrier.barrier_id = 0
            # These pick the CPU by the backend's name, and use it for nothing else.
            picks_device = self._testMethodName.startswith("test_accumulate_gradients")
            distributed_test.BACKEND = "gloo" if picks_device else backend
            os.environ.pop("TORCH_DISTRIBUTED_DEBUG", None)  # which some tests leave set
            dist.set_debug_level_from_env()
            self.rank, self.file_name = rank, str(folder / "store")
            limit = timedelta(seconds=seconds)
            dist.init_process_group(backend, self.init_method, limit, SIZE, rank)
            self._barrier()
            getattr(self, self._testMethodName)()
            self._barrier()
            dist.destroy_process_group()

    return Suite


def passes(suite, name):
    """Each test gets new processes, since it may crash them."""

    def rank_main(rank, folder):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            suite(name).run_as(rank, folder)
        except (SystemExit, unittest.SkipTest):  # for want of GPUs
            sys.exit(1)

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(None, rank_main, name, (r, Path(folder))) for r in range(SIZE)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks) or not wait(running, timeout=60):
                break
        for rank in ranks:
            rank.kill()
            rank.join()
    return all(rank.exitcode == 0 for rank in ranks)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    tests = load_suite(sys.argv[1], seconds=30)
    for test in sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(tests):
        if passes(tests, test):
            print(test, flush=True)

"""PyTorch's own tests of a backend, as they ship in its wheel.

Its harness starts new processes for each test, which takes far too long, so one pair of processes
runs all the bodies, each in a new default group.
"""

import os
from datetime import timedelta

import pytest
from harness import DEADLINE, ROOT
from torch_ranks import dist, on_ranks

pytestmark = pytest.mark.torch_slow

NAMES = (ROOT / "tests/data/torch-distributed-tests.txt").read_text().split()


def load_suite(folder):
    os.environ.update(BACKEND="lpcoll", WORLD_SIZE="2", TEMP_DIR=str(folder))
    for subfolder in ("barrier", "test_dir", "init_dir"):
        (folder / subfolder).mkdir(exist_ok=True)

    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add("lpcoll")

    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def _barrier(self, *_, timeout=None, **options):
            super()._barrier(timeout=DEADLINE, **options)  # its own 10 s suit only idle machines

    return Suite


def run_body(suite, name, rank, folder):
    case = suite(name)
    case.rank, case.file_name = rank, str(folder / name)
    dist.init_process_group(
        "lpcoll", case.init_method, timedelta(seconds=DEADLINE), world_size=2, rank=rank
    )
    case._barrier()
    getattr(case, name)()
    case._barrier()
    dist.destroy_process_group()


@on_ranks(2)
def test_all_listed_tests_pass(tmp_path):
    suite, rank = load_suite(tmp_path), dist.get_rank()
    dist.destroy_process_group()
    assert len(NAMES) == 66
    for name in NAMES:
        try:
            run_body(suite, name, rank, tmp_path)
        except BaseException as error:  # a skip is a failure too, and may be a SystemExit
            raise AssertionError(f"{name} did not pass") from error

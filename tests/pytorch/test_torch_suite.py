"""Those of PyTorch's own backend tests that Gloo passes on the CPU.

Its harness starts new processes for each test, which takes far too long, so the same processes run
all the bodies.
"""

import functools

import pytest
from harness import DEADLINE, ROOT
from torch_ranks import dist, on_ranks

import lpcoll

pytestmark = pytest.mark.torch_slow

NAMES = (ROOT / "tests/data/torch-distributed-tests.txt").read_text().split()
RESERVED_FOR_GLOO = {
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
BEYOND_GLOO = [f"test_all_to_all{kind}" for kind in ("", "_complex", "_full_group", "_group")]


def connect_patiently():
    """Some tests make a group with a timeout of 1 s, in which a busy machine may not connect."""
    from_store = lpcoll.Communicator.from_store

    @functools.wraps(from_store)
    def connect(*arguments, timeout):
        comm = from_store(*arguments, timeout=DEADLINE)
        comm._handle.set_timeout(timeout)
        return comm

    lpcoll.Communicator.from_store = connect


@pytest.mark.parametrize("part", range(3))
@on_ranks(3)
def test_all_that_gloo_passes_pass(part, tmp_path):
    from torch_suite import load_suite

    suite, rank = load_suite("lpcoll", DEADLINE), dist.get_rank()
    dist.destroy_process_group()
    connect_patiently()
    assert len(NAMES) == 123
    for name in (NAMES + BEYOND_GLOO)[part::3]:
        if name in RESERVED_FOR_GLOO:
            continue
        try:
            suite(name).run_as(rank, tmp_path / name)
        except BaseException as error:  # a skip is a failure too, and may be a SystemExit
            raise AssertionError(f"{name} did not pass") from error

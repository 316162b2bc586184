"""Many elements, and many ranks."""

import numpy as np
import pytest
from fault_tools import MOST_EXTRA_BYTES, TRANSPORTS, extra_memory, join
from harness import run_ranks
from oracle import ALGORITHMS
from shrink_scenarios import check_survivors

PERIOD = 1_000_003  # prime, so that an offset that wraps at a power of two shows
PERIODS = 2**31 // PERIOD + 2


def reduce_many_elements(store, rank, size, transport):
    patterns = np.random.default_rng(1).integers(0, 256, (size, PERIOD), np.uint8)
    x = np.tile(patterns[rank], (PERIODS, 1))
    join(store, rank, size, transport).allreduce(x)
    expected = patterns.sum(axis=0, dtype=np.uint8)
    return x.size, all(np.array_equal(row, expected) for row in x)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_more_than_2_to_the_31_elements(transport):
    for count, is_right in run_ranks(reduce_many_elements, 2, transport):
        assert count > 2**31
        assert is_right


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("size", "count"), [(2, 2**25), (64, 2**21)])
def test_extra_memory(transport, size, count):
    extra = max(run_ranks(extra_memory, size, transport, count, ALGORITHMS))
    print(f"{size} ranks over {transport}: {extra / 2**20:.1f} MiB")
    assert extra < MOST_EXTRA_BYTES


def test_64_ranks_lose_a_host_of_8_and_shrink():
    check_survivors("tcp", 64, tuple(range(8)))

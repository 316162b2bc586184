"""Exact values are sent from where they lie, which must change no bit, in place or not."""

import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, BFLOAT16, TILE, assert_same_bits

import lpcoll

SIZE, HOSTS = 3, "aab"
DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.int8))
CASES = [(algorithm, op) for algorithm in ALGORITHMS for op in ("sum", "max")]


def any_bits(rank):
    """Return arrays that have every kind of NaN, and frames with more tiles than an iovec holds."""
    generator = np.random.default_rng(rank)
    counts = (9 * TILE + 5, 3, 5000)
    return [
        np.frombuffer(generator.bytes(count * dtype.itemsize), dtype).copy()
        for dtype in DTYPES
        for count in counts
    ]


def reduce_any_bits(store, rank, size, transport):
    with lpcoll.Communicator.from_store(store, rank, size, transport=transport) as comm:
        results = []
        for algorithm, op in CASES:
            x, out = any_bits(rank), any_bits(size)
            comm.allreduce(x, out=out, op=op, algorithm=algorithm)
            comm.allreduce(x, op=op, algorithm=algorithm)
            for in_place, apart in zip(x, out, strict=True):
                assert_same_bits(in_place, apart)
            results.append(x)
        return results


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_any_bit_patterns_reduce_as_simulated(transport):
    by_rank = run_ranks(reduce_any_bits, SIZE, transport, hosts=list(HOSTS))
    inputs = [any_bits(rank) for rank in range(SIZE)]
    for turn, (algorithm, op) in enumerate(CASES):
        expected = lpcoll.simulate(inputs, "exact", algorithm, list(HOSTS), op=op)
        for results in by_rank:
            for result, bits in zip(results[turn], expected, strict=True):
                assert_same_bits(result, bits)

"""`lossless` and `base=` on GPU arrays, which are staged on the host."""

import ml_dtypes
import numpy as np
from gpu_tools import TILE, assert_same_bits, connect
from harness import run_ranks
from lossless_inputs import awkward, stepped, weights

import lpcoll

ALGORITHMS = ["ring", "tree", "direct", "doubling", "hierarchical"]


def places(gpu, rank, size):
    """The last rank keeps its arrays on the host."""
    half = ml_dtypes.bfloat16 if gpu.has_dtype(ml_dtypes.bfloat16) else np.float16
    return (gpu.array, gpu.numpy, half) if rank < size - 1 else (np.copy, np.copy, half)


def like_exact(store, rank, size, gpu):
    place, read, half = places(gpu, rank, size)
    comm = connect(store, rank, size)
    for algorithm, dtype in zip(ALGORITHMS, (half, half, "f4", "f8", "i4"), strict=True):
        inputs = [awkward(peer, 20 * TILE + 7, dtype) for peer in range(size)]
        x = comm.allreduce(place(inputs[rank]), codec="lossless", algorithm=algorithm)
        assert_same_bits(read(x), lpcoll.simulate(inputs, algorithm=algorithm), algorithm)

    everyones = np.stack([weights(peer, 30 * TILE, half) for peer in range(size)])
    out = comm.allgather(place(everyones[rank]), place(0 * everyones), codec="lossless")
    assert_same_bits(read(out), everyones)
    assert comm.stats().bits_per_value < 14.5

    # Beside an array that the kernels serve.
    inputs = [
        [awkward(peer, 9 * TILE, half), weights(peer, 40 * TILE, "f4")] for peer in range(size)
    ]
    arrays = comm.allreduce([*map(place, inputs[rank])], codec=["lossless", "int8"])
    expected = lpcoll.simulate(inputs, codec=["exact", "int8"])
    for got, wanted in zip(arrays, expected, strict=True):
        assert_same_bits(read(got), wanted)


def test_lossless_has_the_bits_of_exact(gpu):
    run_ranks(like_exact, 3, gpu)


def with_bases(store, rank, size, gpu):
    place, read, half = places(gpu, rank, size)
    comm = connect(store, rank, size)
    earlier = {
        "long": weights(0, 300 * TILE + 3, half),
        "short": weights(0, 7, np.float32),
        "strided": weights(0, 6000, np.float64).reshape(60, 100),
    }
    latest = {key: stepped(values) for key, values in earlier.items()}

    def placed(arrays):
        return {key: place(values).T for key, values in arrays.items()}

    for root, is_wrong in ((0, False), (size - 1, False), (0, True)):
        mine = {key: values.copy() for key, values in earlier.items()}
        if is_wrong and rank == 1:
            mine["long"][-1] += 1
        base = placed(mine)
        x = placed(latest) if rank == root else base
        comm.broadcast(x, root, base=base)
        for key, expected in latest.items():
            assert_same_bits(read(x[key].T), expected, (root, key))
        assert (comm.stats().bits_per_value > 1) == is_wrong


def test_a_difference_is_applied_in_place(gpu):
    run_ranks(with_bases, 3, gpu)

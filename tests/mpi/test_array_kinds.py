"""Elements pair in logical C order, whatever kind of array each rank holds."""

import array
import importlib.util

import numpy as np
import pytest
from oracle import BFLOAT16, assert_same_bits, gaussians, whole_numbers

import lpcoll

pytestmark = pytest.mark.mpi


def strided(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def reversed_in_memory(x):
    return x[::-1, ::-1].copy()[::-1, ::-1]


def byte_swapped(x):
    return x.astype(x.dtype.newbyteorder())


def misaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


def flat_buffer(x):
    return array.array("f", x.tobytes())


KINDS = [np.asfortranarray, strided, reversed_in_memory, byte_swapped, misaligned, flat_buffer]


def test_ranks_may_lay_out_their_arrays_differently(comm):
    inputs = gaussians(comm.size, 30 * 70)
    expected = lpcoll.simulate(inputs, "int8")
    for turn in range(len(KINDS)):
        kind = KINDS[(turn + comm.rank) % len(KINDS)]
        x = kind(inputs[comm.rank].reshape(30, 70).copy())
        out = KINDS[turn](np.zeros((70, 30), np.float32))
        assert comm.iallreduce(x, out=out, codec="int8").wait() is out
        assert comm.allreduce(x, codec="int8") is x
        for result in (x, out):
            assert_same_bits(np.array(result, np.float32).ravel(), expected)


def test_scalars_come_back_reduced_and_of_their_own_type(comm):
    rank, size = comm.rank, comm.size
    total = sum(range(size))
    cases = [
        (rank + 2**55, "sum", total + size * 2**55),
        (rank + 0.5, "sum", total + size / 2),
        (rank, "avg", total / size),
        (complex(rank, 1), "sum", complex(total, size)),
        (rank == 0, "max", True),
        (rank == 0, "min", size == 1),
        (True, "sum", size),
        (np.float32(rank), "max", np.float32(size - 1)),
    ]
    for x, op, expected in cases:
        result = comm.allreduce(x, op=op)
        assert (type(result), result) == (type(expected), expected)


def test_torch_tensors_pair_with_numpy_arrays(comm):
    if comm.size != 2 or not importlib.util.find_spec("torch"):
        pytest.skip("needs torch, which is slow to import, and so runs on two ranks only")
    inputs = whole_numbers(comm.size, 600, BFLOAT16).astype(np.float32).reshape(-1, 20, 30)
    expected = inputs.sum(axis=0).astype(BFLOAT16).astype(np.float32)
    if comm.rank == 0:
        import torch

        x = torch.tensor(inputs[0].T.copy(), dtype=torch.bfloat16).T
        assert comm.allreduce(x) is x
        assert np.array_equal(x.float().numpy(), expected)
    else:
        assert np.array_equal(comm.allreduce(inputs[comm.rank].astype(BFLOAT16)), expected)

"""No codec sends more than `exact`, and frames fill by the bytes that a codec really makes."""

import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, BFLOAT16, TILE, assert_same_bits, gaussians

import lpcoll

WIDE_CODECS = [
    "adaptive:tol=1e-4",
    "adaptive:tol=1e-9",
    "fp16",
    "int16:block=16",
    "e7m13",
    "int16:refine=2",
]
DTYPES = [BFLOAT16, np.float16, np.float32, np.complex64]
HEADER_BITS = 0.05  # 64 bytes for each tile are 0.03 bits a value


def every_collective(comm, x, codec):
    out = np.empty(comm.size * x.size, x.dtype)
    for algorithm in ALGORITHMS:
        yield algorithm, comm.allreduce(x.copy(), codec=codec, algorithm=algorithm)
    yield "avg", comm.allreduce(x.copy(), op="avg", codec=codec, algorithm="direct")
    yield "broadcast", comm.broadcast(x.copy(), codec=codec)
    yield "allgather", comm.allgather(x, out, codec=codec)
    yield "reduce_scatter", comm.reduce_scatter(np.tile(x, comm.size), x.copy(), codec=codec)
    yield "alltoall", comm.alltoall(np.tile(x, comm.size), out.copy(), codec=codec)


def compare_with_exact(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        for dtype in DTYPES:
            x = gaussians(size, 6 * TILE)[rank].astype(dtype)
            exact = [
                (result.astype(complex), comm.stats().bits_per_value)
                for _, result in every_collective(comm, x, "exact")
            ]
            for codec in WIDE_CODECS:
                for (name, result), (values, bits) in zip(
                    every_collective(comm, x, codec), exact, strict=True
                ):
                    case = f"{name} of {np.dtype(dtype)} by {codec}"
                    assert comm.stats().bits_per_value <= bits + HEADER_BITS, case
                    error = np.linalg.norm(result.astype(complex) - values)
                    assert error <= 2**-9 * np.linalg.norm(values), case


def test_no_codec_sends_more_than_exact():
    run_ranks(compare_with_exact, 3)


def heavy_and_light(rank, tiles):
    """Under a tolerance, tiles that take far more bytes than usual, and some that take none."""
    x = gaussians(3, tiles * TILE + 5)[rank].astype(np.float64)
    x[3 * TILE : 40 * TILE] *= 1e300  # beyond the coder's range, so these travel whole
    x[3 * TILE : 40 * TILE : 1000] = np.inf
    x[50 * TILE : 60 * TILE] = 0
    return x


def reduce_large_messages(store, rank, size, transport, threads):
    inputs = [heavy_and_light(each, 70) for each in range(size)]
    with lpcoll.Communicator.from_store(
        store, rank, size, transport=transport, threads=threads, codec="adaptive:tol=0.1"
    ) as comm:
        for algorithm in ALGORITHMS:
            expected = lpcoll.simulate(
                inputs, "adaptive:tol=0.1", algorithm, call=comm.stats().calls
            )
            assert_same_bits(comm.allreduce(inputs[rank].copy(), algorithm=algorithm), expected)
            assert comm.stats().bits_per_value > 16  # some pieces took several frames


@pytest.mark.parametrize(("transport", "threads"), [("shm", 1), ("tcp", 1), ("tcp", 2)])
def test_a_message_that_outgrows_its_frame_arrives_whole(transport, threads):
    run_ranks(reduce_large_messages, 3, transport, threads)


def count_frames(store, rank, size):
    tiles = 64
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        comm.allreduce(np.zeros(tiles * TILE, np.float32), codec="adaptive:tol=0.1")
        stats = comm.stats()
    padded_payload = -(-round(stats.bits_per_value * TILE / 8) // 16) * 16
    frame_headers = stats.bytes_sent - tiles * (16 + padded_payload)
    return frame_headers / 64


def test_tiles_that_compress_share_a_frame():
    assert run_ranks(count_frames, 2) == [8, 8]

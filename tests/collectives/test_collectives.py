"""The collectives other than all-reduce, on real processes, against NumPy."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
from harness import run_ranks

import lpcoll

COUNTS = (0, 1, 63, 5000, 16385, 300_001)
# The most relative error that two roundings of Gaussian data may have.
CODECS = {
    "exact": 1e-6,
    "int8": 0.012,
    "int8:rounding=dither": 0.013,
    "e5m2:scale=aps": 0.1,
    "adaptive:bits=6": 0.06,
    "adaptive:tol=1e-3": 3e-3,
}


def data(rank, count, dtype=np.float32):
    return np.random.default_rng([rank, count]).standard_normal(count).astype(dtype)


def total(size, count):
    return np.sum([data(rank, count) for rank in range(size)], axis=0, dtype=np.float64)


def assert_close(result, expected, codec):
    assert result.shape == expected.shape
    if expected.size > 1 or codec == "exact":
        error = np.linalg.norm(result - expected)
        assert error <= CODECS[codec] * max(np.linalg.norm(expected), 1), (codec, expected.size)
    if codec == "int8" and expected.size >= 5000:
        assert not np.array_equal(result, expected.astype(result.dtype))


def check_reduce(comm, count, codec):
    root = count % comm.size
    x = data(comm.rank, count)
    assert comm.reduce(x, root, codec=codec) is x
    if comm.rank == root:
        assert_close(x, total(comm.size, count), codec)
    else:
        assert np.array_equal(x, data(comm.rank, count))


def check_broadcast(comm, count, codec):
    root = (count + 1) % comm.size
    x = comm.ibroadcast(data(comm.rank, count), root, codec=codec).wait()
    assert_close(x, data(root, count), codec)
    return x


def check_reduce_scatter(comm, count, codec):
    x = data(comm.rank, comm.size * count).reshape(comm.size, count)
    out = comm.reduce_scatter(x, x[comm.rank], op="avg", codec=codec)
    expected = total(comm.size, x.size).reshape(x.shape)[comm.rank] / comm.size
    assert_close(out, expected, codec)


def check_allgather(comm, count, codec):
    out = np.empty((comm.size, count), np.float32)
    comm.allgather(data(comm.rank, count), out, codec=codec)
    assert_close(out, np.stack([data(rank, count) for rank in range(comm.size)]), codec)
    return out


def check_alltoall(comm, count, codec):
    def piece(source, target):
        return data(100 * source + target, count * ((2 * source + target) % 3) // 2)

    sent = [piece(comm.rank, peer) for peer in range(comm.size)]
    expected = [piece(peer, comm.rank) for peer in range(comm.size)]
    out = np.empty(sum(map(len, expected)), np.float32)
    counts = {"send_counts": list(map(len, sent)), "recv_counts": list(map(len, expected))}
    comm.alltoall(np.concatenate(sent), out, codec=codec, **counts)
    assert_close(out, np.concatenate(expected), codec)


def check_gather_and_scatter(comm, count):
    root = count % comm.size
    everyone = np.empty((comm.size, count), np.float32) if comm.rank == root else None
    comm.gather(data(comm.rank, count), everyone, root)
    if comm.rank == root:
        assert np.array_equal(everyone, [data(rank, count) for rank in range(comm.size)])
        everyone = everyone[::-1]
    mine = comm.iscatter(everyone, np.empty(count, np.float32), root).wait()
    assert np.array_equal(mine, data(comm.size - 1 - comm.rank, count))


def all_collectives(store, rank, size, transport):
    shared = hashlib.sha256()
    with lpcoll.Communicator.from_store(
        store, rank, size, transport=transport, codec="int4"
    ) as comm:
        for count in COUNTS:
            check_gather_and_scatter(comm, count)
            for codec in CODECS if count < 100_000 else ("exact", "int8"):
                check_reduce(comm, count, codec)
                check_reduce_scatter(comm, count, codec)
                check_alltoall(comm, count, codec)
                shared.update(check_broadcast(comm, count, codec))
                shared.update(check_allgather(comm, count, codec))
    return shared.digest()


@pytest.mark.parametrize("size", [2, 5])
def test_results_are_right_and_the_same_on_all_ranks_and_transports(size):
    digests = [run_ranks(all_collectives, size, transport) for transport in ("tcp", "shm")]
    assert len({*digests[0], *digests[1]}) == 1


def alone(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    for count in COUNTS:
        check_gather_and_scatter(comm, count)
        for check in (check_reduce, check_broadcast, check_reduce_scatter, check_allgather):
            check(comm, count, "exact")
    assert comm.alltoall(np.arange(3), np.empty(3, int)).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="another rank"):
        comm.send(np.ones(1), 0)


def test_one_rank():
    run_ranks(alone, 1)


def moves_bits(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.complex128, np.int8):
        # Random bytes include signalling NaNs, which any arithmetic would change.
        rows = np.random.default_rng(1).integers(256, size=(size, size, 4096), dtype=np.uint8)
        rows = rows.view(dtype)
        assert comm.broadcast(rows[rank].copy(), 1).tobytes() == rows[1].tobytes()
        assert comm.allgather(rows[rank], np.empty_like(rows)).tobytes() == rows.tobytes()
        x = rows[rank].copy()
        assert comm.alltoall(x, x).tobytes() == rows[:, rank].tobytes()
        strided = np.empty_like(rows[0].T, order="C").T
        assert comm.alltoall(rows[rank], strided).tobytes() == rows[:, rank].tobytes()


def test_exact_data_movement_keeps_every_bit():
    run_ranks(moves_bits, 3)


def lists_and_scalars(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    assert comm.broadcast(rank == 1, root=1) is True
    assert comm.reduce(rank + 0.5, root=2) == (4.5 if rank == 2 else rank + 0.5)
    arrays = [data(rank, 70_000), np.arange(5) * rank]
    assert comm.broadcast(arrays, root=2, codec=["int8", "exact"]) is arrays
    assert_close(arrays[0], data(2, 70_000), "int8")
    arrays[1].flags.writeable = rank == 0
    assert comm.reduce(arrays)[1].tolist() == [(6 if rank == 0 else 2) * i for i in range(5)]


def test_reduce_and_broadcast_take_lists_and_scalars():
    run_ranks(lists_and_scalars, 3)


def feeds_back(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    x, exact = data(rank, size * 2048), total(size, size * 2048)
    for reduce, expected in (
        (lambda **k: comm.reduce_scatter(x, np.empty(2048, "f"), **k), np.split(exact, size)[rank]),
        (lambda **k: comm.reduce(x, 0, out=np.empty_like(x), **k), exact if rank == 0 else None),
    ):
        feedback = lpcoll.ErrorFeedback()
        results = np.array([reduce(codec="int4", feedback=feedback) for _ in range(50)])
        if expected is not None:
            mean_error = np.linalg.norm(results.mean(axis=0) - expected)
            assert mean_error < np.linalg.norm(results[0] - expected) / 10


def test_error_feedback_in_the_other_reductions():
    run_ranks(feeds_back, 3)


def refuses(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    x = np.ones(6, np.float32)
    for error, message, call in (
        (ValueError, "root is 2", lambda: comm.broadcast(x, 2)),
        (TypeError, "root must be an integer", lambda: comm.reduce(x, 0.0)),
        (ValueError, "must have 3", lambda: comm.reduce_scatter(x, x[:2].copy())),
        (ValueError, "equal size", lambda: comm.reduce_scatter(x[:5], x[:2].copy())),
        (ValueError, "must have 12", lambda: comm.allgather(x, x.copy())),
        (TypeError, "float64", lambda: comm.allgather(x, np.ones(12))),
        (ValueError, "overlap", lambda: comm.allgather(x[1:4], x)),
        (ValueError, "add up", lambda: comm.alltoall(x, x.copy(), send_counts=[1, 2])),
        (ValueError, "own slice", lambda: comm.alltoall(x, x.copy(), send_counts=[1, 5])),
        (ValueError, "needs floats", lambda: comm.broadcast(np.ones(3, int), codec="int8")),
        (ValueError, "other than this one", lambda: comm.send(x, rank)),
        (ValueError, "color", lambda: comm.split(-1)),
    ):
        with pytest.raises(error, match=message):
            call()
    assert (x == 1).all()
    assert comm.allreduce(1) == size
    assert comm.stats().calls == 1


def test_bad_arguments_send_nothing():
    run_ranks(refuses, 2)


DISAGREEMENTS = {
    "codec.*bf16 by default": lambda comm, x: comm.alltoall(
        x.astype(np.float16), np.empty(8, np.float16), codec="bf16" if comm.rank else None
    ),
    "root.*has [01].*has [01]": lambda comm, x: comm.broadcast(x, root=comm.rank),
    "sends [23] values.*expects [23]": lambda comm, x: comm.alltoall(
        x[: 4 + 2 * comm.rank], np.empty(4 + 2 * comm.rank)
    ),
}


def disagrees(store, rank, size, message):
    comm = lpcoll.Communicator.from_store(store, rank, size, codec="bf16")
    with pytest.raises(lpcoll.MismatchError, match=message) as caught:
        DISAGREEMENTS[message](comm, np.ones(8))
    return caught.value.rank


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_ranks_that_only_send_still_notice_a_mismatch(message):
    assert run_ranks(disagrees, 2, message) == [1, 0]


def splits(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size, codec="int4", transport="tcp")
    part = comm.split([7, 7, None, 7, 0][rank], key=-rank)
    assert comm.allreduce(1) == size
    if part is None:
        return None
    members = part.allgather(np.array([rank]), np.empty(part.size, int))
    part.allreduce(data(rank, 8192))
    assert part.stats().relative_error > 0.01  # the codec is inherited
    return part.rank, members.tolist(), part.stats().transport


def test_split():
    seven = [3, 1, 0]
    assert run_ranks(splits, 5) == [
        (2, seven, "tcp"),
        (1, seven, "tcp"),
        None,
        (0, seven, "tcp"),
        (0, [4], "none"),
    ]

"""Exact values that are only moved go from array to array, in one copy or two, to the same end."""

import ctypes
import os

import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, BFLOAT16, TILE, assert_same_bits

import lpcoll

SIZE = 3
MIB = 2**20
# Around a frame's parts and a frame, and many frames that end within a tile.
SLICES = [
    (np.float32, 2047),
    (np.float32, 2 * TILE + 1),
    (np.uint8, MIB + 8191),
    (BFLOAT16, MIB // 2 + TILE),
    (np.float64, MIB // 8 + 5 * TILE + 3),
]
PR_SET_DUMPABLE = 4


def values(rank, dtype, count, slices=1):
    """Return bytes that differ from rank to rank, and repeat at no multiple of a tile."""
    period = np.frombuffer(np.random.default_rng(rank).bytes(100_003), np.uint8)
    return np.resize(period, slices * count * np.dtype(dtype).itemsize).view(dtype)


def move_slices(comm, dtype, count):
    everyone = [values(rank, dtype, count, SIZE).reshape(SIZE, count) for rank in range(SIZE)]
    mine, firsts = everyone[comm.rank], np.stack([each[0] for each in everyone])
    assert_same_bits(comm.allgather(mine[0], np.zeros_like(mine)), firsts)
    in_place = np.zeros_like(mine)
    in_place[comm.rank] = mine[0]
    assert_same_bits(comm.allgather(in_place[comm.rank], in_place), firsts)
    sent = [comm.stats().bytes_sent]
    column = np.stack([each[comm.rank] for each in everyone])
    assert_same_bits(comm.alltoall(mine, np.zeros_like(mine)), column)
    sent.append(comm.stats().bytes_sent)
    assert_same_bits(comm.broadcast(mine.copy(), root=2), everyone[2])
    assert_same_bits(comm.scatter(mine, np.zeros_like(mine[0]), root=1), everyone[1][comm.rank])
    gathered = comm.gather(mine[0], np.zeros_like(mine), root=1)
    assert_same_bits(gathered, firsts if comm.rank == 1 else np.zeros_like(mine))
    return sent


def move_uneven_slices(comm):
    counts = np.array([[5, 300_001, 0], [70_000, 3, 3000], [1, 2 * TILE, 400_000]])
    everyone = [values(rank, np.float32, counts[rank].sum()) for rank in range(SIZE)]
    parts = [np.split(x, counts[rank].cumsum())[comm.rank] for rank, x in enumerate(everyone)]
    out = np.zeros(counts[:, comm.rank].sum(), np.float32)
    sent, received = counts[comm.rank].tolist(), counts[:, comm.rank].tolist()
    comm.alltoall(everyone[comm.rank], out, send_counts=sent, recv_counts=received)
    assert_same_bits(out, np.concatenate(parts))


def move_a_list(comm):
    """Its frames hold several arrays, and more tiles than an iovec has parts."""
    shapes = [(np.float32, 300_001), *[(np.uint8, 9000)] * 11, (np.int16, MIB), (np.int64, 3)]
    arrays = [values(comm.rank + i, *shape).copy() for i, shape in enumerate(shapes)]
    comm.broadcast(arrays)
    for i, (array, shape) in enumerate(zip(arrays, shapes, strict=True)):
        assert_same_bits(array, values(i, *shape))


def sum_in_place(comm):
    """No result may overwrite an input that a peer has yet to read."""
    ramp = np.arange(SIZE * MIB // 4, dtype=np.int32).reshape(SIZE, -1)
    for algorithm in ALGORITHMS:
        assert_same_bits(comm.allreduce(ramp * (comm.rank + 1), algorithm=algorithm), ramp * 6)
    for algorithm in ("direct", "hierarchical"):
        x = ramp * (comm.rank + 1)
        comm.reduce_scatter(x, x[comm.rank], algorithm=algorithm)
        assert_same_bits(x[comm.rank], ramp[comm.rank] * 6)


def move_everything(store, rank, size, transport, is_readable=True):
    if not is_readable:
        if os.geteuid() == 0:  # which may read any process
            store.path.chmod(0o777)
            os.setuid(60005)
        assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
    with lpcoll.Communicator.from_store(store, rank, size, transport=transport) as comm:
        sent = [move_slices(comm, *each) for each in SLICES]
        move_uneven_slices(comm)
        move_a_list(comm)
        sum_in_place(comm)
        return sent


def settings(*each):
    return [{"LPCOLL_SHM_CMA": setting} for setting in each]


@pytest.fixture(scope="module")
def bytes_sent_over_tcp():
    return run_ranks(move_everything, SIZE, "tcp")


@pytest.mark.parametrize(
    ("env", "is_readable"),
    [
        (settings("1", "1", "1"), True),
        (settings(" Auto", "1", "0"), True),
        (settings(*"111"), False),
    ],
    ids=["once", "mixed", "forbidden"],
)
def test_values_and_statistics_do_not_depend_on_the_copies(bytes_sent_over_tcp, env, is_readable):
    assert run_ranks(move_everything, SIZE, "shm", is_readable, env=env) == bytes_sent_over_tcp


def give_up_and_reuse(store, rank, size):
    timeout = 0.3 if rank == 0 else 60
    with lpcoll.Communicator.from_store(store, rank, size, timeout=60, transport="shm") as comm:
        comm._handle.set_timeout(timeout)
        x = np.ones(MIB, np.float32)
        if rank == 0:
            with pytest.raises(lpcoll.TimeoutError):
                comm.broadcast(x)
            x[:] = 2
            store.set("reused", b"yes")
            store.get("checked")
            return
        store.get("reused")
        with pytest.raises(lpcoll.Error):
            comm.broadcast(x)
        assert not (x == 2).any()
        store.set("checked", b"yes")


def test_an_array_is_not_read_once_its_call_has_failed():
    run_ranks(give_up_and_reuse, 2, env={"LPCOLL_SHM_CMA": "1"})


def join(store, rank, size):
    lpcoll.Communicator.from_store(store, rank, size).close()


def test_a_bad_setting_is_named():
    with pytest.raises(ValueError, match="LPCOLL_SHM_CMA is 'maybe'; it must be 0, 1 or auto"):
        run_ranks(join, 2, env={"LPCOLL_SHM_CMA": "maybe"})

"""Ranks that differ in a call all raise MismatchError, soon, with a rank and both values."""

import time

import numpy as np
import pytest
from fault_tools import ERROR_WITHIN, TRANSPORTS, failure_of, join, ones, side_by_side
from harness import run_ranks

import lpcoll

# Rank 3 has no control link to rank 0, which must learn of it from others.
SIZE, ODD = 6, 3


def allreduce(count=5000, dtype=np.float32, **options):
    return lambda comm: comm.allreduce(ones(count, dtype), **options)


def then_barrier(call):
    """A rank that only sends may return, and raises in its next call."""
    return lambda comm: (call(comm), comm.barrier())


def broadcast(root):
    return then_barrier(lambda comm: comm.broadcast(ones(), root))


def reduce(root):
    return then_barrier(lambda comm: comm.reduce(ones(), root))


def late(call):
    return lambda comm: (time.sleep(LATE_BY), call(comm))


LATE_BY = 1.5

# What most ranks call, what the odd one calls, and the two values in the message.
CASES = {
    "collective": (allreduce(), lambda comm: comm.barrier(), "allreduce", "barrier"),
    "collective with a root": (allreduce(), broadcast(ODD), "allreduce", "broadcast"),
    "count": (allreduce(), allreduce(5001), "5000", "5001"),
    "one count of zero": (allreduce(), allreduce(0), "5000", "0"),
    "many counts of zero": (allreduce(0), allreduce(), "0", "5000"),
    "count and so schedule": (allreduce(1), allreduce(3_000_000), "1", "3000000"),
    "dtype": (allreduce(), allreduce(dtype=np.int32), "float32", "int32"),
    "op of nothing": (allreduce(0), allreduce(0, op="avg"), "sum", "avg"),
    "root of a broadcast": (broadcast(0), broadcast(ODD), "0", "3"),
    "root of a reduce": (reduce(ODD), reduce(0), "3", "0"),
    "codec": (allreduce(codec="int8"), allreduce(codec="int8:block=32"), "int8", "int8:block=32"),
    "codec with a first phase": (allreduce(), allreduce(codec="e5m2:scale=aps"), "exact", "e5m2"),
    "algorithm": (allreduce(algorithm="ring"), allreduce(algorithm="tree"), "ring", "tree"),
    "late": (allreduce(algorithm="tree"), late(allreduce(algorithm="ring")), "tree", "ring"),
    "request": (allreduce(), lambda comm: comm.iallreduce(ones(7)).wait(), "5000", "7"),
}


def disagree(store, rank, size, transport, names):
    comms = {name: join(store, rank, size, transport, n) for n, name in enumerate(names)}
    failures = side_by_side(lambda name: failure_of(CASES[name][rank == ODD], comms[name]), names)
    store.barrier("failed", rank, size)
    return failures


def check_disagreements(transport, names):
    by_rank = run_ranks(disagree, SIZE, transport, names)
    for name in names:
        last_entered = max(failures[name].began for failures in by_rank)
        last_entered += LATE_BY * (name == "late")
        for rank, failures in enumerate(by_rank):
            error, _, ended = failures[name]
            where = f"{name}, rank {rank}: {error!r}"
            assert isinstance(error, lpcoll.MismatchError), where
            assert (error.rank == ODD) != (rank == ODD), where
            assert f"rank {ODD} has {CASES[name][3]}" in str(error), where
            assert f"has {CASES[name][2]}" in str(error), where
            assert ended - last_entered < ERROR_WITHIN, where


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_kind_of_disagreement(transport):
    check_disagreements(transport, list(CASES))


def relay_for_the_previous_rank(store, rank, size):
    comm = join(store, rank, size, "shm")
    failure = failure_of(comm.broadcast, ones(4_000_000), (rank - 1) % size)
    store.barrier("failed", rank, size)
    return failure


def test_a_chain_in_which_no_rank_is_the_root():
    """No rank sends a frame, so none can see a foreign one."""
    failures = run_ranks(relay_for_the_previous_rank, 3)
    last_entered = max(failure.began for failure in failures)
    for error, _, ended in failures:
        assert isinstance(error, lpcoll.MismatchError)
        assert ended - last_entered < ERROR_WITHIN


def join_as_another_release(store, rank, size):
    ours, theirs = (f"lpcoll {v}".encode() for v in (lpcoll.__version__, "9.9.9"))
    if rank == 1:
        publish = store.set
        store.set = lambda key, info: publish(key, info.replace(ours, theirs.ljust(len(ours))))
    return failure_of(lpcoll.Communicator.from_store, store, rank, size).error


def test_a_rank_of_another_release():
    for error in run_ranks(join_as_another_release, 3)[::2]:
        assert isinstance(error, lpcoll.MismatchError)
        assert error.rank == 1
        assert "9.9.9" in str(error)
        assert lpcoll.__version__ in str(error)

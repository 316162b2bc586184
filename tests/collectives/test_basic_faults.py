"""Each kind of failure ends in the right exception, on every rank."""

import os
import signal
import threading

import numpy as np
import pytest
from harness import DEADLINE, run_ranks

import lpcoll

pytestmark = pytest.mark.parametrize("transport", ["tcp", "shm"])


def join(store, rank, size, transport):
    return lpcoll.Communicator.from_store(store, rank, size, transport=transport, timeout=DEADLINE)


def failure_of(comm, x=None, **options):
    """Return the error of an all-reduce, which must spare the input and end the communicator."""
    x = np.ones(50_000, np.float32) if x is None else x
    with pytest.raises(lpcoll.Error) as caught:
        comm.allreduce(x, out=np.empty_like(x), **options)
    assert np.all(x == 1)
    with pytest.raises(lpcoll.Error):
        comm.barrier()
    return caught.value


def disagree(store, rank, size, transport, odd):
    comm = join(store, rank, size, transport)
    store.barrier("joined", rank, size)
    error = failure_of(comm, **(odd if rank == 2 else {}))
    store.barrier("failed", rank, size)
    return error


@pytest.mark.parametrize(
    ("odd", "word"),
    [
        ({"x": np.ones(50_001, np.float32)}, "50001"),
        ({"x": np.ones(50_000, np.int32)}, "int32"),
        ({"op": "max"}, "max"),
        ({"codec": "int8"}, "int8"),
        ({"algorithm": "ring"}, "ring"),
    ],
)
def test_ranks_that_disagree(transport, odd, word):
    errors = run_ranks(disagree, 3, transport, odd)
    for rank, error in enumerate(errors):
        assert isinstance(error, lpcoll.MismatchError)
        assert word in str(error)
        assert error.rank in ((0, 1) if rank == 2 else (2,))


def lose_rank_one(store, rank, size, transport, how):
    comm = join(store, rank, size, transport)
    store.barrier("joined", rank, size)
    if rank != 1:
        return failure_of(comm)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    getattr(comm, how)()
    return None


@pytest.mark.parametrize("how", ["kill", "close", "abort"])
def test_a_lost_peer_is_named(transport, how):
    first, _, last = run_ranks(lose_rank_one, 3, transport, how, killed=[1])
    for error in (first, last):
        assert isinstance(error, lpcoll.PeerError)
        assert error.rank == 1


def wait_for_an_idle_rank(store, rank, size, transport, timeout):
    store.barrier("started", rank, size)
    comm = lpcoll.Communicator.from_store(store, rank, size, transport=transport, timeout=timeout)
    if rank == 1:
        store.get("gave up")
    error = failure_of(comm)
    store.set("gave up", b"")
    return error


def test_an_idle_peer_times_out(transport):
    try:
        error, _ = run_ranks(wait_for_an_idle_rank, 2, transport, 0.5)
    except lpcoll.Error:  # on a busy machine, so short a timeout may already end the set-up
        error, _ = run_ranks(wait_for_an_idle_rank, 2, transport, 20)
    assert isinstance(error, lpcoll.TimeoutError)
    assert isinstance(error, TimeoutError)
    assert error.rank == 1


def end_a_wait(store, rank, size, transport, how, blocking):
    comm = join(store, rank, size, transport)
    store.barrier("joined", rank, size)
    if rank == 1:
        store.get("ended")
        return failure_of(comm)
    action = comm.abort if how == "abort" else lambda: os.kill(os.getpid(), signal.SIGINT)
    x, ended_by = np.ones(50_000, np.float32), None
    try:
        threading.Timer(0.2, action).start()
        comm.allreduce(x) if blocking else comm.iallreduce(x).wait()
    except BaseException as error:
        ended_by = error
    failure_of(comm)
    store.set("ended", b"")
    return ended_by


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("how", "raised"), [("ctrl-c", KeyboardInterrupt), ("abort", lpcoll.Error)]
)
def test_ctrl_c_or_another_thread_ends_a_wait(transport, how, raised, blocking):
    here, there = run_ranks(end_a_wait, 2, transport, how, blocking)
    assert isinstance(here, raised)
    assert isinstance(there, lpcoll.PeerError)
    assert there.rank == 0

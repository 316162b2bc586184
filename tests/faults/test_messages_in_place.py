"""A receiver may read a large message from its sender's memory, but only while the send lasts."""

import os
import select
import signal
import time

import numpy as np
import pytest
from fault_tools import failure_of, join
from harness import run_ranks
from messages import exchange, stop

COUNT = 1_000_000


def sender_ends_before_the_read(store, rank, size, how):
    """Each rank is stopped in turn, so that the array is on offer when its sender ends."""
    comm = join(store, rank, size, "shm")
    x = np.full(COUNT, 1 - rank)
    store.set(f"pid{rank}", str(os.getpid()))
    pids = [int(store.get(f"pid{other}")) for other in range(size)]
    if rank == 0:
        request = comm.isend(x, 1)
    if rank < 2:
        exchange(comm, 1 - rank)  # by which the envelope has come
    if rank == 0:
        store.get("receiver stopped")
        time.sleep(0.2)
        assert not request.test()
        if how == "aborts":
            comm.abort()
            x[:] = 2
        store.set("ended", b"")
        store.get("done")
    elif rank == 1:
        stop(pids[0])
        request = comm.irecv(x, 0)
        time.sleep(0.2)  # for its answer to leave
        store.set("matched", b"")
        assert failure_of(request.wait).error.rank == 0
        store.set("done", b"")
    else:
        store.get("matched")
        stop(pids[1])
        os.kill(pids[0], signal.SIGCONT)
        store.set("receiver stopped", b"")
        store.get("ended")
        if how == "dies":
            process = os.pidfd_open(pids[0])
            os.kill(pids[0], signal.SIGKILL)
            select.select([process], [], [])
        os.kill(pids[1], signal.SIGCONT)
        store.get("done")


@pytest.mark.parametrize("how", ["aborts", "dies"])
def test_a_receive_fails_if_its_sender_ends_before_the_read(how):
    run_ranks(
        sender_ends_before_the_read,
        3,
        how,
        env={"LPCOLL_SHM_CMA": "1"},
        killed=[0] * (how == "dies"),
    )

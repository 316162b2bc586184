"""A job that is stopped as a whole, for longer than its timeout."""

import os
import signal
import subprocess
import time

from fault_tools import TRANSPORTS, assert_works, failure_of, join, ones, side_by_side
from harness import run_ranks

import lpcoll

TIMEOUT, SUSPENSION = 2.5, 4.0

WAITS = {
    "allreduce": assert_works,
    "request": lambda comm: comm.ibarrier().wait(),
    "recv": lambda comm: (
        [comm.send(ones(), peer) for peer in (1, 2)] if comm.rank == 0 else comm.recv(ones())
    ),
    "shrink": lambda comm: comm.shrink().lost_ranks,
}


def suspend_the_job(store, size):
    pids = " ".join(store.get(f"pid {rank}").decode() for rank in range(size))
    script = f"kill -{signal.SIGSTOP:d} {pids}; sleep {SUSPENSION}; kill -{signal.SIGCONT:d} {pids}"
    subprocess.run(["sh", "-c", script], check=True)


def wait_through_a_suspension(store, rank, size, transport, wait):
    store.set(f"pid {rank}", str(os.getpid()))
    comm = join(store, rank, size, transport, timeout=TIMEOUT)
    if rank == 0:
        time.sleep(0.3)  # for the others to start waiting
        suspend_the_job(store, size)
        time.sleep(0.3)
    result = WAITS[wait](comm)
    assert wait != "shrink" or result == []
    store.barrier("done", rank, size)


def test_the_suspension_does_not_count():
    cases = [(transport, wait) for transport in TRANSPORTS for wait in WAITS]
    side_by_side(lambda case: run_ranks(wait_through_a_suspension, 3, *case), cases)


def time_out_around_a_suspension(store, rank, size):
    store.set(f"pid {rank}", str(os.getpid()))
    comm = join(store, rank, size, "auto", timeout=TIMEOUT)
    if rank == 0:
        time.sleep(1)
        suspend_the_job(store, size)
    failure = failure_of(comm.barrier) if rank else None
    store.barrier("done", rank, size)
    return failure


def test_the_time_around_it_does():
    _, (error, began, ended) = run_ranks(time_out_around_a_suspension, 2)
    assert isinstance(error, lpcoll.TimeoutError)
    assert error.rank == 0
    assert TIMEOUT - 0.5 < ended - began - SUSPENSION < TIMEOUT + 0.9  # so it did not start anew

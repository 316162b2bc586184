"""Jobs that lose ranks and shrink, for the quick tests and the slow ones."""

import os
import signal
import time
from pathlib import Path

from fault_tools import assert_works, cut_off, die, failure_of, join, ones
from harness import run_ranks

import lpcoll

SHRINK_TIMEOUT = 3.0


def shrink(comm, **options):
    """Return what the new communicator says of itself once it has worked, or else the error."""
    try:
        smaller = comm.shrink(**options)
    except lpcoll.Error as error:
        return error
    assert_works(smaller)
    return smaller.rank, smaller.size, smaller.lost_ranks, smaller.completed


def assert_shrunk(results, lost, completed):
    left = [result for rank, result in enumerate(results) if rank not in lost]
    assert left == [(rank, len(left), lost, completed) for rank in range(len(left))]


def survive(store, rank, size, transport, dead):
    comm = join(store, rank, size, transport)
    assert (comm.lost_ranks, comm.completed) == ([], 0)
    assert_works(comm)
    store.barrier("worked", rank, size)
    if rank in dead:
        die(store)
    assert failure_of(comm.allreduce, ones()).error.rank in dead
    return shrink(comm)


def check_survivors(transport, size, dead):
    assert_shrunk(run_ranks(survive, size, transport, dead, killed=dead), list(dead), completed=1)


def leave_one_behind(store, rank, size, how, victim):
    comm = join(store, rank, size, "tcp")
    store.set(f"pid {rank}", str(os.getpid()))
    if how == "cut off":
        cut_off(store, rank, size, victim)
    elif rank == victim and how == "stopped":
        die(store, signal.SIGSTOP)
    elif rank == victim:
        store.get("shrunk")
    elif how == "stopped":
        status = Path(f"/proc/{int(store.get(f'pid {victim}'))}/status")
        while "(stopped)" not in status.read_text():
            time.sleep(0.01)
    result = shrink(comm, timeout=SHRINK_TIMEOUT)
    if rank != victim:
        store.set("shrunk", b"")
        os.kill(int(store.get(f"pid {victim}")), signal.SIGCONT)
    store.barrier("done", rank, size)
    return result


def check_one_is_left_behind(how, victim, hosts=None):
    results = run_ranks(leave_one_behind, 3, how, victim, hosts=hosts)
    assert_shrunk(results, [victim], completed=0)
    assert isinstance(results[victim], lpcoll.PeerError)

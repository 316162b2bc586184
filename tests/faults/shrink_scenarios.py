"""Jobs that lose ranks and shrink, for the quick tests and the slow ones."""

import contextlib
import logging
import os
import signal
import threading
import time
from pathlib import Path

from fault_tools import assert_works, cut_off, die, failure_of, join, ones
from grow_scenarios import on_log, signal_self
from harness import run_ranks

import lpcoll

SHRINK_TIMEOUT = 3.0

# What a rank logs before the rendezvous of the smaller communicator, and after it.
ELECTED, CONNECTING = "becomes rank", "announces these"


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


def die_at(moment):
    """At these words in the log, or after so many seconds."""
    if isinstance(moment, str):
        on_log(moment, signal_self)
    else:
        threading.Timer(moment, signal_self).start()


def lose_more(store, rank, size, moments, options):
    """Rank 0 dies, and then others at these moments of the shrink. Return each shrink's outcome."""
    logging.getLogger("lpcoll").setLevel(logging.INFO)
    comm = join(store, rank, size, **{"transport": "auto", **options})
    assert_works(comm)
    store.barrier("worked", rank, size)
    if rank == 0:
        die(store)
    failure_of(comm.barrier)
    store.barrier("failed", rank - 1, size - 1)
    if rank in moments:
        die_at(moments[rank])
    shrinks = []
    while True:
        try:
            comm = comm.shrink()
        except lpcoll.Error as error:
            return error
        shrinks.append((comm.lost_ranks, comm.completed))
        if rank in moments:
            signal.pause()
        with contextlib.suppress(lpcoll.PeerError):
            assert_works(comm)
            return comm.rank, comm.size, shrinks


def survivors_of(size, moments, hosts=None, **options):
    dead = [0, *moments]
    results = run_ranks(lose_more, size, moments, options, killed=dead, hosts=hosts)
    return [result for rank, result in enumerate(results) if rank not in dead]


def check_one_shrink_is_enough(size, moments, **options):
    lost = [0, *sorted(moments)]
    left = size - len(lost)
    expected = [(rank, left, [(lost, 1)]) for rank in range(left)]
    assert survivors_of(size, moments, **options) == expected


def check_too_few_are_left(size, moments, blamed):
    for error in survivors_of(size, moments):
        assert isinstance(error, lpcoll.PeerError)
        assert (error.rank, "majority" in str(error)) == (blamed, True)

"""Interrupts, exits, forks and threads."""

import os
import signal
import sys
import threading

import numpy as np
import pytest
from fault_tools import (
    INTERRUPT_WITHIN,
    TRANSPORTS,
    assert_works,
    ctrl_c,
    failure_of,
    join,
    ones,
    side_by_side,
    time_to_end,
)
from harness import mpirun, run, run_ranks

import lpcoll

WAITS = {
    "allreduce": lambda comm: comm.allreduce(ones()),
    "request": lambda comm: comm.ibarrier().wait(),
    "behind a request": lambda comm: (comm.ibarrier(), comm.barrier()),
    "recv": lambda comm: comm.recv(ones()),
    "send": lambda comm: comm.send(ones(), 1),
    "split": lambda comm: comm.split(0),
    "shrink": lambda comm: comm.shrink(),
}


def end_each_wait(store, rank, size, transport, how):
    comms = [join(store, rank, size, transport, n) for n in range(len(WAITS))]
    seconds = {}
    for comm, (name, wait) in zip(comms, WAITS.items(), strict=True):
        ending = (ctrl_c, KeyboardInterrupt) if how == "ctrl-c" else (comm.abort, lpcoll.Error)
        if rank == 0:
            seconds[name] = time_to_end(lambda comm=comm, wait=wait: wait(comm), *ending)
    store.barrier("ended", rank, size)
    return seconds


def test_ctrl_c_or_abort_ends_any_wait_within_a_second():
    cases = [(transport, how) for transport in TRANSPORTS for how in ("ctrl-c", "abort")]
    for case, (seconds, _) in side_by_side(
        lambda c: run_ranks(end_each_wait, 2, *c), cases
    ).items():
        assert seconds.keys() == WAITS.keys()
        assert max(seconds.values()) < INTERRUPT_WITHIN, (case, seconds)


def interrupt_set_up(store, rank, size):
    create = lambda: lpcoll.Communicator.from_store(store, rank, size)  # noqa: E731
    if rank == 1:  # gives its address to the second rendezvous, and then stands still
        store.get("alone")
        store.after_rendezvous(lambda: (store.set("gathered", b""), threading.Event().wait()))
        create()
    alone = time_to_end(create, ctrl_c, KeyboardInterrupt)
    store.set("alone", b"")
    return alone, time_to_end(create, lambda: (store.get("gathered"), ctrl_c()), KeyboardInterrupt)


def test_ctrl_c_ends_set_up_before_and_after_the_rendezvous():
    assert max(run_ranks(interrupt_set_up, 2, killed=[1])[0]) < INTERRUPT_WITHIN


def look_after_an_error(store, rank, size, transport):
    comm = join(store, rank, size, transport)
    if rank == 1:
        store.get("pending")
        return comm.abort()
    arrays = [ones(1_000_000) for _ in range(8)]
    feedback = [lpcoll.ErrorFeedback() for _ in arrays]
    pending = [
        comm.iallreduce(x, codec="int8", feedback=f) for x, f in zip(arrays, feedback, strict=True)
    ]
    store.set("pending", b"")
    failure_of(comm.recv, ones())
    return [failure_of(request.test).error.rank for request in reversed(pending)]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_once_one_call_has_raised_all_others_have_ended(transport):
    assert run_ranks(look_after_an_error, 2, transport)[0] == [1] * 8


def use_threads(store, rank, size, transport):
    comms = [join(store, rank, size, transport, n) for n in range(2)]
    side_by_side(lambda comm: [assert_works(comm) for _ in range(20)], comms)

    # On one communicator, threads take turns: these calls match in any order.
    before = comms[0].stats().calls
    side_by_side(lambda _: [assert_works(comms[0]) for _ in range(20)], range(3))
    return comms[0].stats().calls - before


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_threads_on_two_communicators_and_on_one(transport):
    assert run_ranks(use_threads, 2, transport) == [60, 60]


# Ranks 0 and 1 are threads of one program, so that it owns both ends of every link.
TWO_RANKS = """
import os, sys, threading, time, numpy as np, lpcoll
from concurrent.futures import ThreadPoolExecutor
store = type("Store", (dict,), {"set": dict.__setitem__})()

def pair(transport):
    with ThreadPoolExecutor(2) as threads:
        create = lambda rank: lpcoll.Communicator.from_store(store, rank, 2, transport=transport)
        return list(threads.map(create, range(2)))

pairs = [pair("tcp"), pair("shm")]
"""

EXITS = {
    "with requests pending": """
for first, second in pairs:
    first.iallreduce(np.ones(10**6))
    kept = first.irecv(np.ones(3)), second.isend(np.ones(10**6), 0, tag=1)
""",
    "with calls blocked on daemon threads": """
def wait(call, *args):
    try:
        call(*args)
    except (lpcoll.Error, ValueError):
        pass
for first, second in pairs:
    threading.Thread(target=wait, args=[first.barrier], daemon=True).start()
    threading.Thread(target=wait, args=[second.recv, np.ones(3)], daemon=True).start()
threading.Thread(target=wait, args=[pair("tcp")[0].shrink], daemon=True).start()
time.sleep(0.2)
""",
    "of a forked child": """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
pending = [first.iallreduce(np.ones(10**5)) for first, _ in pairs]
if os.fork() == 0:
    for call in (pairs[0][0].barrier, pairs[1][1].shrink, pending[0].wait):
        try:
            call()
            sys.exit("a child could use its parent's communicator")
        except ValueError as error:
            assert "fork" in str(error)
    pairs[0][1].abort()
    pairs[1][0].close()
    sys.exit()
assert os.wait()[1] == 0
for request, (_, second) in zip(pending, pairs):
    assert (second.allreduce(np.ones(10**5)) == 2).all() and (request.wait() == 2).all()
""",
}


def test_exits_are_clean():
    runs = side_by_side(lambda name: run(sys.executable, "-c", TWO_RANKS + EXITS[name]), EXITS)
    for name, done in runs.items():
        assert (done.returncode, done.stderr) == (0, ""), name


def test_calls_and_exit_after_mpi_finalize():
    program = """
from mpi4py import MPI
import numpy as np, lpcoll
comm = lpcoll.Communicator(MPI.COMM_WORLD)
MPI.Finalize()
assert comm.allreduce(1) == 2
if comm.rank == 0:
    comm.irecv(np.ones(3))
"""
    done = mpirun(2, sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr


def die_before_a_child(store, rank, size, transport):
    comm = join(store, rank, size, transport)
    if rank == 1:
        if os.fork() == 0:  # like a data loader's worker, it outlives its parent
            store.get("noticed")
            store.set("child done", b"")
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    error = failure_of(comm.allreduce, np.ones(3)).error
    store.set("noticed", b"")
    store.get("child done")
    return error


def test_a_forked_child_does_not_hide_its_parents_death():
    def check(transport):
        error, _ = run_ranks(die_before_a_child, 2, transport, killed=[1])
        assert isinstance(error, lpcoll.PeerError)

    side_by_side(check, TRANSPORTS)

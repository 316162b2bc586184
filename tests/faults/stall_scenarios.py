"""A job in which one rank stalls, for the quick tests and the slow ones."""

import logging
import signal
import threading

from fault_tools import ERROR_WITHIN, cut_off, die, failure_of, join, ones, record_log
from harness import run_ranks

import lpcoll

# On a ring, rank 0 is neither the victim's neighbour nor linked to it for control.
SIZE, VICTIM = 6, 3
TIMEOUT = 4.0


def survivors(results):
    return results[:VICTIM] + results[VICTIM + 1 :]


def stall(store, rank, size, transport, how):
    log = record_log()
    comm = join(store, rank, size, transport, timeout=TIMEOUT)
    if how == "cut off":
        cut_off(store, rank, size, VICTIM)
    if rank == VICTIM and how == "stopped":
        die(store, signal.SIGSTOP)
    if rank == VICTIM and how == "idle":
        threading.Event().wait()
    failure = failure_of(comm.allreduce, ones(), algorithm="ring")
    if rank == VICTIM:
        threading.Event().wait()
    return failure, [record.getMessage() for record in log if record.levelno == logging.WARNING]


def check_a_stall(transport, how, hosts=None):
    results = survivors(run_ranks(stall, SIZE, transport, how, killed=[VICTIM], hosts=hosts))
    first_began = min(failure.began for failure, _ in results)
    why = "has not made this call" if how == "idle" else "does not answer"
    for failure, _ in results:
        assert isinstance(failure.error, lpcoll.TimeoutError), failure
        assert failure.error.rank == VICTIM, failure
        assert why in str(failure.error)
        assert TIMEOUT <= failure.ended - first_began < TIMEOUT + ERROR_WITHIN
    _, warnings = min(results, key=lambda result: result[0].began)
    assert len(warnings) == 1
    assert "allreduce of 50000 float32" in warnings[0]
    assert f"for rank {VICTIM}" in warnings[0]

"""A caller moves its own messages. What the p2p thread owes the program must hold all the same."""

import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from fault_tools import TRANSPORTS, failure_of, join, side_by_side
from harness import run_ranks
from messages import exchange

import lpcoll

LEASE = 1e-3
# Well within the time for which a caller serves its own wait.
SOON = 0.02


def ping_pong(comm, rounds=1):
    x = np.zeros(1)
    for _ in range(rounds):
        if comm.rank == 0:
            comm.send(x, 1)
        comm.recv(x, 1 - comm.rank)
        if comm.rank == 1:
            comm.send(x, 0)


def p2p_thread_switches():
    statuses = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    (status,) = [status for status in statuses if "lpcoll-p2p" in status]
    return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))


def run_of_calls(store, rank, size, transport):
    with join(store, rank, size, transport) as comm:
        ping_pong(comm, 10)
        began, before = time.monotonic(), p2p_thread_switches()
        ping_pong(comm, 2000)
        for _ in range(500):
            exchange(comm, 1 - rank)
        switches = p2p_thread_switches() - before
        assert switches < 50 + 20 * (time.monotonic() - began) / LEASE

        time.sleep(0.1)
        before = p2p_thread_switches()
        time.sleep(0.2)
        assert p2p_thread_switches() - before < 30, "it does not rest when the calls have ended"
        store.barrier("done", rank, size)


def handler_in_a_receive(store, rank, size, transport):
    """The message that ends the receive comes only once the handler has had another."""
    with join(store, rank, size, transport) as comm:
        x, large = np.zeros(1), np.full(100_000, rank)
        ping_pong(comm, 10)
        if rank == 1:
            comm.recv(x, 0, tag=1)
            comm.send(large, 0, tag=2)
            comm.send(x, 0, tag=3)
            return
        request = comm.irecv(large, 1, tag=2)
        signal.signal(signal.SIGALRM, lambda *_: (comm.send(x, 1, tag=1), request.wait()))
        signal.setitimer(signal.ITIMER_REAL, SOON)
        comm.recv(x, 1, tag=3)
        assert request.test()
        assert (large == 1).all()


def ended_by_a_handler(store, rank, size, transport):
    for generation, how in enumerate(["ctrl-c", "abort", "close"]):
        with join(store, rank, size, transport, generation) as comm:
            ping_pong(comm, 10)
            listener = comm.irecv(np.zeros(1), tag=1)
            store.barrier(how, rank, size)
            if rank == 1:
                assert failure_of(listener.wait).error.rank == 0
                continue
            end = getattr(comm, how, lambda: signal.raise_signal(signal.SIGINT))
            signal.signal(signal.SIGALRM, lambda *_, end=end: end())
            with pytest.raises((KeyboardInterrupt, lpcoll.Error, ValueError)) as caught:  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, SOON)
                comm.recv(np.zeros(1), 1)
            assert (caught.type is KeyboardInterrupt) == (how == "ctrl-c")


def loop_of_tests(store, rank, size, transport):
    with join(store, rank, size, transport, timeout=3) as comm:
        ping_pong(comm, 10)
        if rank == 0:
            request = comm.irecv(np.zeros(1), 1, tag=4)
            error = failure_of(all, iter(lambda: not request.test(), False)).error
            assert isinstance(error, lpcoll.TimeoutError)
            assert "recv with tag 4 for rank 1" in str(error)
        store.barrier("done", rank, size)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_p2p_thread_wakes_for_leases_and_not_for_messages(transport):
    run_ranks(run_of_calls, 2, transport)


def on_each_transport(function, size, **options):
    side_by_side(lambda transport: run_ranks(function, size, transport, **options), TRANSPORTS)


def test_a_signal_handler_sends_and_waits_within_a_blocking_receive():
    on_each_transport(handler_in_a_receive, 2)


def test_a_signal_handler_ends_a_blocking_receive():
    on_each_transport(ended_by_a_handler, 2)


def test_a_loop_of_tests_times_out():
    on_each_transport(loop_of_tests, 2)

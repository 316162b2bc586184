"""Time during which a process is stopped does not count against the package's deadlines."""

import os
import signal
import time

import pytest
from harness import run_ranks

import lpcoll
from lpcoll._deadline import until

TIMEOUT = 1.0


def join_after_a_suspension(store, process, _):
    """Ranks 0 and 1 wait for rank 2, which stops them for longer than their timeout."""
    store.set(f"pid{process}", str(os.getpid()))
    store.barrier("started", process, 3)
    if process == 2:
        nonce = store.get("lpcoll/generation0/round").split()[0].decode()
        store.get(f"lpcoll/generation0/{nonce}/1")
        for number, seconds in ((signal.SIGSTOP, 1.2 * TIMEOUT), (signal.SIGCONT, 0.15)):
            for rank in (0, 1):
                os.kill(int(store.get(f"pid{rank}")), number)
            time.sleep(seconds)
    return lpcoll.Communicator.from_store(store, process, 3, timeout=TIMEOUT).allreduce(1)


def test_a_rendezvous_outlasts_a_suspension():
    assert run_ranks(join_after_a_suspension, 3) == [3] * 3


@pytest.mark.parametrize("limit", [0.02, 2, 1800])
@pytest.mark.parametrize("stopped_in", ["nothing", "a pause", "an attempt"])
def test_a_deadline_counts_the_time_spent_running(monkeypatch, limit, stopped_in):
    running = stopped = 0.0

    def spend(seconds, activity):
        nonlocal running, stopped
        running += seconds
        if activity == stopped_in and running > limit / 3:
            stopped = 1e6

    monkeypatch.setattr(time, "monotonic", lambda: running + stopped)
    monkeypatch.setattr(time, "sleep", lambda seconds: spend(seconds, "a pause"))
    for _ in until(limit, longest_pause=limit / 50):
        spend(limit / 10_000, "an attempt")
    assert limit - min(0.5, limit / 10) <= running <= 1.001 * limit

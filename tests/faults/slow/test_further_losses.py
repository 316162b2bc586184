"""Ranks that die or stop while the survivors of an earlier loss shrink."""

import logging
import os
import random
import signal

from fault_tools import die, join, side_by_side
from grow_scenarios import KEY, on_log, signal_self
from harness import run_ranks
from shrink_scenarios import (
    CONNECTING,
    ELECTED,
    SHRINK_TIMEOUT,
    assert_shrunk,
    check_one_shrink_is_enough,
    check_too_few_are_left,
    shrink,
    survivors_of,
)

import lpcoll


def test_deaths_in_the_set_up():
    cases = [
        lambda: check_one_shrink_is_enough(5, {1: CONNECTING}, key=KEY),
        lambda: check_one_shrink_is_enough(7, {1: ELECTED, 4: CONNECTING}),
        lambda: check_one_shrink_is_enough(6, {2: CONNECTING, 3: CONNECTING}, transport="tcp"),
        lambda: check_too_few_are_left(3, {1: CONNECTING}, blamed=1),
    ]
    side_by_side(lambda case: case(), cases)


def stop_in_the_shrink(store, rank, size, victim, moment):
    logging.getLogger("lpcoll").setLevel(logging.INFO)
    comm = join(store, rank, size, "tcp")
    if rank == 0:
        die(store)
    if rank == victim:
        store.set("pid", str(os.getpid()))
        on_log(moment, lambda: signal_self(signal.SIGSTOP))
    store.get("died")
    result = shrink(comm, timeout=SHRINK_TIMEOUT)
    if rank == size - 1:
        os.kill(int(store.get("pid")), signal.SIGCONT)
    store.barrier("done", rank - 1, size - 1)
    return result


def test_a_rank_that_was_stopped_in_it_forms_no_second_group():
    def check(case):
        victim, _ = case
        results = run_ranks(stop_in_the_shrink, 5, *case, killed=[0])
        assert_shrunk(results, [0, victim], completed=0)
        assert isinstance(results[victim], lpcoll.PeerError)

    side_by_side(check, [(1, ELECTED), (2, ELECTED), (1, CONNECTING)])


def test_a_death_at_any_moment():
    """Some survivors may need two shrinks where others need one, to the same end."""

    def check(_):
        victim, seconds = random.choice([1, 1, 2, 4]), random.uniform(0, 0.02)
        both = [([0, victim], 1)], [([0], 1), ([victim - 1], 0)]
        results = survivors_of(5, {victim: seconds}, hosts=list("abcde"))
        for rank, result in enumerate(results):
            assert result in [(rank, 3, shrinks) for shrinks in both], (victim, seconds)

    side_by_side(check, range(6))

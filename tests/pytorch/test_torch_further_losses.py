"""The elastic averager, when a second rank dies while the others shrink."""

import logging
import os
import random
import signal
import threading
import time

import pytest
from averaged_weights import OUTER, assert_all_have, diloco, model, outcome, train
from torch_ranks import run_forked

from lpcoll import Communicator
from lpcoll.torch import Averager


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_the_next_shrink(moment):
    """At these words in the log, or after so many seconds."""
    shrink = Communicator.shrink

    def fatal_shrink(comm):
        if isinstance(moment, str):
            handler = logging.Handler()
            handler.emit = lambda record: moment in record.getMessage() and die()
            logging.getLogger("lpcoll").addHandler(handler)
        else:
            threading.Timer(moment, die).start()
        shrink(comm)
        time.sleep(30)

    Communicator.shrink = fatal_shrink


def lose_two(store, rank, size, where, moment):
    """Rank 0 dies in round 1, before or after its all-reduce. Rank 1 follows."""
    logging.getLogger("lpcoll").setLevel(logging.INFO)
    weights = model()
    comm = Communicator.from_store(store, rank, size, timeout=30)
    averager = Averager(weights, "exact", outer_optimizer=OUTER, communicator=comm, elastic=True)
    if rank == 1:
        die_in_the_next_shrink(moment)

    def fatal_barrier(comm):
        Communicator.barrier = barrier
        store.barrier("reduced", rank, size)
        return barrier(comm) if rank else die()

    for turn in range(3):
        train(weights, rank, turn)
        if turn == 1 and where == "barrier":
            barrier, Communicator.barrier = Communicator.barrier, fatal_barrier
        elif turn == 1 and rank == 0:
            die()
        averager.average()
    assert (averager.rounds, averager.communicator.size) == (3, size - 2)
    return outcome(weights, averager)


@pytest.mark.torch_slow
@pytest.mark.parametrize(
    ("where", "moment"),
    [("training", "becomes rank"), ("barrier", "announces these"), ("barrier", None)],
)
def test_the_survivors_keep_or_repeat_the_round_alike(where, moment):
    moment = moment or random.uniform(0, 0.02)
    outcomes = run_forked(lose_two, 5, where, moment, killed=[0, 1])
    second_round = range(5) if where == "barrier" else [2, 3, 4]
    assert_all_have(outcomes[2:], diloco([range(5), second_round, [2, 3, 4]]))

"""Disagreement and recovery, over real verbs."""

import os
import signal

import numpy as np
import pytest
from guest import only_in_the_guest, run

import lpcoll

pytestmark = only_in_the_guest


def test_ranks_that_disagree_say_how():
    def body(me):
        comm = me.connect("verbs")
        with pytest.raises(lpcoll.MismatchError, match="rank 2 has 0") as caught:
            comm.allreduce(np.ones(0 if me.rank == 2 else 50_000, np.float32))
        me.meet()
        return caught.value.rank

    assert run(body, "abc")[:2] == [2, 2]


def test_survivors_shrink_and_go_on_over_verbs():
    def body(me):
        comm = me.connect("verbs")
        comm.barrier()
        me.meet()
        if me.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(lpcoll.PeerError):
            comm.allreduce(np.ones(1 << 18, np.float32))
        with comm.shrink() as smaller:
            assert (smaller.allreduce(np.ones(1 << 18, np.float32)) == 2).all()
            return smaller.lost_ranks, smaller.completed, smaller.stats().transport

    assert run(body, "abc") == [None, ([0], 1, "verbs"), ([0], 1, "verbs")]

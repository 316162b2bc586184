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
        me.barrier()
        return caught.value.rank

    assert run(body, "abc")[:2] == [2, 2]


def test_survivors_shrink_and_go_on_over_verbs():
    def body(me):
        comm = me.connect("verbs")
        comm.barrier()
        me.barrier()
        if me.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(lpcoll.PeerError):
            comm.allreduce(np.ones(1 << 18, np.float32))
        with comm.shrink() as smaller:
            assert (smaller.allreduce(np.ones(1 << 18, np.float32)) == 2).all()
            return smaller.lost_ranks, smaller.completed, smaller.stats().transport

    assert run(body, "abc") == [None, ([0], 1, "verbs"), ([0], 1, "verbs")]


def test_messages_go_round_a_ring_over_verbs():
    def body(me):
        comm = me.connect("verbs")
        for count in (1, 1 << 18):
            sent = comm.isend(np.arange(count, dtype=np.int32) + me.rank, (me.rank + 1) % 3)
            received = np.empty(count, np.int32)
            assert comm.recv(received) == (me.rank - 1) % 3
            assert np.array_equal(received, np.arange(count) + (me.rank - 1) % 3)
            assert sent.stats().transport == "verbs"
        me.barrier()

    run(body, "abc")


def test_a_rank_that_never_makes_the_call_is_named():
    def body(me):
        comm = me.connect("verbs", timeout=10)
        if me.rank > 0:
            with pytest.raises(lpcoll.TimeoutError, match="has not made this call") as caught:
                comm.allreduce(np.ones(1 << 18, np.float32))
            assert caught.value.rank == 0
        me.barrier()

    run(body, "abc")


def test_ctrl_c_ends_a_wait():
    def body(me):
        comm = me.connect("verbs")
        if me.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(2)
            with pytest.raises(KeyboardInterrupt):
                comm.barrier()
            me.set("interrupted", b"")
        else:
            me.get("interrupted")
            with pytest.raises(lpcoll.PeerError, match="interrupted"):
                comm.recv(np.ones(1), 0)
        me.barrier()

    run(body, "ab")

"""Large exact calls go from the caller's array, which is pinned for no longer than the call."""

import mmap
import os
import re
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from guest import only_in_the_guest, run
from oracle import ALGORITHMS

import lpcoll

pytestmark = only_in_the_guest

COUNT = 1 << 21
BYTES = 4 * COUNT


def pinned_bytes():
    return 1024 * int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def ramp():
    return np.arange(COUNT, dtype=np.float32)


@pytest.mark.parametrize("threads", [1, 2])
def test_results_are_right_and_nothing_stays_pinned(threads):
    def body(me):
        with me.connect("verbs", threads=threads) as comm:
            before = pinned_bytes()
            for algorithm in ALGORITHMS:
                assert (comm.allreduce(ramp(), algorithm=algorithm) == 3 * ramp()).all()
            assert (comm.allreduce(ramp(), out=np.empty_like(ramp())) == 3 * ramp()).all()
            assert (comm.broadcast(ramp() + me.rank, 1) == ramp() + 1).all()
            return pinned_bytes() - before

    assert run(body, "abc") == [0, 0, 0]


def test_the_card_reads_the_array_itself():
    """The receiver is late, so the first frames wait for slots. A copy would be out of date."""

    def body(me):
        with me.connect("verbs") as comm:
            x = np.zeros(COUNT, np.float32)
            if me.rank == 0:
                before = pinned_bytes()
                request = comm.ibroadcast(x, 0)
                while pinned_bytes() - before < BYTES:
                    time.sleep(0.05)
                time.sleep(2)
                x[:] = 1
                me.set("changed", b"")
                request.wait()
            else:
                me.get("changed")
                comm.broadcast(x, 0)
            return x[x == 0].nbytes

    # A frame goes unasked into each of the receiver's eight cells. Copies would also fill the
    # sender's pool, which takes five or more.
    assert run(body, "ab")[1] <= 8 * 128 * 1024


def test_too_little_locked_memory_means_a_copy():
    def body(me):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (BYTES // 2, BYTES // 2))
        os.setuid(60001 + me.rank)
        with me.connect("verbs") as comm:
            assert (comm.allreduce(ramp()) == 2 * ramp()).all()

    run(body, "ab")


def test_an_address_that_gets_other_pages_sends_the_new_ones():
    def body(me):
        memory = mmap.mmap(-1, BYTES, flags=mmap.MAP_PRIVATE)
        x = np.frombuffer(memory, np.float32)
        with me.connect("verbs") as comm:
            for value in (1, 2):
                memory.madvise(mmap.MADV_DONTNEED)
                x[:] = value
                assert (comm.allreduce(x) == 2 * value).all()

    run(body, "ab")


def test_a_failed_call_unpins_its_array():
    def body(me):
        comm = me.connect("verbs")
        if me.rank == 1:
            me.get("pinned")
            os.kill(os.getpid(), signal.SIGKILL)
        before = pinned_bytes()
        request = comm.iallreduce(ramp())
        while pinned_bytes() - before < BYTES:
            time.sleep(0.05)
        me.set("pinned", b"")
        with pytest.raises(lpcoll.PeerError):
            request.wait()
        return pinned_bytes() <= before

    assert run(body, "ab") == [True, None]

"""An adapter's close gives up only on calls that have stood still for a while since it began."""

import time

import numpy as np
from harness import run_ranks
from harness.logs import collect_logs

import lpcoll
from lpcoll import _drain

STALL_SECONDS = 1.0


def drain_a_sum(store, rank, size, count, delay):
    _drain._STALL_SECONDS = STALL_SECONDS
    comm = lpcoll.Communicator.from_store(store, rank, size)
    warnings, x = collect_logs(), np.ones(count, np.float32)
    if rank == 0:
        request = comm.iallreduce(x)
        time.sleep(delay)
        store.set("closing", b"")
        began = time.monotonic()
        _drain.drain_and_close(comm._handle, "a test")
        assert request.test()
    else:
        store.get("closing")
        time.sleep(STALL_SECONDS / 5)
        began = time.monotonic()
        comm.allreduce(x)
    assert np.all(x == 2)
    assert not any("abandoned" in each for each in warnings)
    return time.monotonic() - began


def test_a_stall_from_before_the_close_does_not_count():
    run_ranks(drain_a_sum, 2, 10, 1.1 * STALL_SECONDS)


def test_a_call_that_moves_may_take_longer(lab):
    hosts = lab.lan(2)
    for host in hosts:
        host.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 32kb limit 16mb")
    seconds, _ = run_ranks(drain_a_sum, 2, 7_000_000, 0, hosts=hosts)
    assert seconds > 2 * STALL_SECONDS  # or else this test shows nothing

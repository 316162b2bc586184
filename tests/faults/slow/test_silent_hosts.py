"""Hosts from which no packet comes: for want of power, or in an outage."""

import logging
import os
import signal
import subprocess
import threading
import time

from fault_tools import (
    ERROR_WITHIN,
    assert_works,
    die,
    failure_of,
    join,
    noted_time,
    ones,
    record_log,
    side_by_side,
)
from harness import require_nftables, run_ranks
from network_faults import cut, mend
from shrink_scenarios import SHRINK_TIMEOUT, assert_shrunk, shrink

import lpcoll

PEER_TIMEOUT = 4.0


def await_record(log, words):
    while not any(words in record.getMessage() for record in log):
        time.sleep(0.05)


def be_warned(store, rank, size, activity):
    log = record_log()
    comm = join(store, rank, size, "tcp", keepalive=1 if activity == "idle" else None)
    cut()
    began = time.monotonic()
    store.barrier("cut", rank, size)
    request = None
    if activity == "allreduce":
        request = comm.iallreduce(ones())
    elif activity == "first message":
        request = (comm.isend if rank else comm.irecv)(ones(), 1 - rank)
    await_record(log, f"no packet from rank {1 - rank} on host{2 - rank}")
    assert 15 < time.monotonic() - began < 30
    store.barrier("warned", rank, size)
    mend()
    await_record(log, f"hears from rank {1 - rank} on host{2 - rank} again")
    if request:
        request.wait()
    assert_works(comm)
    assert len(log) == 2


def close_when_warned(store, rank, size, drop):
    """As a garbage collector may, which runs on whichever thread logs."""
    comms, closed = [join(store, rank, size, "tcp")], threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: (comms.clear() if drop else comms[0].close(), closed.set())
    logging.getLogger("lpcoll").addHandler(handler)
    threads = len(os.listdir("/proc/self/task"))
    cut()
    closed.wait()
    while len(os.listdir("/proc/self/task")) > threads - 2:
        time.sleep(0.05)


def test_by_default_a_warning_names_the_host_and_the_job_goes_on(lab):
    require_nftables()
    cases = [(be_warned, activity) for activity in ("idle", "allreduce", "first message")]
    cases += [(close_when_warned, drop) for drop in (False, True)]
    side_by_side(lambda case: run_ranks(case[0], 2, case[1], hosts=lab.lan(2), timeout=90), cases)


def lose_power(store, rank, size, call):
    comm = join(store, rank, size, "tcp")
    if rank == 3:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        die(store)
    died = noted_time(store, "died")
    error, _, ended = (
        failure_of(comm.barrier) if call == "barrier" else failure_of(comm.recv, ones())
    )
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank == 3
    assert "lost rank 3 on host4" in str(error)
    assert PEER_TIMEOUT < ended - died < PEER_TIMEOUT + ERROR_WITHIN
    return shrink(comm, timeout=SHRINK_TIMEOUT)


def test_the_peer_timeout_makes_it_an_error(lab):
    def check(call):
        env = {"LPCOLL_PEER_TIMEOUT": f"{PEER_TIMEOUT} s"}
        results = run_ranks(lose_power, 6, call, hosts=lab.lan(6), env=env, killed=[3])
        assert_shrunk(results, [3], completed=0)

    side_by_side(check, ["barrier", "recv"])


def stay_within_it(store, rank, size, how):
    store.set(f"pid {rank}", str(os.getpid()))
    comm = join(store, rank, size, "tcp", peer_timeout=PEER_TIMEOUT)
    if rank == 1 and how == "stopped":
        die(store, signal.SIGSTOP)
    elif rank == 0:
        if how == "cut off":
            cut()
        request = comm.ibarrier()
        time.sleep(3 * PEER_TIMEOUT if how == "stopped" else PEER_TIMEOUT - 0.5)
        mend()
        os.kill(int(store.get("pid 1")), signal.SIGCONT)
    if rank == 1:
        request = comm.ibarrier()
    request.wait()
    if rank == 1:
        time.sleep(2)  # a loss would end a call that stalls
    assert_works(comm)


def test_a_stopped_rank_or_a_shorter_outage_is_still_none(lab):
    require_nftables()
    side_by_side(
        lambda how: run_ranks(stay_within_it, 2, how, hosts=lab.lan(2)), ["stopped", "cut off"]
    )

"""Connections that are reset while both ends live."""

import os
import signal
import time

import pytest
from fault_tools import (
    ERROR_WITHIN,
    TRANSPORTS,
    assert_works,
    die,
    failure_of,
    join,
    noted_time,
    ones,
    side_by_side,
)
from harness import require_nftables, run_ranks
from network_faults import REJECT, connections, cut, filter_input, mend, reset
from shrink_scenarios import assert_shrunk, shrink

import lpcoll

LATE = 3.5  # longer than a rank takes to be given up


def await_control_link(host, old):
    while not [each for each in connections(host) if each.is_control and each.ports not in old]:
        time.sleep(0.01)


def lose_control_links(store, rank, size, resetter):
    comm = join(store, rank, size, "tcp", timeout=30)
    for _ in range(3):
        if rank == resetter:
            await_control_link(1 - rank, reset(1 - rank, control=True))
        assert_works(comm)
    if rank == 1:
        time.sleep(LATE)
    assert_works(comm)
    # Only the control links can tell of this: with different roots, both ranks only receive.
    return failure_of(comm.broadcast, ones(), root=1 - rank).error


def test_a_control_link_comes_back(lab):
    def check(resetter):
        for error in run_ranks(lose_control_links, 2, resetter, hosts=lab.lan(2)):
            assert isinstance(error, lpcoll.MismatchError)

    side_by_side(check, [0, 1])


def reset_in_an_outage(store, rank, size):
    comm = join(store, rank, size, "tcp", timeout=30)
    cut()
    store.barrier("cut", rank, size)
    if rank == 0:
        reset(1, control=True)
    request = comm.iallreduce(ones())
    time.sleep(LATE)
    mend()
    assert (request.wait() == size).all()
    store.barrier("reduced", rank, size)
    if rank == 1:
        die(store)
    return failure_of(comm.barrier), noted_time(store, "died")


def test_it_does_so_after_an_outage_too(lab):
    require_nftables()
    (failure, died), _ = run_ranks(reset_in_an_outage, 2, hosts=lab.lan(2), killed=[1])
    assert failure.error.rank == 1
    assert failure.ended - died < ERROR_WITHIN


def assert_reset(error):
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank in (0, 1)
    assert "between ranks 0 and 1 was reset" in str(error)


def lose_a_payload_link(store, rank, size, call):
    comm = join(store, rank, size, "tcp", timeout=30)
    if rank == 0:
        comm.send(ones(), 1)
    if rank == 1:
        comm.recv(ones(), 0)
    store.barrier("connected", rank, size)
    if rank == 0:
        reset(1, control=False)
    store.barrier("reset", rank, size)
    if call == "allreduce" or rank == 2:
        failure = failure_of(comm.allreduce, ones(), algorithm="direct")
    else:
        failure = failure_of(comm.recv, ones(), 1 - rank if call == "recv" else None)
    assert_reset(failure.error)
    assert failure.ended - failure.began < ERROR_WITHIN
    return shrink(comm)


def test_a_payload_link_says_so_and_a_shrink_keeps_all_ranks(lab):
    def check(call):
        assert_shrunk(run_ranks(lose_a_payload_link, 3, call, hosts=lab.lan(3)), [], completed=0)

    side_by_side(check, ["allreduce", "recv", "recv from any rank"])


def lose_idle_sockets(store, rank, size):
    comm = join(store, rank, size, "shm", timeout=30)
    for turn in range(2):
        if rank == 0:
            time.sleep(turn * LATE)
            comm.send(ones(), 1)
        else:
            comm.recv(ones(), 0)
        assert_works(comm)
        if rank == turn == 0:
            reset(None, control=False)
    if rank == 0:
        return comm.close()
    return failure_of(comm.recv, ones(), 0)


def test_shared_memory_needs_its_sockets_no_more(lab):
    _, (error, began, ended) = run_ranks(lose_idle_sockets, 2, hosts=[lab.host("alone")] * 2)
    assert "rank 0 closed" in str(error)
    assert ended - began < ERROR_WITHIN


def meet_a_firewall(store, rank, size):
    comm = join(store, rank, size, "tcp", timeout=30)
    filter_input(REJECT)
    store.barrier("cut", rank, size)
    failure = failure_of(comm.barrier)
    store.barrier("failed", rank, size)
    return failure


@pytest.mark.parametrize("size", [2, 3])
def test_a_firewall_that_rejects_everything_has_killed_nobody(lab, size):
    require_nftables()
    for error, _, _ in run_ranks(meet_a_firewall, size, hosts=lab.lan(size)):
        assert isinstance(error, lpcoll.PeerError)
        assert "reset" in str(error)
        assert "died" not in str(error)


def be_stopped_and_then_killed(store, rank, size, transport):
    """With a ping left unread, its kernel resets the control link and does not close it."""
    comm = join(store, rank, size, transport, timeout=30)
    store.set(f"pid {rank}", str(os.getpid()))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    request = comm.ibarrier()
    time.sleep(2)
    os.kill(int(store.get("pid 1")), signal.SIGKILL)
    return failure_of(request.wait)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_reset_by_a_rank_that_died_is_still_a_loss(transport):
    (error, began, ended), _ = run_ranks(be_stopped_and_then_killed, 2, transport, killed=[1])
    assert isinstance(error, lpcoll.PeerError)
    assert "lost rank 1" in str(error)
    assert ended - began < ERROR_WITHIN

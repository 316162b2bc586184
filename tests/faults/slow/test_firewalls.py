"""Refusals that do not mean that a rank has ended, and an end that no refusal shows."""

import os
import signal
import time

import pytest
from fault_tools import (
    ERROR_WITHIN,
    assert_works,
    die,
    failure_of,
    join,
    ones,
    side_by_side,
)
from harness import require_nftables, run_ranks
from network_faults import (
    REJECT,
    connections,
    cut,
    filter_input,
    mend,
    refuse_connections,
    reset,
)

import lpcoll

THIRD_HELLO = "tcp flags & psh == psh ip length 80 numgen inc mod 1000 == 1 drop"


def assert_nobody_is_given_up(comm):
    """A loss would end a call that stalls, and a receive from any rank."""
    if comm.rank == 1:
        time.sleep(3)
        comm.send(ones(), 0)
        time.sleep(2)
    else:
        assert comm.recv(ones()) == 1
    assert_works(comm)


def assert_recovers(store, comm):
    store.barrier("mended", comm.rank, comm.size)
    time.sleep(1)
    assert_nobody_is_given_up(comm)


def join_and_idle(store, rank, size):
    comm = join(store, rank, size, "tcp")
    time.sleep(1)  # for delayed acknowledgements, which a firewall would answer with a reset
    return comm


def reject_while_idle(store, rank, size):
    comm = join_and_idle(store, rank, size)
    if rank == 1:
        filter_input(REJECT)
        time.sleep(10)
        mend()
    assert_recovers(store, comm)


def reset_then_reject(store, rank, size):
    comm = join_and_idle(store, rank, size)
    cut(table="first")
    store.barrier("cut", rank, size)
    reset(1 - rank, control=True)
    time.sleep(2)
    filter_input(REJECT)
    mend("first")
    time.sleep(5)
    mend()
    assert_recovers(store, comm)


def lose_the_new_connections_key(store, rank, size):
    """So the end of the connection that it replaces comes first."""
    if rank == 1:
        refuse_connections("reject with tcp reset")
    comm = join(store, rank, size, "tcp")
    cut(table="outage")
    time.sleep(10)
    if rank == 0:
        filter_input(THIRD_HELLO)
    store.barrier("waited", rank, size)
    mend("outage")
    time.sleep(3)
    assert_nobody_is_given_up(comm)


def stop_a_rank_that_refuses(store, rank, size):
    store.set(f"pid {rank}", str(os.getpid()))
    if rank == 1:
        refuse_connections("reject with tcp reset")
    comm = join(store, rank, size, "tcp")
    if rank == 1:
        die(store, signal.SIGSTOP)
        return comm.recv(ones())
    store.get("died")
    time.sleep(0.2)
    sent = comm.isend(ones(), 1)
    time.sleep(6)
    os.kill(int(store.get("pid 1")), signal.SIGCONT)
    return sent.wait()


def close_with_no_control_link(store, rank, size):
    comm = join(store, rank, size, "tcp")
    move = comm.recv if rank else comm.send
    move(ones(3), 1 - rank)
    store.barrier("connected", rank, size)
    cut()
    store.barrier("cut", rank, size)
    if rank == 0:
        reset(1, control=True)
        time.sleep(1)
        comm.send(ones(3), 1)
        comm.close()
    request = comm.irecv(ones(3), 0) if rank else None
    time.sleep(14 + rank)
    mend()
    return request and request.wait()


def lose_the_only_open_address(store, rank, size):
    filter_input(REJECT, interface="eth1", table="second")
    comm = join(store, rank, size, "tcp")
    cut(interface="eth0")
    store.barrier("cut", rank, size)
    request = (comm.irecv if rank else comm.isend)(ones(), 1 - rank)
    time.sleep(7)
    mend()
    request.wait()
    assert_works(comm)


HARMLESS = [
    reject_while_idle,
    reset_then_reject,
    lose_the_new_connections_key,
    stop_a_rank_that_refuses,
    close_with_no_control_link,
    lose_the_only_open_address,
]


@pytest.fixture(autouse=True)
def _firewalls():
    require_nftables()


def test_a_job_outlives_them(lab):
    def check(scenario):
        hosts = lab.lan(2)
        if scenario is lose_the_only_open_address:
            lab.cable("eth1", hosts[0], ["10.2.0.1/24"], hosts[1], ["10.2.0.2/24"])
        run_ranks(scenario, 2, hosts=hosts, timeout=90)

    side_by_side(check, HARMLESS)


def reject_beside_shared_memory(store, rank, size):
    comm = join(store, rank, size, "shm")
    (comm.recv if rank else comm.send)(ones(), 1 - rank)
    store.barrier("connected", rank, size)
    if rank == 0:
        reset(None, control=False)
        time.sleep(1)  # as in join_and_idle
        filter_input(REJECT, interface="lo")
        assert "takes no new ones" in str(comm._handle.wait_for_failure(20))
        time.sleep(2)
        mend()
        while comm._handle.wait_for_failure(0):
            time.sleep(0.05)
    assert_recovers(store, comm)


def test_a_rank_that_seemed_lost_comes_back(lab):
    run_ranks(reject_beside_shared_memory, 2, hosts=[lab.host("alone")] * 2, timeout=60)


def collect_from_behind_a_firewall(store, rank, size):
    """Ranks 3 and 5 are neighbours of each other, and not of rank 0."""
    if rank == 1:
        refuse_connections("reject with tcp reset")
    with join(store, rank, size, "tcp") as comm:
        if rank == 0:
            return sorted(comm.recv(ones()) for _ in range(2))
        if rank in (3, 5):
            time.sleep(6)
            comm.send(ones(), 0)
    return None


def test_a_receive_from_any_rank_waits_for_ranks_that_only_dial_out(lab):
    outside, inside = lab.lan(2)
    assert run_ranks(collect_from_behind_a_firewall, 8, hosts=[outside] + [inside] * 7)[0] == [3, 5]


def reboot(store, rank, size):
    comm = join(store, rank, size, "tcp", peer_timeout=8)
    if rank == 1:
        store.get("cut")
        for connection in connections():
            connection.reset()
        die(store)
    cut()
    store.set("cut", b"")
    time.sleep(5)
    mend()
    return comm._handle.wait_for_failure(30)


def test_a_host_that_is_back_without_its_rank_does_not_escape_the_peer_timeout(lab):
    assert run_ranks(reboot, 2, hosts=lab.lan(2), killed=[1])[0].rank == 1


def die_behind_a_firewall(store, rank, size):
    """Rank 1 is stopped, so rank 2's goodbye stays unread, and its end resets the control link."""
    store.set(f"pid {rank}", str(os.getpid()))
    comm = join(store, rank, size, "tcp")
    if rank == 1:
        refuse_connections("drop")
        die(store, signal.SIGSTOP)
    store.get("died")
    time.sleep(0.3)
    if rank == 2:
        return comm.close()
    time.sleep(1)
    os.kill(int(store.get("pid 1")), signal.SIGKILL)
    return failure_of(comm.recv, ones())


def test_a_dead_rank_is_named_though_dials_get_no_answer(lab):
    error, began, ended = run_ranks(die_behind_a_firewall, 3, hosts=lab.lan(3), killed=[1])[0]
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank == 1
    assert ended - began < ERROR_WITHIN

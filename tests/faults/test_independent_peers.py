"""Ranks that are stopped or cut off hold up no message between the others, and are named."""

import os
import signal
import subprocess
import time

import numpy as np
import pytest
from fault_tools import TRANSPORTS, failure_of, join, record_log
from harness import run_ranks
from messages import exchange, stop, talk_past_stopped_ranks, wait_for_all

import lpcoll

BACKLOG = 300  # 13 MB, more than the buffers of a socket take


def past_stopped_ranks(store, rank, size, transport, options):
    with join(store, rank, size, transport, timeout=30, **options) as comm:
        talk_past_stopped_ranks(comm, store, BACKLOG)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_messages_pass_more_stopped_ranks_than_there_are_buffers(transport):
    run_ranks(past_stopped_ranks, 9, transport, {})


def test_messages_pass_stopped_ranks_on_two_rails(lab):
    hosts = lab.host("first"), lab.host("second")
    for i in range(2):
        lab.cable(f"eth{i}", hosts[0], [f"10.{i}.0.1/24"], hosts[1], [f"10.{i}.0.2/24"])
    options = {"interface": "eth0,eth1", "rails": 2}
    run_ranks(past_stopped_ranks, 8, "tcp", options, hosts=[hosts[0], *[hosts[1]] * 7])


def edit_neighbours(peers, verb, *how):
    for peer in peers:
        command = ["ip", "neigh", verb, f"10.77.0.{peer + 1}", "dev", "eth0", *how]
        subprocess.run(command, check=True)


def past_ranks_that_are_cut_off(store, rank, size):
    peers = range(2, size) if rank == 0 else [0] * (rank > 1)
    x = np.arange(8192)
    with join(store, rank, size, "tcp", timeout=60) as comm:
        for peer in range(1, size) if rank == 0 else [0]:
            exchange(comm, peer)
        store.barrier("connected", rank, size)
        edit_neighbours(peers, "replace", "lladdr", "02:00:00:00:00:01")
        store.barrier("cut off", rank, size)
        sends = [comm.isend(x, peer) for peer in peers for _ in range(50)]
        if rank < 2:
            for count in (1, 8192, 300_000):
                exchange(comm, 1 - rank, count)
        if rank == 0:
            assert not any(last.test() for last in sends[49::50])
        store.barrier("talked", rank, size)
        edit_neighbours(peers, "del")
        received = np.zeros((50 * len(peers), x.size), x.dtype)
        wait_for_all([comm.irecv(row) for row in received] + sends)
        assert (received == x).all()
        comm.barrier()


def test_messages_pass_ranks_that_are_cut_off(lab):
    run_ranks(past_ranks_that_are_cut_off, 8, hosts=lab.lan(8))


def stuck_on_rank_two(store, rank, size, transport, stuck_in, others_talk):
    log = record_log()
    comm = join(store, rank, size, transport, timeout=3 if rank == 0 else 100)
    x = np.zeros(8192)
    large = np.zeros(100_000)
    store.set(f"pid{rank}", str(os.getpid()))
    if rank == 2:
        comm.isend(large, 0, tag=7)
        exchange(comm, 0)
        store.set("announced", b"")
        failure_of(comm.recv, x, 0, tag=8)
        return

    def talk():
        while True:
            exchange(comm, 1 - rank)
            time.sleep(0.01)

    if rank == 1:
        failure_of(talk)
        return
    listeners = [comm.irecv(x, source, tag=5) for source in (None, 1)]
    exchange(comm, 2)
    store.get("announced")
    stop(int(store.get("pid2")))
    if stuck_in == "send":
        stuck = [comm.isend(x, 2, tag=7) for _ in range(BACKLOG)][-1]
    else:
        stuck = comm.irecv(large, 2, tag=7)
    error = failure_of(talk if others_talk else stuck.wait).error
    os.kill(int(store.get("pid2")), signal.SIGCONT)
    assert isinstance(error, lpcoll.TimeoutError)
    assert error.rank == 2
    assert f"in a {stuck_in} with tag 7 for rank 2" in str(error)
    assert failure_of(listeners[0].wait).error.rank == 2
    (warning,) = [record.getMessage() for record in log]
    assert f"in a {stuck_in} with tag 7 for rank 2; the timeout is 3 s" in warning


@pytest.mark.parametrize(
    ("transport", "stuck_in", "others_talk"),
    [("tcp", "send", True), ("shm", "send", False), ("shm", "recv", True), ("tcp", "recv", False)],
)
def test_a_stuck_message_times_out_and_names_its_peer(transport, stuck_in, others_talk):
    run_ranks(stuck_on_rank_two, 3, transport, stuck_in, others_talk)

"""Very many messages: all arrive, in bounded memory, and a failure ends them all."""

import numpy as np
import pytest
from fault_tools import TRANSPORTS, join, memory_bytes
from harness import run_ranks
from messages import LEAST_BOUND, exchange, random_traffic, wait_for_all

import lpcoll

MANY = 100_000


def flood(store, rank, size, transport, tag_count):
    with join(store, rank, size, transport) as comm:
        random_traffic(comm, seed=1, messages=MANY, tag_count=tag_count, counts=[1])


@pytest.mark.parametrize(
    ("transport", "tag_count", "env"),
    [("shm", 1, {}), ("tcp", MANY, {}), ("tcp", 1, LEAST_BOUND), ("shm", MANY, LEAST_BOUND)],
)
def test_a_flood_arrives_in_order(transport, tag_count, env):
    run_ranks(flood, 2, transport, tag_count, env=env)


def flood_a_late_receiver(store, rank, size, transport, count, messages):
    x = np.ones(count)
    with join(store, rank, size, transport) as comm:
        exchange(comm, 1 - rank, 500_000)  # which touches the transport's buffers
        before = memory_bytes("VmRSS")
        store.barrier("measured", rank, size)
        sends = [comm.isend(x, 1, tag) for tag in range(messages * (rank == 0))]
        exchange(comm, 1 - rank)  # it follows all the others
        growth = memory_bytes("VmRSS") - before
        for tag in range(messages * rank):
            comm.recv(x, 0, tag)
        wait_for_all(sends)
    return growth


@pytest.mark.parametrize(
    ("transport", "count", "messages"),
    [("shm", 1, MANY), ("tcp", 8192, 2000), ("shm", 8193, MANY)],
    ids=["tiny", "eager", "rendezvous"],
)
def test_early_messages_stay_within_the_bound(transport, count, messages):
    env = {"LPCOLL_EARLY_MIB": "4"}
    growth = run_ranks(flood_a_late_receiver, 2, transport, count, messages, env=env)[1]
    assert growth < 5 * 2**20


def abort_a_flood(store, rank, size, transport):
    comm = join(store, rank, size, transport)
    x, peer = np.ones(8193), 1 - rank
    requests = [comm.isend(x, peer, tag) for tag in range(MANY // 2)]
    requests += [comm.irecv(x, peer if tag % 2 else None, MANY + tag) for tag in range(MANY // 2)]
    exchange(comm, peer)
    store.barrier("posted", rank, size)
    if rank == 0:
        comm.abort()
    for request in requests:
        with pytest.raises(lpcoll.Error, match="aborted"):
            request.wait()
    comm.close()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_failure_ends_every_pending_request(transport):
    run_ranks(abort_a_flood, 2, transport, env={"LPCOLL_EARLY_MIB": "4"})


def send_and_close(store, rank, size, messages):
    arrays = [np.full(4096, number if rank == 0 else -1) for number in range(messages)]
    with join(store, rank, size, "tcp") as comm:
        exchange(comm, 1 - rank)
        for x in arrays:
            comm.recv(x, 0) if rank else comm.send(x, 1)
    assert all((x == number).all() for number, x in enumerate(arrays))


@pytest.mark.parametrize("env", [{}, LEAST_BOUND], ids=["default bound", "least bound"])
def test_sends_that_are_still_in_the_socket_outlive_their_sender(lab, env):
    """Any frame to the closed socket, such as one with credit, would make it drop them."""
    hosts = lab.lan(2)
    hosts[0].run("tc qdisc add dev eth0 root tbf rate 20mbit burst 16k limit 4m")
    run_ranks(send_and_close, 2, 45, hosts=hosts, env=env)

"""Sends and receives, on real processes."""

import os
import signal
import time

import numpy as np
import pytest
from harness import run_ranks
from messages import exchange

import lpcoll

transports = pytest.mark.parametrize("transport", ["tcp", "shm"])


def join(store, rank, size, transport, **options):
    return lpcoll.Communicator.from_store(store, rank, size, transport=transport, **options)


def message(source, target, count):
    return np.random.default_rng([source, target, count]).integers(2**31, size=count)


def everyone_to_everyone(store, rank, size, transport):
    comm = join(store, rank, size, transport)
    peers = [peer for peer in range(size) if peer != rank]
    counts = (0, 1, 8192, 8193, 500_000)
    sends = [comm.isend(message(rank, peer, n), peer, tag=n) for n in counts for peer in peers]
    assert comm.allreduce(np.ones(200_000)).min() == size  # while no send is matched
    for count in reversed(counts):
        for peer in peers:
            x = np.zeros((count, 2), np.int64)[:, 0]
            assert comm.recv(x, peer, tag=count) == peer
            assert np.array_equal(x, message(peer, rank, count))
    assert {request.stats().transport for request in sends} == {transport}


@transports
def test_tags_match_in_any_order_and_apart_from_collectives(transport):
    run_ranks(everyone_to_everyone, 4, transport)


def to_rank_zero(store, rank, size, transport):
    with join(store, rank, size, transport) as comm:
        if rank > 0:
            for number in range(200):
                comm.send(np.array([rank, number]), 0)
            comm.close()
            store.set(f"left{rank}", b"")
            return
        store.get("left1")
        received = {peer: [] for peer in range(1, size)}
        for _ in range(200 * (size - 1)):
            x = np.empty(2, int)
            sender = comm.recv(x)
            assert sender == x[0]
            received[sender].append(x[1])
        assert all(numbers == list(range(200)) for numbers in received.values())


@transports
def test_messages_keep_their_order_and_outlive_their_sender(transport):
    run_ranks(to_rank_zero, 3, transport)


def after_a_third_has_left(store, rank, size):
    with join(store, rank, size, "auto") as comm:
        if rank == 2:
            comm.close()
        store.barrier("left", rank, size)
        if rank == 0:
            comm.send(message(0, 1, 100_000), 1)
        if rank == 1:
            x = np.empty(100_000, np.int64)
            comm.recv(x, 0)
            assert np.array_equal(x, message(0, 1, 100_000))


def test_two_ranks_talk_after_a_third_has_left():
    run_ranks(after_a_third_has_left, 3)


def wrong_size(store, rank, size):
    comm = join(store, rank, size, "auto")
    x = np.ones(100_000 + rank)
    with pytest.raises(
        lpcoll.MismatchError, match=r"sends 100000 float64.*expects 100001"
    ) as caught:
        comm.recv(x, 0) if rank else comm.send(2 * x, 1)
    assert (x == 1).all()
    return caught.value.rank


def test_a_receive_of_another_size_is_a_mismatch():
    assert run_ranks(wrong_size, 2) == [1, 0]


def sender_ends(store, rank, size, transport, how):
    comm = join(store, rank, size, transport)
    x = np.ones(1)
    comm.send(x, 0) if rank else comm.recv(x, 1)
    if rank == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else comm.close()
    with pytest.raises(lpcoll.PeerError) as caught:
        comm.recv(x, 1)
    return caught.value.rank


@transports
@pytest.mark.parametrize("how", ["dies", "closes"])
def test_a_receive_from_a_rank_that_is_gone(transport, how):
    assert run_ranks(sender_ends, 2, transport, how, killed=[1])[0] == 1


def talks_past_a_death(store, rank, size):
    comm = join(store, rank, size, "auto")
    store.barrier("joined", rank, size)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)

    def exchange():
        for _ in range(1000):
            comm.send(np.ones(1), 1 - rank)
            comm.recv(np.ones(1), 1 - rank)
            time.sleep(0.02)

    with pytest.raises(lpcoll.PeerError) as caught:
        exchange()
    return caught.value.rank


def test_survivors_that_only_exchange_messages_learn_of_a_death():
    assert run_ranks(talks_past_a_death, 3, killed=[2]) == [2, 2, None]


def nobody_sends(store, rank, size):
    comm = join(store, rank, size, "auto", timeout=3)
    if rank == 0:
        with pytest.raises(lpcoll.TimeoutError, match="recv with tag 5 for any rank"):
            comm.recv(np.ones(1), tag=5)
    store.barrier("done", rank, size)


def test_a_receive_has_a_deadline():
    run_ranks(nobody_sends, 2)


def listens_throughout(store, rank, size):
    comm = join(store, rank, size, "auto", timeout=3)
    listener = comm.irecv(np.ones(1), 1) if rank == 0 else None
    until = time.monotonic() + 4
    while comm.allreduce(time.monotonic() < until, op="max"):
        time.sleep(0.05)
    return listener.wait() if listener else comm.send(np.ones(1), 0)


def test_a_receive_may_wait_for_as_long_as_collectives_go_on():
    assert run_ranks(listens_throughout, 2) == [1, None]


def aborts(store, rank, size):
    comm = join(store, rank, size, "auto")
    request = comm.irecv(np.ones(1))
    store.barrier("posted", rank, size)
    if rank == 0:
        comm.abort()
    with pytest.raises(lpcoll.Error, match="aborted") as caught:
        request.wait()
    return type(caught.value)


def test_abort_ends_pending_receives_everywhere():
    assert run_ranks(aborts, 2) == [lpcoll.Error, lpcoll.PeerError]


def receives_before_and_after(store, rank, size, transport):
    """A sender guesses from the latest receive whether the next is there already."""
    counts = [8193, 8194, 2**21 + 8064, 2**21 + 8065, 50_000, 8195, 50_001, 8196]
    with join(store, rank, size, transport) as comm:
        for number, receive_is_first in enumerate([*[True] * 4, False, True, False, False]):
            expected = message(0, number, counts[number])
            x = np.zeros_like(expected) if rank else expected
            for turn in (1, 0) if receive_is_first else (0, 1):
                if rank == turn:
                    request = comm.irecv(x, 0) if rank else comm.isend(x, 1)
                if turn == receive_is_first:
                    exchange(comm, 1 - rank)  # nothing else is pending when the answer comes
            assert request.stats().bytes_sent == (0 if rank else x.nbytes)
            assert np.array_equal(x, expected)


@pytest.mark.parametrize(("transport", "cma"), [("tcp", "0"), ("shm", "0"), ("shm", "1")])
def test_a_large_message_arrives_whether_its_receive_is_first_or_not(transport, cma):
    run_ranks(receives_before_and_after, 2, transport, env={"LPCOLL_SHM_CMA": cma})


FRAME, AHEAD = 128 * 1024, 16 * 2**20


def large_exchanges(store, rank, size, transport):
    """The sizes lie around those of a frame, and of what may be read ahead with it."""
    sizes = [FRAME - 1, FRAME, FRAME + 1, 3 * FRAME + 9000, FRAME + AHEAD, FRAME + AHEAD + 1]
    pattern = np.random.default_rng(0).integers(1, 256, sizes[-1] + 16, np.uint8)
    peer = 1 - rank
    with join(store, rank, size, transport) as comm:
        padded = [np.zeros(n + 2, np.uint8) for n in sizes]
        requests = [comm.irecv(x[1:-1], peer, tag) for tag, x in enumerate(padded)]
        for tag, n in enumerate(sizes):
            requests.append(comm.isend(pattern[2 * tag + rank :][:n], peer, tag))
        for request in requests:
            request.wait()
    for tag, x in enumerate(padded):
        assert x[0] == x[-1] == 0
        assert np.array_equal(x[1:-1], pattern[2 * tag + peer :][: x.size - 2])


@pytest.mark.parametrize(("transport", "cma"), [("tcp", "0"), ("shm", "1"), ("shm", "auto")])
def test_large_messages_arrive_in_place_side_by_side(transport, cma):
    run_ranks(large_exchanges, 2, transport, env={"LPCOLL_SHM_CMA": cma})

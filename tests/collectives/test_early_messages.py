"""The order of matching, and the bound on messages that come before their receives."""

import numpy as np
import pytest
from harness import run_ranks
from messages import (
    EAGER_BYTES,
    ENVELOPE_BYTES,
    LEAST_BOUND,
    exchange,
    random_traffic,
    wait_for_all,
)

import lpcoll

transports = pytest.mark.parametrize("transport", ["tcp", "shm"])
bounds = pytest.mark.parametrize("env", [{}, LEAST_BOUND], ids=["default bound", "least bound"])


def join(store, rank, size, transport="auto"):
    return lpcoll.Communicator.from_store(store, rank, size, transport=transport, timeout=60)


def in_random_order(store, rank, size, transport):
    with join(store, rank, size, transport) as comm:
        for tag_count in (1, 7, 500):
            random_traffic(comm, seed=tag_count, messages=300, tag_count=tag_count)
            comm.barrier()


@transports
@bounds
def test_each_sender_and_tag_keeps_its_order(transport, env):
    run_ranks(in_random_order, 3, transport, env=env)


def named_and_any(store, rank, size):
    sources = [None, 0, 0, None, None, 0]
    with join(store, rank, size) as comm:
        if rank == 0:  # they take all of the least share
            filling = [comm.isend(np.zeros(0), 1, tag=9) for _ in range(1100)]
        for posted_first in (True, False):
            arrays = [np.full(1, number if rank == 0 else -1) for number in range(len(sources))]
            if (rank == 1) != posted_first:
                exchange(comm, 1 - rank)
            requests = [
                comm.irecv(x, source) if rank else comm.isend(x, 1)
                for x, source in zip(arrays, sources, strict=True)
            ]
            if (rank == 1) == posted_first:
                exchange(comm, 1 - rank)
            wait_for_all(requests)
            assert [x[0] for x in arrays] == list(range(len(sources)))
        wait_for_all([comm.irecv(np.zeros(0), 0, tag=9) for _ in range(1100)] if rank else filling)


@bounds
def test_the_oldest_receive_wins_whether_named_or_not(env):
    run_ranks(named_and_any, 2, env=env)


def in_reverse(store, rank, size, transport):
    with join(store, rank, size, transport) as comm:
        for count, messages in ((1, 3000), (8192, 100), (8193, 1500)):
            values = np.arange(count + messages)
            tags = range(messages)
            if rank == 0:
                wait_for_all([comm.isend(values[tag : tag + count], 1, tag) for tag in tags])
                continue
            x = np.empty(count, np.int64)
            for tag in reversed(tags):
                comm.recv(x, None if tag % 2 else 0, tag)
                assert np.array_equal(x, values[tag : tag + count])


@transports
def test_receives_in_reverse_order_complete_far_beyond_the_bound(transport):
    run_ranks(in_reverse, 2, transport, env=LEAST_BOUND)


def wait_for_the_last(store, rank, size, transport):
    with join(store, rank, size, transport) as comm:
        x, tags = np.zeros(1000), [number % 5 for number in range(200)] + list(range(5, 200))
        if rank == 0:
            sends = [comm.isend(x, 1, tag) for tag in tags]
            sends[-1].wait()
            assert all(request.test() for request in sends)
            comm.close()
        store.barrier("sent", rank, size)
        for tag in tags * rank:
            comm.recv(x, 0, tag)


@transports
def test_small_sends_within_the_bound_finish_in_order(transport):
    run_ranks(wait_for_the_last, 2, transport)


def fill_shares(store, rank, size, share):
    fit = share // (EAGER_BYTES + ENVELOPE_BYTES)
    x = np.zeros(EAGER_BYTES, np.uint8)
    with join(store, rank, size) as comm:
        if rank == 0:
            exchange(comm, 1)
            store.get("2 has sent")
            comm.recv(x, 1)
            exchange(comm, 1)
            for sender, messages in ((1, 3 * fit - 1), (2, fit)):
                wait_for_all([comm.irecv(x, sender) for _ in range(messages)])
        if rank == 1:
            sends = [comm.isend(x, 0) for _ in range(3 * fit)]
            sends[fit - 1].wait()
            exchange(comm, 0)
            assert not sends[fit].test()
            store.set("1 has flooded", b"")
            sends[fit].wait()  # with room, but still without its receive
            assert not sends[fit + 1].test()
            exchange(comm, 0)
            wait_for_all(sends)
        if rank == 2:
            store.get("1 has flooded")
            for _ in range(fit):
                comm.send(x, 0)
            store.set("2 has sent", b"")


@pytest.mark.parametrize(("mebibytes", "share"), [("0", 2**18), ("3", 3 * 2**19), ("", 2**26)])
def test_each_sender_fills_its_own_share_and_then_waits(mebibytes, share):
    # It is the receiver's setting that counts.
    env = [{"LPCOLL_EARLY_MIB": setting} for setting in (mebibytes, "1000", "0")]
    run_ranks(fill_shares, 3, share, env=env)


def mismatched_beyond_the_bound(store, rank, size):
    comm = join(store, rank, size)
    x = np.zeros(EAGER_BYTES, np.uint8)
    sends = [comm.isend(x, 1, tag) for tag in range(10 * (rank == 0))]
    with pytest.raises(lpcoll.MismatchError, match=r"tag 9: rank 0 sends 65536 uint8"):
        comm.recv(x[1:], 0, tag=9) if rank else sends[9].wait()


def test_a_message_that_waits_at_its_sender_can_be_a_mismatch():
    run_ranks(mismatched_beyond_the_bound, 2, env=LEAST_BOUND)


def test_a_malformed_bound_is_refused():
    with pytest.raises(ValueError, match="LPCOLL_EARLY_MIB is '1G'; it must be a number"):
        run_ranks(join, 2, env={"LPCOLL_EARLY_MIB": "1G"})

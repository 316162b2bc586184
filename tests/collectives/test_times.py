"""The times in `stats()`, and `peer_stats()`, beside delays that the test makes."""

import dataclasses
import pickle
import time

import numpy as np
import pytest
from harness import run_ranks
from oracle import gaussians

import lpcoll

DELAY = 0.2


def timed(comm, x, codec):
    began = time.monotonic()
    comm.allreduce(x, codec=codec)
    return time.monotonic() - began, comm.stats()


def scenes(store, rank, size):
    seen = {}
    x = gaussians(1, 2**20)[0]
    with lpcoll.Communicator.from_store(store, rank, size, algorithm="direct", threads=1) as comm:
        seen["fresh"] = comm.peer_stats()
        for codec in ("exact", "int8", "e4m3:scale=aps"):
            seen[codec] = timed(comm, x.copy(), codec)
        seen["peers"] = comm.stats(), comm.peer_stats()

        store.barrier("late", rank, size)
        if rank == 2:
            store.get("came 0"), store.get("came 1"), time.sleep(DELAY)
        request = comm.iallreduce(x[:8].copy())
        store.set(f"came {rank}", "")
        request.wait()
        seen["late"] = request.stats(), comm.peer_stats()

        if rank == 0:
            store.get("receiving"), time.sleep(DELAY)
            comm.send(x[:5000], 1)
        if rank == 1:
            request = comm.irecv(x[:5000], 0)
            store.set("receiving", "")
            request.wait()
            seen["message"] = request.stats()
        seen["last"] = comm.peer_stats()
    seen["closed"] = comm.peer_stats()
    return seen


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(scenes, 3)


@pytest.mark.parametrize("codec", ["exact", "int8", "e4m3:scale=aps"])
def test_the_parts_lie_within_the_call(ranks, codec):
    for elapsed, stats in (seen[codec] for seen in ranks):
        assert stats.wait_seconds + stats.codec_seconds < stats.seconds < elapsed
        assert (stats.codec_seconds > 0) == (codec != "exact")


def test_peers_add_up_to_the_totals(ranks):
    for rank, seen in enumerate(ranks):
        transports = ["none" if peer == rank else "shm" for peer in range(3)]
        assert seen["fresh"] == [lpcoll.PeerStats(name, 0, 0.0) for name in transports]
        stats, peers = seen["peers"]
        assert sum(peer.bytes_sent for peer in peers) == stats.total_bytes_sent
        waited = sum(seen[codec][1].wait_seconds for codec in ("exact", "int8", "e4m3:scale=aps"))
        assert sum(peer.wait_seconds for peer in peers) == pytest.approx(waited)
        assert seen["closed"] == seen["last"]


def test_the_wait_goes_to_the_late_rank(ranks):
    for seen in ranks[:2]:
        stats, peers = seen["late"]
        assert DELAY / 2 < stats.wait_seconds <= stats.seconds
        assert peers[2].wait_seconds - seen["peers"][1][2].wait_seconds > DELAY / 2


def test_messages_count_too(ranks):
    assert ranks[0]["last"][1].bytes_sent - ranks[0]["late"][1][1].bytes_sent == 20000
    message = ranks[1]["message"]
    assert DELAY / 2 < message.wait_seconds <= message.seconds
    waited = ranks[1]["last"][0].wait_seconds - ranks[1]["late"][1][0].wait_seconds
    assert waited == pytest.approx(message.wait_seconds)


def test_equal_calls_still_have_equal_stats():
    with lpcoll.Communicator() as comm:
        comm.allreduce(np.ones(4))
        stats = comm.stats()
    assert stats.seconds > 0
    assert stats == lpcoll.Stats(*dataclasses.astuple(stats)[:7])
    assert pickle.loads(pickle.dumps(stats)).seconds == stats.seconds

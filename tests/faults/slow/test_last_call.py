"""An outage covers the job's last call, and a rank that has done its part closes meanwhile."""

import threading
import time

import numpy as np
from fault_tools import ERROR_WITHIN, die, failure_of, join, ones, side_by_side
from harness import require_nftables, run_ranks
from network_faults import cut, mend

import lpcoll


def broadcast(comm):
    x = np.full(100, comm.rank + 1.0)
    if comm.size > 2 and comm.rank in (
        1,
        2,
    ):  # so others still wait after the outage
        time.sleep(12)
    comm.broadcast(x)
    assert (x == 1).all()


def send_to_all(comm, source):
    if comm.rank == 0:
        for peer in range(1, comm.size):
            comm.send(ones(100), peer)
    else:
        assert comm.recv(x := ones(100) * 0, source) == 0
        assert (x == 1).all()


CALLS = {
    "broadcast": broadcast,
    "recv": lambda comm: send_to_all(comm, 0),
    "recv from any rank": lambda comm: send_to_all(comm, None),
}


def begin_an_outage(store, rank, size, seconds):
    """Only what rank 0 sends is lost. So it can finish, and pings reach its closed sockets."""
    cut(0)
    store.barrier("cut", rank, size)
    mending = threading.Timer(seconds, mend)
    mending.start()
    return mending


def end_in_an_outage(store, rank, size, call, seconds):
    comm = join(store, rank, size, "tcp", timeout=60)
    CALLS["recv"](comm)
    store.barrier("connected", rank, size)
    mending = begin_an_outage(store, rank, size, seconds)
    began = time.monotonic()
    CALLS[call](comm)
    if rank == 0:
        comm.close()
        assert time.monotonic() - began < 1, "it has waited for the outage to end"
        return mending.join()
    failure = failure_of(comm.barrier)
    assert isinstance(failure.error, lpcoll.PeerError)
    assert failure.error.rank == 0
    assert "died" not in str(failure.error)
    return None


def test_the_call_completes_and_the_next_names_the_rank(lab):
    require_nftables()
    # Which retransmission comes first after the outage depends on its length.
    cases = [(2, call, seconds) for call in CALLS for seconds in (2, 4, 7.5)]
    side_by_side(lambda case: run_ranks(end_in_an_outage, *case, hosts=lab.lan(case[0])), cases)


def relay_in_an_outage(store, rank, size):
    comm = join(store, rank, size, "tcp", timeout=60)
    mending = begin_an_outage(store, rank, size, 4)
    broadcast(comm)
    comm.close()
    mending.join()


def test_so_it_does_on_ranks_that_get_the_result_through_others(lab):
    require_nftables()
    run_ranks(relay_in_an_outage, 8, hosts=lab.lan(8))


def die_in_an_outage(store, rank, size):
    """Shared memory tells nothing of a death, and the control link's end is unclear."""
    comm = join(store, rank, size, "shm", timeout=60)
    if rank == 1:
        store.get("pinged")
        die(store)
    cut(interface="lo")
    request = comm.ibarrier()
    time.sleep(1.5)
    store.set("pinged", b"")
    time.sleep(1.8)
    mend()
    return failure_of(request.wait)


def test_a_rank_that_died_in_it_is_lost_once_it_is_over(lab):
    require_nftables()
    (error, began, ended), _ = run_ranks(die_in_an_outage, 2, hosts=[lab.host("a")] * 2, killed=[1])
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank == 1
    assert ended - began < 3.3 + ERROR_WITHIN  # TCP's pauses have grown as long as the outage

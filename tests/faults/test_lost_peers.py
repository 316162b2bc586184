"""A rank that dies is named at once; one that stalls is named in a warning and at the deadline."""

import time

import pytest
from fault_tools import (
    ERROR_WITHIN,
    TRANSPORTS,
    assert_works,
    die,
    failure_of,
    join,
    note_time,
    noted_time,
    ones,
    record_log,
    side_by_side,
)
from harness import run_ranks
from stall_scenarios import SIZE, TIMEOUT, VICTIM, check_a_stall, survivors

import lpcoll


def reduce_for_ever(comm, count):
    x = ones(count)
    while True:
        comm.allreduce(x, op="avg", algorithm="ring")


def be_killed(store, rank, size, transport, when):
    if when == "in set-up":
        store.barrier("started", rank, size)
        if rank == VICTIM:
            publish = store.set
            store.set = lambda *entry: (publish(*entry), delattr(store, "set"), die(store))
        failure = failure_of(lpcoll.Communicator.from_store, store, rank, size, transport=transport)
        return failure, noted_time(store, "died")

    comm = join(store, rank, size, transport)
    assert_works(comm)
    if rank == VICTIM and when == "in mid-transfer":
        x = 7 * ones(4_000_000)
        comm.iallreduce(x, op="avg", algorithm="ring")
        while (x[::10_000] == 7).all():
            time.sleep(0.0002)
    if rank == VICTIM:
        die(store)
    return failure_of(reduce_for_ever, comm, 4_000_000), noted_time(store, "died")


def check_a_kill(transport, when):
    for failure, died in survivors(run_ranks(be_killed, SIZE, transport, when, killed=[VICTIM])):
        assert isinstance(failure.error, lpcoll.PeerError), failure
        assert failure.error.rank == VICTIM, failure
        assert f"rank {VICTIM}" in str(failure.error)
        assert failure.ended - max(died, failure.began) < ERROR_WITHIN


@pytest.mark.parametrize("when", ["in set-up", "between calls", "in mid-transfer"])
def test_every_survivor_names_the_rank_that_was_killed(when):
    side_by_side(lambda transport: check_a_kill(transport, when), TRANSPORTS)


def listen_to_nobody(store, rank, size):
    with join(store, rank, size, "auto") as comm:
        if rank == 2:
            comm.send(ones(10), 0)
        if rank == 0:
            assert comm.recv(ones(10)) == 2
            return failure_of(comm.recv, ones(10)).error
    return None


def test_a_receive_from_any_rank_ends_when_all_have_left():
    assert isinstance(run_ranks(listen_to_nobody, 3)[0], lpcoll.PeerError)


def outlast_the_neighbours(store, rank, size, last):
    """Rank 0 has no link to the last sender, and nobody is left to pass on its goodbye."""
    with join(store, rank, size, "auto") as comm:
        if rank == last:
            time.sleep(5)
            if size % 2:
                comm.send(ones(10), 0)
            note_time(store, "closing")
        if rank == 0:
            assert size % 2 == 0 or comm.recv(ones(10)) == last
            return failure_of(comm.recv, ones(10)), noted_time(store, "closing")
    return None


def test_it_does_so_in_a_job_of_any_size_and_no_sooner():
    def check(case):
        failure, closed = run_ranks(outlast_the_neighbours, *case)[0]
        assert isinstance(failure.error, lpcoll.PeerError)
        assert "all others have closed" in str(failure.error)
        assert 0 < failure.ended - closed < ERROR_WITHIN

    side_by_side(check, [(6, 3), (11, 5), (20, 7)])


def test_a_rank_that_is_stopped_or_never_calls_is_named():
    cases = [(transport, how) for transport in TRANSPORTS for how in ("stopped", "idle")]
    side_by_side(lambda case: check_a_stall(*case), cases)


def wait_for_a_slow_rank(store, rank, size, transport):
    log = record_log()
    comm = join(store, rank, size, transport, timeout=TIMEOUT)
    if rank == 0:
        receive = comm.irecv(ones(), src=1, tag=7)
        barrier = comm.ibarrier()
        while len(log) < 2 and not barrier.test():
            time.sleep(0.01)
        store.set("warned twice", b"")
        receive.wait()
        barrier.wait()
    else:
        store.get("warned twice")
        comm.send(ones(), 0, tag=7)
        comm.barrier()
    assert_works(comm)
    return [record.getMessage() for record in log]


def test_a_slow_rank_is_worth_a_warning_and_no_more():
    def check(transport):
        warnings = "\n".join(run_ranks(wait_for_a_slow_rank, 2, transport)[0])
        assert "recv with tag 7 for rank 1" in warnings
        assert "barrier, for rank 1" in warnings

    side_by_side(check, TRANSPORTS)

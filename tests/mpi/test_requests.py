"""Non-blocking calls, barriers and statistics."""

import gc
import time
import weakref

import numpy as np
import pytest
from harness import DEADLINE
from mpi4py import MPI
from oracle import ALGORITHMS, assert_same_bits, gaussians, relative_error, whole_numbers

import lpcoll

pytestmark = pytest.mark.mpi


def test_pending_and_blocking_calls_match_in_the_order_of_submission(comm):
    codec, first = "int8:rounding=stochastic", comm.stats().calls
    inputs = [gaussians(comm.size, 3000 * (turn + 1)) for turn in range(len(ALGORITHMS))]
    requests = []
    for rows, algorithm in zip(inputs, ALGORITHMS, strict=True):
        requests.append(comm.iallreduce(rows[comm.rank].copy(), codec=codec, algorithm=algorithm))
    assert comm.allreduce(1) == comm.size
    for turn in reversed(range(len(requests))):
        expected = lpcoll.simulate(inputs[turn], codec, ALGORITHMS[turn], call=first + turn)
        assert_same_bits(requests[turn].wait(), expected)
        stats = requests[turn].stats()
        assert (stats.algorithm, stats.calls) == (ALGORITHMS[turn], first + turn + 1)


def test_a_blocking_call_matches_a_non_blocking_one(comm):
    inputs = whole_numbers(comm.size, 50_000)
    x = inputs[comm.rank].copy()
    result = comm.iallreduce(x).wait() if comm.rank % 2 else comm.allreduce(x)
    assert result is x
    assert np.array_equal(x, inputs.sum(axis=0))


def test_a_request_makes_progress_without_being_asked(comm):
    x = np.full(50_000, comm.rank + 1.0)
    request = comm.iallreduce(x)
    deadline = time.monotonic() + DEADLINE
    while not np.all(x == sum(range(1, comm.size + 1))):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    request.wait()
    assert request.test()


def test_nothing_finishes_before_the_last_rank_has_called(comm):
    for start in (comm.ibarrier, lambda: comm.iallreduce(np.empty(0))):
        late = comm.rank == comm.size - 1
        if not late:
            request = start()
            time.sleep(0.01)
            assert not request.test()
        MPI.COMM_WORLD.Barrier()
        if late:
            request = start()
        request.wait()


def test_barrier_holds_every_rank(comm):
    if comm.rank == 0:
        time.sleep(0.05)
    arrived = time.monotonic()
    comm.barrier()
    left = time.monotonic()
    assert left >= comm.allreduce(arrived, op="max")


def test_a_dropped_request_keeps_its_arrays_until_it_is_done(comm):
    inputs = whole_numbers(comm.size, 50_000)
    x, out = inputs[comm.rank].copy(), np.zeros(50_000, np.float32)
    watched = weakref.ref(x)
    comm.iallreduce(x, out=out)
    del x
    gc.collect(0)
    comm.barrier()
    assert np.array_equal(out, inputs.sum(axis=0))
    comm.ibarrier().wait()
    assert watched() is None


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("codec", "bits"), [("exact", 32), ("bf16", 16), ("int8", 8.25)])
def test_stats_count_what_was_sent(comm, request, codec, bits):
    count = 8192 * comm.size
    inputs = gaussians(comm.size, count)
    before = comm.stats()
    result = comm.allreduce(inputs[comm.rank].copy(), codec=codec, algorithm="direct")
    stats = comm.stats()
    payload = 2 * (comm.size - 1) / comm.size * count * bits / 8
    assert payload <= stats.bytes_sent < 1.03 * payload
    assert stats.total_bytes_sent == before.total_bytes_sent + stats.bytes_sent
    assert stats.bits_per_value == pytest.approx(bits, rel=0.005)
    assert stats.transport == {"tcp": "tcp", "auto": "shm"}[request.node.callspec.params["comm"]]
    assert stats.relative_error == pytest.approx(relative_error(result, inputs), 0.1, abs=2e-7)


def test_the_module_functions_span_the_job():
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    assert lpcoll.allreduce(rank + 1) == sum(range(1, size + 1))
    assert lpcoll.iallreduce(np.array([rank]), op="max").wait() == size - 1
    lpcoll.barrier()
    assert lpcoll.stats().calls == 3


def test_part_of_the_world_makes_a_communicator():
    world = MPI.COMM_WORLD
    half = world.Split(world.rank % 2, key=-world.rank)
    with lpcoll.Communicator(half, timeout=DEADLINE) as comm:
        assert (comm.rank, comm.size) == (half.rank, half.size)
        half.Free()
        assert comm.allreduce(world.rank) == sum(range(world.rank % 2, world.size, 2))

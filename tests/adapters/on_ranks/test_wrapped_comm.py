import array

import numpy as np
import pytest
from mpi4py import MPI

import lpcoll
import lpcoll.mpi

WORLD = MPI.COMM_WORLD
COUNT = 20_000


@pytest.fixture(scope="module")
def comm():
    wrapped = lpcoll.mpi.wrap(WORLD, codec="int8")
    yield wrapped
    wrapped.free()
    assert WORLD


def values(rank=WORLD.rank, dtype=np.float32, count=COUNT):
    return np.random.default_rng(rank).standard_normal(count).astype(dtype)


def quantized_sum(dtype=np.float32, part=slice(None)):
    return lpcoll.simulate([values(r, dtype)[part] for r in range(WORLD.size)], "int8")


def stock(x, op=MPI.SUM):
    result = np.empty_like(x)
    WORLD.Allreduce(x, result, op)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_sums_are_compressed(comm, dtype):
    x, result = values(dtype=dtype), np.empty(COUNT, dtype)
    assert comm.Allreduce(x, result, op=MPI.SUM) is None
    assert 0 < np.linalg.norm(result - stock(x)) < 0.02 * np.linalg.norm(result)
    assert comm.stats().bytes_sent < x.nbytes / 2
    np.testing.assert_array_equal(result, quantized_sum(dtype))
    np.testing.assert_array_equal(x, values(dtype=dtype))


SPELLINGS = [
    lambda x: x,
    lambda x: [x, MPI.FLOAT],
    lambda x: (x, COUNT, "f"),
    lambda x: [x, COUNT],
    lambda x: [x.view(np.uint8), (COUNT, 0), MPI.FLOAT],
    lambda x: x.reshape(100, -1, order="F"),
    memoryview,
]


@pytest.mark.parametrize("turn", range(len(SPELLINGS)))
def test_in_place_with_each_rank_spelling_its_buffer_differently(comm, turn):
    x = values()
    comm.Allreduce(MPI.IN_PLACE, SPELLINGS[(turn + WORLD.rank) % len(SPELLINGS)](x))
    np.testing.assert_array_equal(x, quantized_sum())


def test_count_and_displacement(comm):
    x, expected = values(), values()
    expected[100:5100] = quantized_sum(part=slice(100, 5100))
    comm.Allreduce(MPI.IN_PLACE, [x, (5000, 100), MPI.FLOAT])
    np.testing.assert_array_equal(x, expected)


def test_the_standard_librarys_arrays(comm):
    result = array.array("f", bytes(4 * COUNT))
    comm.Allreduce(sendbuf=values(), recvbuf=result)
    np.testing.assert_array_equal(result, quantized_sum())


@pytest.mark.parametrize(
    ("x", "op"),
    [(values(count=4095), MPI.SUM), (values(), MPI.MAX), (values(dtype=np.int32), MPI.SUM)],
)
def test_other_reductions_are_mpis(comm, x, op):
    calls, blocking, started = comm.stats().calls, np.empty_like(x), np.empty_like(x)
    comm.Allreduce(x, blocking, op)
    comm.Iallreduce(x, started, op).Wait()
    np.testing.assert_array_equal(blocking, stock(x, op))
    np.testing.assert_allclose(started, blocking, atol=1e-6)
    assert comm.stats().calls == calls


@pytest.fixture(scope="module")
def asked():
    wrapped = lpcoll.mpi.wrap(WORLD, codec="int8", also=["Reduce", " reduce_scatter_block"])
    yield wrapped
    wrapped.free()


def call(comm, method, *arguments, **keywords):
    request = getattr(comm, method)(*arguments, **keywords)
    assert (request is not None) == method.startswith("I")
    if request is not None:
        request.Wait()


@pytest.mark.parametrize("method", ["Reduce", "Ireduce"])
@pytest.mark.parametrize("in_place", [False, True])
def test_reduce_is_taken_when_asked(asked, method, in_place):
    x, result = values(), values()
    expected = asked._lpcoll.reduce(x, root=1, out=np.empty_like(x))
    if WORLD.rank == 1:
        call(asked, method, MPI.IN_PLACE if in_place else x, result, root=1)
        np.testing.assert_array_equal(result, expected)
    else:
        x.flags.writeable = False
        call(asked, method, x, None if WORLD.rank else result, root=1)
        np.testing.assert_array_equal(result, values())
    np.testing.assert_array_equal(x, values())
    exact = stock(x)
    assert WORLD.rank != 1 or 0 < np.linalg.norm(result - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("method", ["Reduce_scatter_block", "Ireduce_scatter_block"])
@pytest.mark.parametrize(
    "buffers",
    [
        lambda x, out: (x, out),
        lambda x, out: ([x, COUNT, "f"], [out, COUNT]),
        lambda x, out: (MPI.IN_PLACE, x),
        lambda x, out: (MPI.IN_PLACE, [x, (5000, 100)]),
    ],
)
def test_reduce_scatter_block_is_taken_when_asked(asked, method, buffers):
    ours, exact = (values(count=(WORLD.size + 1) * COUNT) for _ in range(2))
    call(asked, method, *buffers(ours[COUNT:], ours[:COUNT]))
    call(WORLD, method, *buffers(exact[COUNT:], exact[:COUNT]))
    block = slice(COUNT + 100, COUNT + 5100)
    if buffers(ours, ours)[0] is not MPI.IN_PLACE:
        block = slice(None)
    assert 0 < np.abs(ours[block] - exact[block]).max() < 0.1


def test_other_sums_are_mpis_unless_asked(comm):
    only_reduce = lpcoll.mpi.wrap(WORLD, "int8", also="Reduce")
    x, out, calls = values(count=WORLD.size * COUNT), values(), comm.stats().calls
    for method in ("Reduce", "Ireduce"):
        call(comm, method, x[:COUNT], out)
    for wrapped in (comm, only_reduce):
        call(wrapped, "Reduce_scatter_block", x, out)
        call(wrapped, "Ireduce_scatter_block", x, out)
        np.testing.assert_allclose(out, stock(x).reshape(-1, COUNT)[WORLD.rank], atol=1e-5)
    assert (comm.stats().calls, only_reduce.stats().calls) == (calls, 0)
    only_reduce.free()


def test_small_and_bad_calls_are_mpis_even_when_asked(asked):
    calls = asked.stats().calls
    asked.Reduce(values(count=4095), values(count=4095))
    asked.Reduce(values(), values(), MPI.MAX)
    asked.Reduce_scatter_block(values(count=4095 * WORLD.size), values(count=4095))
    with pytest.raises(MPI.Exception):
        asked.Reduce(values(), values(), root=WORLD.size)
    with pytest.raises(ValueError, match="mismatch"):
        asked.Reduce_scatter_block(values(count=WORLD.size * COUNT), values(count=COUNT + 1))
    assert asked.stats().calls == calls


@pytest.mark.parametrize("method", ["Reduce", "Ireduce"])
def test_the_root_alone_does_not_leave_a_reduce_to_mpi(asked, method):
    read_only = values()
    read_only.flags.writeable = False
    for buffers in (values(), read_only), (MPI.IN_PLACE, read_only), (values(), values(count=5000)):
        with pytest.raises(ValueError, match="lpcoll takes this Reduce"):
            call(asked, method, *buffers, root=WORLD.rank)


@pytest.mark.parametrize("also", ["Bcast", ["Reduce", None], True])
def test_only_those_two_can_be_asked_for(also):
    with pytest.raises(ValueError, match="Reduce_scatter_block"):
        lpcoll.mpi.wrap(WORLD, also=also)


def test_all_ranks_must_ask_alike():
    with pytest.raises(ValueError, match="same on all ranks"):
        lpcoll.mpi.wrap(WORLD, also="Reduce" if WORLD.rank else ())


def test_requests_mix_with_mpis(comm):
    x, result, token = values(), np.empty(COUNT, np.float32), np.empty(1, int)
    requests = [
        comm.Iallreduce(values(), result),
        comm.Irecv(token, (comm.rank - 1) % comm.size),
        comm.Iallreduce(MPI.IN_PLACE, x),
        comm.Isend(np.array([comm.rank]), (comm.rank + 1) % comm.size),
    ]
    MPI.Request.Waitall(requests)
    np.testing.assert_array_equal([x, result], [quantized_sum()] * 2)
    assert token == (comm.rank - 1) % comm.size
    assert not any(requests)


def test_a_request_does_not_wait_for_other_ranks(comm):
    x = values()
    if comm.rank == 0:
        request = comm.Iallreduce(MPI.IN_PLACE, x)
        assert not request.Test()
    comm.Barrier()
    if comm.rank != 0:
        request = comm.Iallreduce(MPI.IN_PLACE, x)
    request.Wait()
    np.testing.assert_array_equal(x, quantized_sum())


def test_mpi_messages_move_during_a_sum(comm):
    # A large message with gaps cannot be fetched by its receiver alone.
    every_other = MPI.DOUBLE.Create_vector(1 << 18, 1, 2).Commit()
    message, request = np.full(1 << 19, comm.rank + 1.0), MPI.REQUEST_NULL
    if comm.rank == 0:
        request = comm.Isend([message, 1, every_other], 1)
    elif comm.rank == 1:
        comm.Recv([message, 1, every_other], 0)
        assert message[-2:].tolist() == [1, 2]
    comm.Allreduce(MPI.IN_PLACE, values())
    request.Wait()
    every_other.Free()


def test_bad_buffers_get_mpi4pys_errors(comm):
    with pytest.raises(ValueError, match="mismatch"):
        comm.Allreduce(values(), np.empty(COUNT + 1, np.float32))
    with pytest.raises((BufferError, ValueError), match="contiguous"):
        comm.Allreduce(MPI.IN_PLACE, values()[::2])


def test_ranks_that_disagree_get_errors():
    blocking, started = lpcoll.mpi.wrap(WORLD), lpcoll.mpi.wrap(WORLD)
    x = values(count=COUNT + WORLD.rank)
    with pytest.raises(lpcoll.MismatchError):
        blocking.Allreduce(MPI.IN_PLACE, x)
    with pytest.raises(MPI.Exception):
        started.Iallreduce(MPI.IN_PLACE, x).Wait()


def test_all_else_is_the_communicators():
    grid = WORLD.Create_cart([WORLD.size])
    comm = lpcoll.mpi.wrap(grid)
    assert comm.Get_coords(comm.rank) == [WORLD.rank]
    assert comm.allgather(comm.rank) == list(range(WORLD.size))
    assert MPI.Comm.Compare(grid, comm) == MPI.IDENT  # as compiled code sees it
    comm.Free()
    assert not comm
    assert not grid


def test_free_waits_for_no_peer_and_pending_requests_complete():
    comm, x = lpcoll.mpi.wrap(WORLD.Dup()), np.ones(COUNT, np.float32)
    if WORLD.rank:
        WORLD.Barrier()
    request = comm.Iallreduce(MPI.IN_PLACE, x)
    comm.Free()
    if not WORLD.rank:
        WORLD.Barrier()
    request.Wait()
    assert np.all(x == WORLD.size)


def test_only_intracommunicators_are_wrapped():
    with pytest.raises(TypeError, match="COMM_WORLD"):
        lpcoll.mpi.wrap("world")

"""Checks that hold only under the library, with int8. Rank 0 prints the name of each."""

import os
import time

import numpy as np
import pytest
from mpi4py import MPI
from sums import COMPLETIONS, COUNT, RANK, SIZE, WORLD, values

import lpcoll

EXACT = sum(map(values, range(SIZE)))


def is_taken(comm):
    comm.Allreduce(MPI.IN_PLACE, x := values())
    np.testing.assert_allclose(x, EXACT, atol=20 * SIZE)
    return not np.array_equal(x, EXACT)


def resources():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def check_the_bits_are_those_of_the_programs_own_lpcoll():
    with lpcoll.Communicator(WORLD, codec="int8") as own:
        request = WORLD.Iallreduce(MPI.IN_PLACE, x := values())
        expected = own.allreduce(values())
        request.Wait()
    np.testing.assert_array_equal(x, expected)


def check_other_reductions_are_exact():
    WORLD.Allreduce(MPI.IN_PLACE, x := values(), MPI.MAX)
    np.testing.assert_array_equal(x, np.max([values(rank) for rank in range(SIZE)], axis=0))
    for dtype in np.int32, np.longdouble:
        WORLD.Allreduce(MPI.IN_PLACE, x := values().astype(dtype))
        np.testing.assert_array_equal(x, EXACT)


def check_doubles_beyond_the_range_of_floats_are_exact():
    for scale in 2.0**-1000, 2.0**-120, 2.0**100, 2.0**1000:
        WORLD.Allreduce(MPI.IN_PLACE, x := values().astype(float) * scale)
        np.testing.assert_array_equal(x / scale, EXACT)
    for scale in 2.0**-100, 2.0**80:
        WORLD.Allreduce(MPI.IN_PLACE, x := values().astype(float) * scale)
        assert 0 < np.abs(x / scale - EXACT).max() < 20 * SIZE


def check_one_double_on_one_rank_decides_that():
    for odd in -1e300, np.inf, np.nan:
        x = np.tile(values() * 1j, SIZE).astype(complex)
        expected = np.tile(EXACT * 1j, SIZE).astype(complex)
        x.imag[-1], expected.imag[-1] = odd if RANK == 1 else 0, odd
        WORLD.Reduce_scatter_block(x, block := np.empty(COUNT, complex))
        np.testing.assert_array_equal(block.imag, expected.reshape(SIZE, COUNT)[RANK].imag)
        WORLD.Ireduce(x, total := np.empty_like(x)).Wait()
        if RANK == 0:
            np.testing.assert_array_equal(total.imag, expected.imag)


def check_a_freed_communicator_finishes_its_sum():
    comm, x = WORLD.Dup(), values()
    if RANK != 0:
        WORLD.Barrier()
    request = comm.Iallreduce(MPI.IN_PLACE, x)
    comm.Free()
    if RANK == 0:
        WORLD.Barrier()
    request.Wait()
    np.testing.assert_allclose(x, EXACT, atol=20 * SIZE)


def check_many_communicators():
    before = resources()
    comms = [WORLD.Dup() for _ in range(66)]
    assert [is_taken(comm) for comm in comms] == [True] * 63 + [False] * 3  # the world has one
    for comm in comms:
        comm.Free()
    while any(now > then for now, then in zip(resources(), before, strict=True)):
        time.sleep(0.01)
    comm = WORLD.Dup()
    assert is_taken(comm)
    comm.Free()


def check_bad_arguments_get_mpis_errors():
    with pytest.raises(MPI.Exception) as error:
        WORLD.Reduce(values(), values(), root=SIZE)
    assert error.value.Get_error_class() == MPI.ERR_ROOT


def check_errors_reach_the_communicators_handler():
    comm, raised = WORLD.Dup(), []
    comm.Set_errhandler(MPI.Comm.Create_errhandler(lambda on, code: raised.append(on == comm)))
    WORLD.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    x = np.ones(COUNT + RANK)
    with pytest.raises(MPI.Exception):
        comm.Allreduce(MPI.IN_PLACE, x)
    for name, complete in COMPLETIONS.items():
        requests = [MPI.Request(), comm.Iallreduce(MPI.IN_PLACE, x)]
        with pytest.raises(MPI.Exception):
            complete(requests)
        if name.startswith("Get_status"):
            with pytest.raises(MPI.Exception):
                requests[1].Wait()
            raised.pop()
        assert not any(requests)
    assert raised == [True] * (1 + len(COMPLETIONS))

    requests, statuses = [comm.Iallreduce(MPI.IN_PLACE, x), WORLD.Ibarrier()], []
    with pytest.raises(MPI.Exception) as error:
        MPI.Request.Waitall(requests, statuses)
    assert error.value.Get_error_class() == MPI.ERR_IN_STATUS
    assert [status.error for status in statuses] == [MPI.ERR_OTHER, MPI.ERR_PENDING]
    requests[1].Wait()
    assert is_taken(WORLD)


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        if RANK == 0:
            print(name, flush=True)

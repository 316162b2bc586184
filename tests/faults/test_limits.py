"""A limit that is hit is named, and memory does not grow with the message."""

import contextlib
import os
import resource

import pytest
from fault_tools import (
    MOST_EXTRA_BYTES,
    TRANSPORTS,
    assert_works,
    extra_memory,
    join,
    memory_bytes,
    ones,
    side_by_side,
)
from harness import run_ranks

import lpcoll


def use_up_descriptors(spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(2))
    for descriptor in taken[:spare]:
        os.close(descriptor)


def join_with_few_descriptors(store, rank, size, transport, spare):
    if rank == 1:  # the store needs descriptors too, so they run out once it has served
        store.after_rendezvous(lambda: use_up_descriptors(spare))
    try:
        # Listeners on other interfaces would be closed, and so give descriptors back.
        options = {"transport": transport, "interface": "lo"}
        lpcoll.Communicator.from_store(store, rank, size, **options).barrier()
    except lpcoll.Error as error:
        return error
    return None


def test_too_few_descriptors_wherever_they_run_out():
    cases = [("tcp", 0), ("tcp", 3), ("tcp", 5), ("shm", 7), ("shm", 8)]
    runs = side_by_side(lambda case: run_ranks(join_with_few_descriptors, 2, *case), cases)
    for case, (other, limited) in runs.items():
        assert "ulimit -n" in str(limited), case
        assert other.rank == 1, case


def join_with_little_memory(store, rank, size):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes("VmSize") + 2**21, -1))
    with pytest.raises(lpcoll.Error) as caught:
        lpcoll.Communicator.from_store(store, rank, size)
    return caught.value


def test_too_little_memory():
    other, limited = run_ranks(join_with_little_memory, 2)
    assert "ulimit -v" in str(limited)
    assert other.rank == 1


def join_with_little_shared_memory(store, rank, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, -1))
    with pytest.raises(lpcoll.Error, match=r"bytes of shared memory.*ulimit -f"):
        lpcoll.Communicator.from_store(store, rank, size, transport="shm")
    comm = lpcoll.Communicator.from_store(store, rank, size)
    assert_works(comm)
    return comm.stats().transport


def test_too_little_shared_memory_is_an_error_unless_auto_can_go_on():
    assert run_ranks(join_with_little_shared_memory, 2) == ["tcp"] * 2


def test_too_many_ranks():
    with pytest.raises(ValueError, match="1 to 4096"):
        lpcoll.Communicator.from_store({}, 0, 4097)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_extra_memory_of_two_ranks(transport):
    assert max(run_ranks(extra_memory, 2, transport, 2**25, ["auto"])) < MOST_EXTRA_BYTES


def grow_under_the_widest_window(store, rank, size):
    x = ones(13_000_000)
    before = memory_bytes("VmRSS")
    comm = join(store, rank, size, "tcp", link="10gbit:100ms")
    for count in (11_500_000, x.size):  # shards of just under a window, and of more
        comm.allreduce(x[:count], algorithm="ring")
    return memory_bytes("VmHWM") - before


def test_extra_memory_under_the_widest_window():
    assert max(run_ranks(grow_under_the_widest_window, 3, hosts=list("abc"))) < MOST_EXTRA_BYTES

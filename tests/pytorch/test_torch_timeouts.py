"""The timeouts of a group of the "lpcoll" backend, and of its single calls."""

import time
from datetime import timedelta

import pytest
from torch_ranks import dist, on_ranks, torch

import lpcoll

SHORT, LONG = timedelta(seconds=0.05), timedelta(minutes=5)
SETTERS = (
    lambda group, timeout: group.set_timeout(timeout),
    lambda group, timeout: dist.distributed_c10d._set_pg_timeout(timeout, group),
    lambda group, timeout: group._get_backend(torch.device("cpu"))._set_default_timeout(timeout),
)


def connected_group():
    """A rank that is still in `new_group` would fail there, if another made the group fail."""
    group = dist.new_group()
    dist.barrier()
    return group


def rank_1_is_late():
    if dist.get_rank() == 1:
        time.sleep(4 * SHORT.total_seconds())


@on_ranks(2, backend="lpcoll")
def test_a_changed_timeout_holds_in_the_core():
    for set_timeout in SETTERS:
        for call in (lambda g: dist.barrier(g), lambda g: dist.recv(torch.ones(1), 1, g)):
            group = connected_group()
            set_timeout(group, SHORT)
            if dist.get_rank() == 0:
                with pytest.raises(lpcoll.TimeoutError, match=r"the timeout is 0\.05 s") as raised:
                    call(group)
                assert raised.value.rank == 1
            dist.barrier()

    group = dist.new_group()
    for timeout in (SHORT, LONG):
        SETTERS[1](group, timeout)
    rank_1_is_late()
    dist.barrier(group)
    assert group.split_group([0, 1]).timeout == 300
    with pytest.raises(ValueError, match="positive"):
        group.set_timeout(timedelta(0))


@on_ranks(2, backend="lpcoll")
def test_a_call_has_its_own_timeout_whether_longer_or_shorter():
    group, x = connected_group(), torch.ones(1)
    group.set_timeout(SHORT)
    rank_1_is_late()
    group.allreduce(x, timeout=LONG).wait()
    assert x.item() == 2
    dist.barrier()

    other = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(lpcoll.TimeoutError, match=r"the timeout is 0\.05 s"):
            dist.barrier(group)
        work = other.allreduce(x, timeout=SHORT)
        while not work.is_completed():
            time.sleep(0.01)
        with pytest.raises(lpcoll.TimeoutError, match=r"within 0\.05 s"):
            work.wait()
        with pytest.raises(RuntimeError, match=r"within 0\.05 s"):
            other.barrier(timeout=SHORT).get_future().wait()
    dist.barrier()


@pytest.mark.torch_slow
@on_ranks(4, backend="lpcoll")
def test_the_monitored_barrier_of_a_group_names_the_late_ranks_and_ends_the_others_wait():
    rank = dist.get_rank()
    dist.group.WORLD.monitored_barrier()
    for names_all, late in ((True, "ranks 1, 3"), (False, "rank 1")):
        group = connected_group()
        if rank == 0:
            with pytest.raises(lpcoll.TimeoutError) as raised:
                group.monitored_barrier(SHORT, names_all)
            assert str(raised.value).replace("2, ", "").endswith(late)  # rank 2 may be late too
            assert raised.value.rank == 1
        elif rank == 2:
            with pytest.raises(lpcoll.Error, match="rank 0"):
                group.monitored_barrier(SHORT, names_all)
        dist.barrier()

"""A timeout or a mismatch shows where the ranks' sequences of calls parted."""

import contextlib
import time

import pytest
from fault_tools import failure_of, join, ones
from harness import run_ranks

import lpcoll


def common_calls(comm):
    for _ in range(100):
        comm.allreduce(ones(10))
    comm.barrier()


def history(error):
    return [line.strip() for line in str(error).split("The latest calls:\n")[1].splitlines()]


def assert_starts_with_common_calls(lines):
    assert lines[0].startswith("calls ")
    assert " to 100, both ranks: allreduce of 10 float32 (sum, exact, " in lines[0]
    assert lines[1] == "call 101, both ranks: barrier"


def skip_a_call(store, rank, size):
    with join(store, rank, size, "tcp") as comm:
        common_calls(comm)
        return failure_of(comm.allreduce, ones(7 if rank == 1 else 5)).error


def test_a_mismatch_shows_the_calls_before_it_and_both_versions():
    for error in run_ranks(skip_a_call, 2):
        lines = history(error)
        assert_starts_with_common_calls(lines)
        assert sorted(line.split(" float32")[0] for line in lines[2:]) == [
            "call 102, rank 0: allreduce of 5",
            "call 102, rank 1: allreduce of 7",
        ]


def all_take_the_root(store, rank, size):
    def go_on():
        for _ in range(5):
            comm.broadcast(ones(4), root=0 if rank < 3 else 3)
        comm.barrier()

    with join(store, rank, size, "tcp") as comm:
        common_calls(comm)
        return failure_of(go_on).error


def test_it_is_the_first_difference_even_if_some_ranks_have_gone_on():
    for error in run_ranks(all_take_the_root, 6):
        assert "disagree on the root in call 102" in str(error)
        lines = history(error)
        assert_starts_with_common_calls(lines)
        assert sorted(line.rsplit(", ", 1)[1] for line in lines[2:]) == ["root 0", "root 3"]


def stay_behind(store, rank, size, absent, in_recv):
    with join(store, rank, size, "tcp", timeout=60 if rank == absent else 2.5) as comm:
        common_calls(comm)
        if rank != absent:
            error = failure_of(comm.allreduce, ones(5)).error
            store.set("failed", "")
            return error
        if in_recv:
            with contextlib.suppress(lpcoll.Error):
                comm.recv(ones(1), 0, tag=42)
        store.get("failed")
        time.sleep(0.2)
    return None


@pytest.mark.parametrize(("size", "absent", "in_recv"), [(2, 1, True), (12, 7, False)])
def test_a_timeout_shows_how_far_the_absent_rank_has_come(size, absent, in_recv):
    for error in filter(None, run_ranks(stay_behind, size, absent, in_recv)):
        assert (type(error), error.rank) == (lpcoll.TimeoutError, absent)
        *common, own, position = history(error)
        assert_starts_with_common_calls(common)
        assert own.startswith("call 102, rank ")
        assert position.startswith(f"rank {absent} finished call 101 ")
        assert position.endswith("; it waits in a recv from rank 0 with tag 42") == in_recv


def many_long_names(store, rank, size):
    codec = "adaptive:bits=4.25:rounding=stochastic:seed=1234567890123456789"
    with join(store, rank, size, "tcp") as comm:
        for count in range(5000, 5030):
            comm.allreduce(ones(count), codec=codec)
        return failure_of(comm.allreduce, ones(6000 + rank), codec=codec).error


def test_a_long_history_loses_whole_lines_and_the_oldest():
    for error in run_ranks(many_long_names, 2):
        lines = history(error)
        assert all(line.endswith(")") for line in lines)
        numbers = [int(line.split()[1].rstrip(",")) for line in lines]
        assert len(numbers) > 3
        assert numbers == [*range(numbers[0], 32), 31]

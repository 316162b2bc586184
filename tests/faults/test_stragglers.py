"""One warning names the rank that comes late, or the host whose link is slow, and nobody else."""

import re
import time

import pytest
from fault_tools import join, ones, side_by_side
from harness import run_ranks
from harness.logs import collect_logs

ALGORITHMS = ("ring", "tree", "direct", "doubling", "hierarchical")
DELAY = 0.05
LATE = re.compile(r"rank (\d+) on (\S+) is a straggler: it came (\d+) ms late")


def until_warned(comm, warnings, step, most_steps, more_steps=0):
    for _ in range(most_steps):
        step()
        if comm.allreduce(ones(1) * len(warnings))[0]:
            break
    for _ in range(more_steps):
        step()
    return warnings


def come_late(store, rank, size, algorithm, late):
    warnings = collect_logs()
    with join(store, rank, size, "tcp", algorithm=algorithm) as comm:
        for _ in range(40):
            time.sleep(DELAY * (rank == late))
            comm.allreduce(ones())
    return warnings


@pytest.mark.parametrize(("algorithm", "late"), [*zip(ALGORITHMS, (3, 0, 7, 4, 5), strict=True)])
def test_a_late_rank_is_named_once(algorithm, late):
    (warning,), *others = run_ranks(come_late, 8, algorithm, late, hosts="aabbccdd")
    rank, host, delay = LATE.search(warning).groups()
    assert (int(rank), host) == (late, f"host{'aabbccdd'[late]}")
    assert 1e3 * DELAY / 2 < int(delay) < 2e3 * DELAY
    assert not any(others)


def late_once_a_step(store, rank, size):
    warnings = collect_logs()

    def step():
        time.sleep(0.01 + DELAY * (rank == 1))
        for request in [comm.iallreduce(ones()) for _ in range(10)]:
            request.wait()

    with join(store, rank, size, "shm") as comm:
        return until_warned(comm, warnings, step, 200)


def test_so_is_one_that_is_late_for_one_of_a_steps_many_calls():
    (warning,), other = run_ranks(late_once_a_step, 2)
    assert "rank 1 on" in warning
    assert other == []


def innocent(store, rank, size, case):
    warnings = collect_logs()
    with join(store, rank, size, "shm") as comm:
        for step in range(45):
            if case == "in turns":
                time.sleep(DELAY * (step // 2 % size == rank))
            elif case == "one checkpoint":
                time.sleep(0.02 + (rank == 0 and step == 5))
            comm.allreduce(ones(8))
    return warnings


def test_ranks_that_take_turns_or_pause_once_are_left_alone():
    cases = side_by_side(lambda case: run_ranks(innocent, 3, case), ["in turns", "one checkpoint"])
    assert cases == {"in turns": [[], [], []], "one checkpoint": [[], [], []]}


def pass_the_wait_on(store, rank, size):
    """Rank 1 waits for rank 2, and so is late for rank 0."""
    warnings = collect_logs()
    with join(store, rank, size, "tcp") as comm:
        pairs = [comm.split(0 if rank != absent else None) for absent in (0, 2)]
        for _ in range(40):
            time.sleep(DELAY * (rank == 2))
            for pair in filter(None, pairs):
                pair.allreduce(ones(8))
    return warnings


def test_a_rank_that_waits_in_another_communicator_is_not_blamed():
    first, (warning,), last = run_ranks(pass_the_wait_on, 3, hosts="abc")
    assert LATE.search(warning)[2] == "hostc"
    assert "in that of 3, it is rank 2" in warning
    assert first == last == []


def late_for_several(store, rank, size):
    warnings = collect_logs()
    with join(store, rank, size, "shm") as comm, comm.split(0) as another:
        for _ in range(25):
            for each in (comm, another):
                time.sleep(DELAY * rank)
                each.barrier()
    return warnings


def test_a_process_is_named_once_for_all_its_communicators():
    (warning,), other = run_ranks(late_for_several, 2)
    assert "rank 1 on" in warning
    assert other == []


def send_much(store, rank, size, algorithm, most_steps, late):
    warnings = collect_logs()
    x = ones(2**18)

    def step():
        time.sleep(DELAY * (rank == late))
        comm.allreduce(x, op="avg")

    with join(store, rank, size, "tcp", algorithm=algorithm) as comm:
        return until_warned(comm, warnings, step, most_steps, more_steps=10 * (late is not None))


def shaped_lan(lab, count, slow):
    hosts = lab.lan(count)
    for rank, host in enumerate(hosts):
        lab.shape(host, "80mbit" if rank == slow else "800mbit")
    return hosts


@pytest.mark.parametrize(("algorithm", "slow"), [*zip(ALGORITHMS, (2, 4, 0, 1, 3), strict=True)])
def test_a_slow_link_is_named_and_no_rank(lab, algorithm, slow):
    hosts = shaped_lan(lab, 5, slow)
    (warning,), *others = run_ranks(send_much, 5, algorithm, 200, None, hosts=hosts)
    assert re.search(rf"the link (of|from|.* to) host{slow + 1} \(rank {slow}\)", warning)
    assert 30 < int(re.search(r"about (\d+) Mbit/s", warning)[1]) < 270
    assert not any(others)


def test_equal_links_are_left_alone_and_so_is_the_link_of_a_late_rank(lab):
    hosts = shaped_lan(lab, 5, None)
    assert not any(run_ranks(send_much, 5, "direct", 30, None, hosts=hosts))
    (warning,), *others = run_ranks(send_much, 5, "ring", 200, 2, hosts=hosts)
    assert "rank 2 on host3 is a straggler" in warning
    assert not any(others)

"""shrink() and generations: survivors agree on who is left, or get an error."""

import sys
import threading
import time

import pytest
from fault_tools import (
    TRANSPORTS,
    die,
    failure_of,
    join,
    ones,
    side_by_side,
)
from harness import ROOT, run, run_ranks
from shrink_scenarios import (
    ELECTED,
    assert_shrunk,
    check_one_is_left_behind,
    check_one_shrink_is_enough,
    check_survivors,
    check_too_few_are_left,
    shrink,
    survive,
)

import lpcoll


def test_a_majority_or_half_with_rank_0_goes_on():
    cases = [("tcp", 3, (0,)), ("shm", 5, (0, 3)), ("tcp", 4, (1, 2)), ("shm", 2, (1,))]
    side_by_side(lambda case: check_survivors(*case), cases)


def test_fewer_do_not():
    def check(case):
        size, dead = case
        for rank, error in enumerate(run_ranks(survive, size, "auto", dead, killed=dead)):
            if rank not in dead:
                assert isinstance(error, lpcoll.PeerError)
                assert error.rank == dead[0]
                assert "majority" in str(error)

    side_by_side(check, [(4, (0, 2)), (3, (1, 2))])


def finish_unevenly(store, rank, size, transport):
    comm = join(store, rank, size, transport)
    comm.barrier()
    if rank == 2:
        store.get("rank 1 has sent")
        die(store)
    if rank == 1:
        comm.gather(ones(1), root=0)  # needs nothing from rank 2
        store.set("rank 1 has sent", b"")
    else:
        failure_of(comm.gather, ones(1), ones(size))
    return comm.stats().calls, shrink(comm)


def test_completed_counts_what_every_survivor_finished():
    first, second, _ = run_ranks(finish_unevenly, 3, "auto", killed=[2])
    assert first == (1, (0, 2, [2], 1))
    assert second == (2, (1, 2, [2], 1))


def test_a_rank_that_comes_back_too_late_forms_no_second_group():
    cases = [("stopped", 0), ("stopped", 2), ("busy", 0), ("busy", 1)]
    side_by_side(lambda case: check_one_is_left_behind(*case), cases)


def call_one_after_another(store, rank, size):
    comm = join(store, rank, size, "auto")
    if rank == 0:
        die(store)
    time.sleep({3: 0, 1: 2, 2: 4}[rank])  # rank 3 has stopped waiting when rank 2 comes
    return shrink(comm, timeout=3)


def test_ranks_that_have_missed_each_other_are_not_cut_off():
    assert_shrunk(run_ranks(call_one_after_another, 4, killed=[0]), [0], completed=0)


def die_in_the_shrink(store, rank, size, victim):
    comm = join(store, rank, size, "auto")
    if rank == victim:
        threading.Timer(1.0, die, [store]).start()
    if rank == size - 1:  # the others wait for this one as they probe
        store.get("died")
        time.sleep(0.2)
    return shrink(comm)


def test_a_rank_that_dies_in_the_probe_is_left_out():
    def check(victim):
        assert_shrunk(run_ranks(die_in_the_shrink, 4, victim, killed=[victim]), [victim], 0)

    side_by_side(check, [0, 2])


def test_a_rank_that_dies_once_elected_is_left_out_if_a_quorum_remains():
    cases = [
        lambda: check_one_shrink_is_enough(5, {1: ELECTED}),  # the leader
        lambda: check_one_shrink_is_enough(5, {3: ELECTED}),
        lambda: check_too_few_are_left(4, {2: ELECTED}, blamed=0),
    ]
    side_by_side(lambda case: case(), cases)


def shrink_again_and_again(store, rank, size, transport):
    comm = join(store, rank, size, transport, codec="int8")
    failure_of(comm.allreduce, ones(), op="max" if rank else "min")
    old, comm = comm, comm.shrink()
    assert (comm.size, comm.lost_ranks) == (size, [])
    for refused in (old.barrier, old.shrink):
        with pytest.raises(ValueError, match="shrink returned"):
            refused()
    with pytest.raises(ValueError, match="positive"):
        comm.shrink(timeout=0)
    store.barrier("shrunk", rank, size)
    if rank == 1:
        return comm.close()
    comm = comm.shrink()
    comm.allreduce(ones())
    return comm.lost_ranks, comm.stats().transport, comm.stats().bits_per_value < 9


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_shrunk_communicator_keeps_its_options_and_can_shrink(transport):
    expected = ([1], transport, True)
    assert run_ranks(shrink_again_and_again, 3, transport) == [expected, None, expected]


def keep_the_port(store, rank, size):
    return shrink(join(store, rank, size, "tcp", ports=50000))


def test_one_open_port_is_enough(lab):
    assert_shrunk(run_ranks(keep_the_port, 2, hosts=lab.lan(2)), [], completed=0)


class PlainStore(dict):
    set = dict.__setitem__


def test_generations_of_other_members_share_a_store():
    store = PlainStore()

    def count_members(member):
        rank, size, generation = member
        with lpcoll.Communicator.from_store(store, rank, size, generation=generation) as comm:
            return comm.allreduce(1)

    for generation, size in enumerate([2, 3, 1, 2]):
        members = [(rank, size, generation) for rank in range(size)]
        assert list(side_by_side(count_members, members).values()) == [size] * size
    with pytest.raises(ValueError, match="generation"):
        count_members((0, 1, -1))


def test_the_example():
    done = run(sys.executable, ROOT / "examples" / "recover.py")
    assert done.returncode == 0, done.stderr
    assert "lost ranks [2]" in done.stdout
    assert done.stdout.count("of 4 finished with the right weights") == 4

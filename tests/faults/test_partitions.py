"""Ranks that not all others can dial, or reach at all."""

import time

import pytest
from fault_tools import ERROR_WITHIN, assert_works, join, ones, side_by_side
from harness import require_nftables, run_ranks
from network_faults import connections, cut, refuse_connections, reset
from shrink_scenarios import SHRINK_TIMEOUT, assert_shrunk, shrink

import lpcoll

REFUSALS = ("reject with tcp reset", "drop")


@pytest.fixture(autouse=True)
def _firewalls():
    require_nftables()


def shrink_across_cuts(store, rank, size, cuts):
    comm = join(store, rank, size, "tcp", timeout=60)
    for pair in cuts:
        if rank in pair:
            cut(sum(pair) - rank)
    store.barrier("cut", rank, size)
    began = time.monotonic()
    result = shrink(comm, timeout=SHRINK_TIMEOUT)
    assert time.monotonic() - began < SHRINK_TIMEOUT + 2
    return result


# The pairs that cannot reach each other, and the ranks that are left out for it.
CUTS = {
    ((2, 3),): [3],
    ((0, 1),): [1],
    ((0, 3), (0, 4)): [0],
    ((0, 4), (1, 2)): [2, 4],
}


def test_a_shrink_keeps_ranks_that_all_reach_each_other(lab):
    def check(cuts):
        results = run_ranks(shrink_across_cuts, 5, cuts, hosts=lab.lan(5))
        assert_shrunk(results, CUTS[cuts], completed=0)
        for rank in CUTS[cuts]:
            assert isinstance(results[rank], lpcoll.PeerError)
            assert tuple(sorted([rank, results[rank].rank])) in cuts
            assert "left out, since it cannot reach" in str(results[rank])

    side_by_side(check, CUTS)


def test_too_few_that_reach_each_other_do_not_go_on(lab):
    ring = [(0, 2), (0, 3), (1, 3), (1, 4), (2, 4)]
    for error in run_ranks(shrink_across_cuts, 5, ring, hosts=lab.lan(5)):
        assert isinstance(error, lpcoll.PeerError)


def use_everything(store, rank, size, hidden, how):
    if rank == hidden:
        refuse_connections(how)
    comm = join(store, rank, size, "tcp", timeout=30)
    assert (comm.allreduce(ones(), algorithm="direct") == size).all()
    if rank == hidden:  # it does not know whom to dial
        senders = [comm.recv(ones()) for _ in range(size - 1)]
        assert sorted([hidden, *senders]) == list(range(size))
        reset(None, control=True)
    else:
        comm.send(ones(), hidden)
    store.barrier("received", rank, size)
    if rank == hidden:
        time.sleep(4)  # longer than it takes to give up a rank that refuses
    return shrink(comm)


def test_a_rank_that_can_only_dial_out(lab):
    def check(case):
        size, hidden, how = case
        results = run_ranks(use_everything, size, hidden, how, hosts=lab.lan(size))
        assert_shrunk(results, [], completed=1)

    side_by_side(check, [(*ranks, how) for ranks in [(2, 0), (2, 1), (3, 1)] for how in REFUSALS])


@pytest.mark.parametrize("how", REFUSALS)
def test_it_is_asked_to_dial_by_ranks_that_are_not_its_neighbours(lab, how):
    size, hidden = 18, 7
    usual, odd = lab.lan(2)
    hosts = [odd if rank == hidden else usual for rank in range(size)]
    assert_shrunk(run_ranks(use_everything, size, hidden, how, hosts=hosts), [], completed=1)


def count_rails(store, rank, size, hidden):
    if rank == hidden:
        refuse_connections("drop")
    comm = join(store, rank, size, "tcp", interface="eth0,eth1")
    assert_works(comm)
    found = {each.peer_address for each in connections() if not each.is_control}
    store.barrier("counted", rank, size)
    return len(found)


@pytest.mark.parametrize("hidden", [0, 1])
def test_it_dials_the_rails_too(lab, hidden):
    hosts = lab.lan(2)
    lab.cable("eth1", hosts[0], ["10.2.0.1/24"], hosts[1], ["10.2.0.2/24"])
    assert run_ranks(count_rails, 2, hidden, hosts=hosts) == [2, 2]


def join_in_vain(store, rank, size):
    refuse_connections(REFUSALS[0])
    store.barrier("hidden", rank, size)
    began = time.monotonic()
    with pytest.raises(lpcoll.PeerError, match=r"cannot reach .* LPCOLL_ADVERTISE") as caught:
        lpcoll.Communicator.from_store(store, rank, size)
    assert time.monotonic() - began < ERROR_WITHIN
    return caught.value.rank


def test_two_such_ranks_cannot_connect(lab):
    assert run_ranks(join_in_vain, 2, hosts=lab.lan(2)) == [1, 0]

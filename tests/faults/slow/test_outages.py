"""Links that drop every packet, for a while or for good."""

import time

from fault_tools import assert_works, cut_off, join, ones, reconnect
from harness import run_ranks
from shrink_scenarios import check_one_is_left_behind
from stall_scenarios import SIZE, check_a_stall

OUTAGE = 20.0


def sit_out_an_outage(store, rank, size):
    comm = join(store, rank, size, "tcp", timeout=90)
    cut_off(store, rank, size, victim=1)
    reduction = comm.iallreduce(ones(2_000_000))
    first_message = comm.isend(ones(), (rank + 1) % size)
    time.sleep(OUTAGE)
    assert not reduction.test()
    store.barrier("waited", rank, size)
    reconnect(rank, size, victim=1)
    assert (reduction.wait() == size).all()
    comm.recv(ones())
    first_message.wait()
    assert_works(comm)


def test_an_outage_within_the_timeout_is_no_error(lab):
    run_ranks(sit_out_an_outage, 3, hosts=lab.lan(3))


def test_a_rank_that_is_cut_off_is_named(lab):
    check_a_stall("tcp", "cut off", hosts=lab.lan(SIZE))


def test_only_the_majority_side_of_a_cut_shrinks(lab):
    check_one_is_left_behind("cut off", victim=0, hosts=lab.lan(3))

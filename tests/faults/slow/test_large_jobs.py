"""Jobs so large that pairs connect only when a call needs them, and what can go wrong then."""

import os
import re
import resource
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from fault_tools import (
    ERROR_WITHIN,
    INTERRUPT_WITHIN,
    TRANSPORTS,
    ctrl_c,
    die,
    failure_of,
    join,
    noted_time,
    ones,
    time_to_end,
)
from harness import IMPORTABLE, mpirun, require_host_names, run_ranks
from oracle import TILE, assert_same_bits, gaussians, whole_numbers

import lpcoll

# After set-up, rank 0 and ODD have no connection of any kind.
SIZE, ODD = 18, 7
TIMEOUT = 5.0

transports = pytest.mark.parametrize("transport", TRANSPORTS)


def count_sockets():
    def is_socket(fd):
        return os.path.exists(fd) and stat.S_ISSOCK(os.stat(fd).st_mode)

    return sum(is_socket(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))


ALGORITHMS = ("ring", "tree", "hierarchical")


def gradient(rank):
    return gaussians(1, 20_000, seed=rank)[0]


def reduce_and_count(store, rank, size):
    x = gradient(rank)
    before = count_sockets()
    comm = lpcoll.Communicator.from_store(store, rank, size, codec="int8", interface="127.0.0.1/32")
    sockets, results = [], []
    for algorithm in (None, *ALGORITHMS):
        if algorithm:
            results.append(comm.allreduce(x.copy(), algorithm=algorithm))
        sockets.append(count_sockets() - before)
        comm.allreduce(ones(1), algorithm="ring")  # nobody goes on until all have counted
    # So long that each shard takes several frames, and the stages work at once.
    ramp = np.arange(2**21, dtype=np.int32)
    total = comm.allreduce(ramp + rank, algorithm="hierarchical")
    assert np.array_equal(total, size * ramp + sum(range(size)))
    return sockets, results


def test_137_ranks_on_69_hosts_connect_few_pairs_and_match_the_simulator():
    size = 137
    hosts = [rank // 2 for rank in range(size)]
    by_rank = run_ranks(reduce_and_count, size, hosts=hosts)
    inputs = [gradient(rank) for rank in range(size)]
    for turn, algorithm in enumerate(ALGORITHMS):
        expected = lpcoll.simulate(inputs, "int8", algorithm, hosts)
        for _, results in by_rank:
            assert_same_bits(results[turn], expected)

    sockets = np.array([sockets for sockets, _ in by_rank])
    print(f"most sockets after set-up, {', '.join(ALGORITHMS)}: {sockets.max(axis=0)}")
    # A listener, 16 control links, 8 partners in a small all-reduce, and 5 neighbours.
    assert sockets[:, 0].max() <= 30
    ring, tree, hierarchical = np.diff(sockets).max(axis=0)
    assert ring == 0
    assert 0 < tree <= 4
    # 5 groups of 13 or 14 hosts. The rank that has a host to itself serves both lanes.
    assert 13 <= hierarchical <= 2 * (13 + 4)


def slices_of(rank, size):
    return gaussians(1, 70 * size, seed=rank)[0]


def exchange_slices_and_count(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size, interface="127.0.0.1/32")
    before = count_sockets()
    comm.allreduce(ones(1), algorithm="ring")  # nobody goes on until all have counted
    x, summed = slices_of(rank, size), np.empty(70, np.float32)
    comm.reduce_scatter(x, summed, codec="int8")
    gathered = comm.allgather(summed, x, codec="int8")
    sent = comm.stats().bytes_sent

    # So long that each slice takes two frames, and the stages work at once.
    ramp = whole_numbers(1, 2 * TILE + 1)[0]
    x = ramp + np.arange(size, dtype=np.float32)[:, None] + rank
    comm.reduce_scatter(x, x[rank])
    comm.allgather(x[rank], x)
    for owner in range(size):
        assert np.array_equal(x[owner], size * (ramp + owner) + sum(range(size)))
    sockets = count_sockets() - before
    comm.allreduce(ones(1), algorithm="ring")  # nobody closes until all have counted
    return summed, gathered, sent, sockets


@pytest.mark.parametrize(
    "hosts",
    [[rank // 8 for rank in range(128)], [max(rank % 3 * rank // 2 - 9, 0) for rank in range(128)]],
    ids=["16 hosts of 8", "uneven and interleaved"],
)
def test_slices_of_128_ranks_connect_few_pairs_and_match_the_simulator(hosts):
    by_rank = run_ranks(exchange_slices_and_count, 128, hosts=hosts, timeout=300)
    summed, gathered, sent, sockets = map(np.array, zip(*by_rank, strict=True))
    inputs = [slices_of(rank, 128) for rank in range(128)]
    expected = lpcoll.simulate(inputs, "int8", hosts=hosts, collective="reduce_scatter")
    assert_same_bits(summed.ravel(), expected)
    expected, traffic = lpcoll.simulate(
        summed, "int8", hosts=hosts, collective="allgather", traffic=True
    )
    assert_same_bits(gathered, np.tile(expected.ravel(), (128, 1)))
    assert np.array_equal(sent, traffic.sum(axis=1))

    peers = np.count_nonzero(traffic + traffic.T, axis=1)
    print(f"at most {peers.max()} peers, and {sockets.max()} sockets more than after set-up")
    assert peers.max() <= 4 * 128**0.5
    assert (sockets <= peers).all()


def gather_to(root):
    return lambda comm: comm.gather(ones(10), ones(10 * SIZE), root=root)


def allreduce_by(algorithm):
    return lambda comm: comm.allreduce(ones(), algorithm=algorithm)


# What most ranks call, and what the odd one calls. Some then wait for a link that never comes.
DISAGREEMENTS = {
    "one wants more pairs": (allreduce_by("ring"), allreduce_by("direct")),
    "one wants fewer": (allreduce_by("direct"), allreduce_by("ring")),
    "one wants another root": (gather_to(0), gather_to(12)),
}


def disagree(store, rank, size, transport):
    failures = {}
    for generation, (name, calls) in enumerate(DISAGREEMENTS.items()):
        comm = join(store, rank, size, transport, generation)
        call = calls[rank == ODD]
        failures[name] = failure_of(lambda comm=comm, call=call: (call(comm), comm.barrier()))
    return failures


@transports
def test_ranks_that_disagree_on_the_pairs_they_need(transport):
    by_rank = run_ranks(disagree, SIZE, transport)
    for name in DISAGREEMENTS:
        last_entered = max(failures[name].began for failures in by_rank)
        for rank, failures in enumerate(by_rank):
            error, _, ended = failures[name]
            assert isinstance(error, lpcoll.MismatchError), (name, rank, error)
            assert (error.rank == ODD) != (rank == ODD), (name, rank, error)
            assert ended - last_entered < ERROR_WITHIN, (name, rank)


def without_the_odd(results):
    return results[:ODD] + results[ODD + 1 :]


def lose_a_rank(store, rank, size, transport, how):
    comm = join(store, rank, size, transport)
    if rank == ODD:
        if how == "dies while others wait":
            store.get("waiting")
        if how == "closes":
            comm.close()
        die(store)
    if rank == 0:
        threading.Timer(0.5, store.set, ["waiting", b""]).start()
    if how != "dies while others wait":
        store.get("died")
    return failure_of(allreduce_by("direct"), comm), noted_time(store, "died")


@transports
@pytest.mark.parametrize("how", ["dies first", "dies while others wait", "closes"])
def test_a_rank_that_is_gone_before_it_connects(transport, how):
    results = run_ranks(lose_a_rank, SIZE, transport, how, killed=[ODD])
    for failure, died in without_the_odd(results):
        assert isinstance(failure.error, lpcoll.PeerError), failure
        assert failure.error.rank == ODD, failure
        assert failure.ended - max(died, failure.began) < ERROR_WITHIN


def write_to_an_unlinked_rank_that_has_left(store, rank, size):
    comm = join(store, rank, size, "auto")
    if rank == ODD:
        comm.close()
    store.barrier("closed", rank, size)
    failure = failure_of(comm.send, ones(), ODD) if rank == 0 else None
    store.barrier("failed", rank, size)
    return failure


def test_a_send_to_an_unlinked_rank_that_has_left():
    error, began, ended = run_ranks(write_to_an_unlinked_rank_that_has_left, SIZE)[0]
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank == ODD
    assert ended - began < ERROR_WITHIN


def stall(store, rank, size, how):
    comm = join(store, rank, size, "auto", timeout=TIMEOUT)
    if rank == ODD:
        die(store, signal.SIGSTOP) if how == "stopped" else threading.Event().wait()
    return failure_of(allreduce_by("direct"), comm)


@pytest.mark.parametrize("how", ["stopped", "idle"])
def test_a_rank_that_never_connects_is_named_at_the_deadline(how):
    failures = without_the_odd(run_ranks(stall, SIZE, how, killed=[ODD]))
    first_began = min(failure.began for failure in failures)
    for failure in failures:
        assert isinstance(failure.error, lpcoll.TimeoutError), failure
        assert failure.error.rank == ODD, failure
        assert TIMEOUT <= failure.ended - first_began < TIMEOUT + ERROR_WITHIN


def interrupt_connecting(store, rank, size):
    comm = join(store, rank, size, "auto")
    if rank == ODD:
        seconds = time_to_end(lambda: allreduce_by("direct")(comm), ctrl_c, KeyboardInterrupt)
        store.set("interrupted", b"")
        return seconds
    store.get("interrupted")
    return failure_of(comm.barrier).error.rank


def test_ctrl_c_ends_the_wait_for_a_link():
    results = run_ranks(interrupt_connecting, SIZE)
    assert results[ODD] < INTERRUPT_WITHIN
    assert set(without_the_odd(results)) == {ODD}


def join_without_shared_memory(store, rank, size):
    if rank == ODD:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, -1))
    error = failure_of(join, store, rank, size, "shm").error
    comm = join(store, rank, size, "auto", generation=1)
    assert (allreduce_by("direct")(comm) == size).all()
    transports = [comm.stats().transport]
    if rank in (0, ODD):
        sending = comm.isend(ones(), ODD - rank)
        comm.recv(ones(), ODD - rank)
        sending.wait()
        transports.append(sending.stats().transport)
    store.barrier("done", rank, size)
    return error, transports


def test_one_rank_that_lacks_a_transport_fails_all_that_name_it_and_slows_only_its_own_links():
    for rank, (error, transports) in enumerate(run_ranks(join_without_shared_memory, SIZE)):
        assert "ulimit -f" in str(error)
        assert transports[0] == ("tcp" if rank == ODD else "shm+tcp")
        assert transports[1:] == ["tcp"] * (rank in (0, ODD))


def join_by_shm(store, rank, size):
    return failure_of(join, store, rank, size, "shm").error


def test_shared_memory_between_hosts_fails_at_creation_on_every_rank():
    for error in run_ranks(join_by_shm, SIZE, hosts=[rank // 9 for rank in range(SIZE)]):
        assert "different hosts" in str(error)


def lack_a_route(store, rank, size):
    if rank == ODD:
        subprocess.run(["ip", "route", "add", "unreachable", "10.77.0.1"], check=True)
    comm = join(store, rank, size, "auto")
    assert (allreduce_by("ring")(comm) == size).all()
    store.barrier("reduced", rank, size)
    return failure_of(allreduce_by("direct"), comm)


def test_a_pair_with_no_route_fails_only_the_call_that_needs_it(lab):
    first, usual, odd, last = lab.lan(
        4
    )  # in this order, since each host connects to the next in set-up
    hosts = [{0: first, ODD: odd, SIZE - 1: last}.get(rank, usual) for rank in range(SIZE)]
    for error, began, ended in run_ranks(lack_a_route, SIZE, hosts=hosts):
        assert isinstance(error, lpcoll.PeerError)
        assert f"rank {ODD} cannot reach rank 0" in str(error)
        assert ended - began < ERROR_WITHIN


COUNT_SOCKETS_OF_MPI = """
import os, lpcoll
from mpi4py import MPI

before = len(os.listdir("/proc/self/fd"))
with lpcoll.Communicator(transport="tcp") as comm:
    comm.barrier()
os.write(1, b"%d " % (len(os.listdir("/proc/self/fd")) - before))
"""


def test_the_rendezvous_does_not_have_mpi_connect_every_pair():
    over_tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    done = mpirun(SIZE, sys.executable, "-c", COUNT_SOCKETS_OF_MPI, env=over_tcp)
    assert done.returncode == 0, done.stderr
    *others, _root = sorted(map(int, done.stdout.split()))
    assert len(others) == SIZE - 1
    assert max(others) <= 6  # the root, and its neighbours in the broadcast


def test_info_shows_the_path_between_every_pair_of_hosts():
    require_host_names()
    program = (
        "import runpy, harness; from mpi4py import MPI\n"
        "harness.take_host_name(f'host{MPI.COMM_WORLD.rank}')\n"
        "runpy.run_module('lpcoll.info', run_name='__main__')"
    )
    done = mpirun(SIZE, sys.executable, "-c", program, env=IMPORTABLE)
    assert done.returncode == 0, done.stderr
    paths = re.findall(r"^  host\d+ - host\d+: (.*)", done.stdout, re.MULTILINE)
    assert paths == ["tcp"] * (SIZE * (SIZE - 1) // 2)

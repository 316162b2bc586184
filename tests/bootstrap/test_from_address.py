"""Communicator.from_address: its arguments, its errors, and what it leaves behind.

What takes seconds by design, such as a death, is in tests/faults/test_address_faults.py.
"""

import os
import re
import socket

import pytest
from at_address import (
    FAILURE,
    JOIN,
    TIMEOUT,
    await_missing,
    await_true,
    blame,
    free_address,
    host_and_port,
    in_thread,
    is_hung_up,
    last_words,
    message,
    open_descriptors,
    other_service,
    outcome,
    pose_as,
    receive,
    results,
    start,
)
from harness import run_ranks

import lpcoll
from lpcoll import Communicator, MismatchError


def use_one_address_again_and_again(store, rank, size, address):
    totals = [outcome(address, rank, size)]
    before = open_descriptors()
    totals += [outcome(address, (rank + turn) % size, size) for turn in range(8)]
    leaked = open_descriptors() - before
    with (
        Communicator.from_address(address, rank, size, transport="tcp") as first,
        Communicator.from_address(address, rank, size, codec="int8") as second,
    ):
        if rank == 0:
            socket.create_server(host_and_port(address)).close()
        totals += [first.allreduce(rank + 1), second.allreduce(rank + 1)]
        return totals, leaked, first.stats().transport, second.split(rank % 2).allreduce(rank)


def test_one_address_serves_many_communicators_and_jobs():
    address = free_address()
    for _ in range(2):
        found = run_ranks(use_one_address_again_and_again, 3, address)
        assert found == [([6] * 11, 0, "tcp", part) for part in (2, 1, 2)]


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("", "no port"),
        ("node1", "no port"),
        ("[::1]", "no port"),
        (":29400", "no host"),
        ("node1:", "its port"),
        ("node1:0", "its port"),
        ("node1:65536", "its port"),
        ("node1:-1", "its port"),
        ("node1:http", "its port"),
        ("node1: 29400", "its port"),
        ("node1:29400\0", "its port"),
        ("node1:" + "9" * 40, "its port"),
        ("::1:29400", "neither a name nor"),
        ("tcp://node1:29400", "neither a name nor"),
        ("node 1:29400", "neither a name nor"),
        ("node..one:29400", "neither a name nor"),
        ("nœud:29400", "neither a name nor"),
        ("[::1:29400", "neither a name nor"),
        ("10.0.0.256:29400", "no IPv4 address"),
        ("10.0.1:29400", "no IPv4 address"),
        ("[node1]:29400", "no IPv6 address"),
        ("[10.0.0.1]:29400", "no IPv6 address"),
        ("[]:29400", "no IPv6 address"),
        ("n" * 256 + ":1", "too long"),
        ("n" * 5000 + ":1", "too long"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_malformed_address_is_refused_even_by_a_lone_rank(address, problem):
    with pytest.raises(ValueError, match=f"bad address .*{problem}.*as in node1:29400"):
        Communicator.from_address(address, 0, 1)


@pytest.mark.parametrize(
    "address", [" Node-1.example.:1\n", "my_pod:65535", "192.0.2.1:29400", "[fe80::1%lo]:29400"]
)
def test_a_lone_rank_neither_resolves_nor_listens(address):
    assert outcome(address, 0, 1) == 1


def test_other_bad_arguments():
    address = free_address()
    with pytest.raises(TypeError, match="address must be a string"):
        Communicator.from_address(host_and_port(address), 0, 2)
    with pytest.raises(TypeError, match="rank must be an integer"):
        Communicator.from_address(address, "0", 2)
    for rank, size in ((-1, 2), (2, 2), (0, 0), (0, 4097)):
        with pytest.raises(ValueError, match=f"rank {rank} of {size} cannot be"):
            Communicator.from_address(address, rank, size)
    with pytest.raises(ValueError, match="int99"):
        Communicator.from_address(address, 0, 2, codec="int99")


def test_differing_sizes_fail_on_every_rank_and_a_second_try_works():
    address = free_address()

    def twice(rank):
        return outcome(address, rank, 3 if rank == 2 else 4), outcome(address, rank, 4)

    errors, totals = zip(*results(*(in_thread(twice, rank) for rank in range(4))), strict=True)
    assert [blame(error) for error in errors] == [(MismatchError, rank) for rank in (2, 2, 0, 2)]
    assert all("the size: rank 0 has 4, rank 2 has 3" in str(error) for error in errors)
    assert totals == (10,) * 4


def test_two_of_one_rank_fail_all_even_a_rank_that_comes_afterwards():
    address = free_address()
    leader = start(address, 0, 3)
    errors = results(start(address, 1, 3), start(address, 1, 3))
    errors += results(start(address, 2, 3), leader)
    assert [blame(error) for error in errors] == [(MismatchError, 1)] * 4
    process = f"process {os.getpid()} on {socket.gethostname()}"
    assert all(f"two of rank 1: {process} and {process}" in str(error) for error in errors)


def test_two_of_rank_0_both_fail():
    address = free_address()
    first = start(address, 0, 3)
    with pose_as(address, 1, 3) as rank_1:
        await_missing(rank_1, "rank 2")
        second = start(address, 0, 3)
        assert "two of rank 0" in last_words(rank_1).text
    errors = results(first, second, start(address, 2, 3))
    assert [blame(error) for error in errors] == [(MismatchError, 0)] * 3


def test_rank_0_reports_a_later_version_to_all():
    address = free_address()
    ranks = start(address, 0, 3), start(address, 1, 3)
    # Such a rank may state any length, and of its header only the start keeps its meaning.
    with pose_as(address, 2, 3, b"", version=2, stated=2**32 - 1) as later:
        assert receive(later)[:2] == (FAILURE, 0)
    for error in results(*ranks):
        assert blame(error) == (MismatchError, 2)
        assert "version: rank 2 has rendezvous protocol 2, rank 0 has protocol 1" in str(error)


def test_a_rank_0_of_a_later_version_is_told_and_gets_no_secrets():
    address = free_address()
    with socket.create_server(host_and_port(address)) as server:
        rank_1 = start(address, 1, 2)
        with server.accept()[0] as connection:
            connection.sendall(message(99, 0, 2, version=2))
            join = receive(connection)
            assert (join.kind, join.rank, join.body) == (JOIN, 1, b"")
            assert is_hung_up(connection)
    [error] = results(rank_1)
    assert blame(error) == (MismatchError, 0)
    assert "rank 0 has rendezvous protocol 2, rank 1 has protocol 1" in str(error)


def test_options_are_compared_as_after_any_rendezvous():
    address = free_address()
    errors = results(start(address, 0, 2, transport="tcp"), start(address, 1, 2, transport="shm"))
    assert [blame(error) for error in errors] == [(MismatchError, 1), (MismatchError, 0)]


def test_a_port_in_use_is_no_timeout():
    address = free_address()
    with other_service(address):
        error = outcome(address, 0, 2, timeout=0.05)
    assert blame(error) == (lpcoll.Error, 0)
    assert f"port {host_and_port(address)[1]} is in use" in str(error)


def test_rank_0_names_the_missing_ranks():
    error = outcome(free_address(), 0, 4, timeout=0.05)
    assert blame(error) == (lpcoll.TimeoutError, 1)
    assert re.search(r"rank 0 has waited .* s in the rendezvous at .* for ranks 1-3$", str(error))


def test_when_one_rank_times_out_all_do_and_name_the_missing():
    address = free_address()
    ranks = start(address, 0, 7), start(address, 3, 7)
    with pose_as(address, 1, 7) as rank_1:
        await_missing(rank_1, "ranks 2, 4-6")
        rank_1.sendall(message(FAILURE, 2, 0, result=TIMEOUT))
        errors = results(ranks[1])
    told = [pose_as(address, rank, 7) for rank in (2, 4, 5, 6)]  # or rank 0 would stay for them
    for error in errors + results(ranks[0]):
        assert blame(error) == (lpcoll.TimeoutError, 2)
        assert "rank 1 has stopped waiting in the rendezvous for ranks 2, 4-6" in str(error)
    for connection in told:
        connection.close()


def test_a_rank_whose_rank_0_never_starts_names_it():
    address = free_address()
    error = outcome(address, 1, 2, timeout=0.05)
    assert blame(error) == (lpcoll.TimeoutError, 0)
    assert str(error).endswith(f"for rank 0 ({address}: nothing listens)")


def test_ranks_may_start_before_rank_0_while_its_port_is_still_taken():
    address = free_address()
    with other_service(address, b"") as received:
        early = start(address, 1, 2)
        await_true(lambda: len(received) >= 2)
    assert results(start(address, 0, 2), early) == [3, 3]

"""Deaths, interrupts, suspensions, resets and limits during a rendezvous at an address.

The test itself poses as one more rank, since rank 0 then tells it who is still missing.
"""

import contextlib
import os
import resource
import signal
import socket
import struct
import time

import pytest
from at_address import (
    FAILURE,
    RESULT,
    WAITING,
    WELCOME,
    await_missing,
    await_true,
    blame,
    dial,
    free_address,
    host_and_port,
    in_thread,
    last_words,
    message,
    open_descriptors,
    other_service,
    outcome,
    pose_as,
    receive,
    results,
    start,
    unpack,
)
from fault_tools import side_by_side
from harness import DEADLINE, run_ranks
from harness.logs import collect_logs

import lpcoll
from lpcoll._bootstrap.address import over_address


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def signal_one_of_three(store, process, _, address, victim, number):
    """Ranks 0 to 2 of 5 wait. Process 3 sends the signal once they all do."""
    store.set(f"pid{process}", str(os.getpid()))
    store.barrier("started", process, 4)
    if process < 3:
        try:
            return outcome(address, process, 5)
        except KeyboardInterrupt:
            return "interrupted"
    with pose_as(address, 3, 5) as observer:
        await_missing(observer, "rank 4")
        os.kill(int(store.get(f"pid{victim}")), number)
        with contextlib.suppress(ConnectionError):
            while observer.recv(4096):
                pass
    return None


def test_a_rank_that_dies_or_is_interrupted_is_named_by_the_others():
    def check(case):
        victim, number = case
        killed = [victim] * (number == signal.SIGKILL)
        found = run_ranks(signal_one_of_three, 4, free_address(), *case, killed=killed)[:3]
        assert found.pop(victim) == (None if killed else "interrupted")
        assert [blame(error) for error in found] == [(lpcoll.PeerError, victim)] * 2
        words = (
            "died in the rendezvous" if killed else "has left the rendezvous: the call was inter"
        )
        assert all(words in str(error) for error in found)

    side_by_side(check, [(rank, how) for rank in (0, 2) for how in (signal.SIGKILL, signal.SIGINT)])


def test_a_rank_that_is_restarted_at_once_takes_its_place_again():
    address = free_address()
    leader = start(address, 0, 3)
    with pose_as(address, 1, 3) as first_life:
        await_missing(first_life, "rank 2")
    rank_1 = start(address, 1, 3)
    assert results(leader, rank_1, start(address, 2, 3)) == [6] * 3


def test_a_rank_whose_old_connection_rank_0_still_holds_is_no_duplicate():
    address = free_address()
    leader = in_thread(over_address(address, 0, 3).allgather, b"zero", DEADLINE)
    with pose_as(address, 1, 3, b"old!", sender=7) as old:
        await_missing(old, "rank 2")
        with pose_as(address, 1, 3, b"one!", sender=7) as new:
            await_missing(new, "rank 2")
            with pose_as(address, 2, 3, b"two!"):
                assert unpack(last_words(new).body) == results(leader)[0] == b"zeroone!two!"


def test_a_rank_dials_again_after_a_reset():
    address = free_address()
    with socket.create_server(host_and_port(address)) as server:
        rank_1 = in_thread(over_address(address, 1, 2).allgather, b"one!", DEADLINE)
        for answer in (b"", message(WAITING, 1, 2), message(RESULT, 0, 2, b"\0\x08zeroone!")):
            connection = server.accept()[0]
            connection.sendall(message(WELCOME, 0, 2))
            assert receive(connection).body == b"one!"
            connection.sendall(answer)
            reset(connection) if len(answer) <= 512 else connection.close()
        assert results(rank_1) == [b"zeroone!"]


def test_the_first_to_time_out_tells_the_others_who_is_missing():
    address = free_address()
    ranks = [start(address, rank, 40) for rank in (0, 4)]
    with contextlib.ExitStack() as stack:
        for rank in range(6, 40, 2):
            observer = stack.enter_context(pose_as(address, rank, 40))
        await_missing(observer, "ranks 1-3, 5, 7, 9, 11, 13, 15, 17 and 11 more")
        for error in results(start(address, 2, 40, timeout=3), *ranks):
            assert blame(error) == (lpcoll.TimeoutError, 1)
            assert str(error).endswith("for ranks 1, 3, 5, 7, 9, 11, 13, 15 and 12 more")


def join_after_a_suspension(store, process, _, address):
    """Ranks 0 and 1 wait for rank 2, which stops them for longer than their timeout."""
    store.set(f"pid{process}", str(os.getpid()))
    store.barrier("started", process, 3)
    if process == 2:
        with pose_as(address, 2, 4) as observer:
            await_missing(observer, "rank 3")
            for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 0.3)):
                for rank in (0, 1):
                    os.kill(int(store.get(f"pid{rank}")), number)
                time.sleep(seconds)
        return results(start(address, 2, 4), start(address, 3, 4))[0]
    return outcome(address, process, 4, timeout=5)


def test_the_rendezvous_outlasts_a_suspension():
    assert run_ranks(join_after_a_suspension, 3, free_address()) == [10] * 3


def wait_in_vain(store, rank, size, address):
    warnings = collect_logs()
    return outcome(address, 1, 2, timeout=4), warnings


def test_another_service_is_reported_early_and_in_the_error():
    cases = {
        b"220 mail ready\r\n": "another service answers",
        b"": "something accepts connections and closes them",
        None: "it is stopped, or another service has the port",
    }

    def check(greeting):
        address = free_address()
        with other_service(address, greeting):
            [(error, warnings)] = run_ranks(wait_in_vain, 1, address)
        assert blame(error) == (lpcoll.TimeoutError, 0)
        assert cases[greeting] in str(error)
        assert [cases[greeting] in line for line in warnings if "cannot reach" in line] == [True]

    side_by_side(check, list(cases))


def come_late_or_wait(store, rank, size, address):
    warnings = collect_logs()
    store.barrier("started", rank, size)
    time.sleep(3.5 * (rank == 0))
    return outcome(address, rank, size), warnings


def test_a_rank_0_that_is_merely_late_is_worth_no_warning():
    assert run_ranks(come_late_or_wait, 2, free_address()) == [(3, [])] * 2


def test_a_port_in_use_fails_rank_0_before_its_timeout():
    address = free_address()
    with other_service(address):
        [error] = results(start(address, 0, 2, timeout=1e6))
    assert blame(error) == (lpcoll.Error, 0)
    assert "is in use" in str(error)


def lose_rank_0(store, rank, size, address):
    comm = lpcoll.Communicator.from_address(address, rank, size)
    store.barrier("created", rank, size)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(lpcoll.PeerError):
        comm.barrier()
    smaller = comm.shrink()
    return smaller.lost_ranks, smaller.allreduce(rank), outcome(address, smaller.rank, smaller.size)


def test_the_others_shrink_without_rank_0_and_use_its_address():
    found = run_ranks(lose_rank_0, 4, free_address(), killed=[0])
    assert found == [None, *[([0], 6, 6)] * 3]


def lead_with_few_descriptors(store, process, _, address, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 40,) * 2)
    return outcome(address, 0, size)


def test_strangers_cannot_use_up_rank_0s_descriptors():
    address = free_address()
    leader = in_thread(run_ranks, lead_with_few_descriptors, 1, address, 2)
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(dial(address))
        assert results(start(address, 1, 2), leader) == [3, [3]]


def test_more_ranks_than_descriptors_is_an_error_for_all():
    address = free_address()
    leader = in_thread(run_ranks, lead_with_few_descriptors, 1, address, 64)
    with contextlib.ExitStack() as stack:
        posing = [stack.enter_context(pose_as(address, rank, 64)) for rank in range(1, 64)]
        told = {last_words(connection)[:4] for connection in posing}
    [[error]] = results(leader)
    assert type(error) is lpcoll.Error
    assert "ulimit -n" in str(error)
    assert told == {(FAILURE, 0, 4, f"rank 0 has left the rendezvous: {error}")}


def test_the_most_ranks_all_get_everything():
    size, address = 4096, free_address()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 3 * size:
        pytest.skip("needs a higher ulimit -n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    parts = [os.urandom(rank % 4).ljust(6, b"\0") + rank.to_bytes(2, "big") for rank in range(size)]
    leader = in_thread(over_address(address, 0, size).allgather, parts[0], DEADLINE)
    with contextlib.ExitStack() as stack:
        posing = [
            stack.enter_context(pose_as(address, rank, size, parts[rank]))
            for rank in range(1, size)
        ]
        [answer] = {last_words(connection).body for connection in posing}
    assert unpack(answer) == results(leader)[0] == b"".join(parts)


def test_a_result_larger_than_the_sockets_buffers_reaches_a_slow_rank():
    address, parts = free_address(), [os.urandom(2**23) for _ in range(3)]
    ranks = [
        in_thread(over_address(address, rank, 3).allgather, parts[rank], DEADLINE)
        for rank in (0, 1)
    ]
    with pose_as(address, 2, 3, parts[2]) as slow:
        await_true(ranks[1].done)
        assert not ranks[0].done()
        assert [unpack(last_words(slow).body), *results(*ranks)] == [b"".join(parts)] * 3


def join_with_a_low_soft_limit(store, rank, size, address):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 8, hard))
    return outcome(address, rank, size)


def test_many_real_ranks_under_a_low_soft_limit():
    assert run_ranks(join_with_a_low_soft_limit, 40, free_address()) == [820] * 40

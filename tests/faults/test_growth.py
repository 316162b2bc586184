"""grow() and join(): who gets in, as which rank, and what becomes of the others."""

import os
import socket
import threading

import pytest
from fault_tools import (
    ERROR_WITHIN,
    INTERRUPT_WITHIN,
    assert_works,
    ctrl_c,
    failure_of,
    join,
    ones,
    side_by_side,
    time_to_end,
)
from grow_scenarios import (
    KEY,
    PLACED,
    TRYING,
    WAITING,
    address_of,
    await_newcomers,
    check_a_member_is_lost,
    check_a_newcomer_is_lost,
    found,
    grow_to,
    grow_until_refused,
    join_at,
    outcome,
    refusal,
)
from harness import run_ranks

import lpcoll

PORT = 50000


def admit_three(store, process, _, transport, key):
    options = {"key": key, "codec": "int8"}
    if process >= 2:
        comm = join_at(store, process, [int(process == 2)], transport=transport, **options)
    else:
        old = found(store, process, 2, transport, **options)
        await_newcomers(store, [2, 3, 4])
        comm = old.grow()
        assert (comm.rank, comm.address, old.address) == (
            process,
            *[address_of(store, process)] * 2,
        )
        with pytest.raises(ValueError, match="grow returned"):
            old.barrier()
    assert (comm.size, comm.new_ranks, comm.lost_ranks) == (5, [2, 3, 4], [])
    comm.allreduce(ones())
    assert (comm.stats().calls, comm.stats().transport) == (1, transport)
    assert comm.stats().bits_per_value < 9

    assert comm.grow() is comm
    assert (comm.new_ranks, comm.stats().calls) == ([], 2)
    return comm.allreduce(1), comm.rank


def test_newcomers_at_several_members_follow_in_their_order():
    def check(case):
        results = run_ranks(admit_three, 5, *case)
        assert results[:3] == [(5, 0), (5, 1), (5, 4)]
        assert sorted(results[3:]) == [(5, 2), (5, 3)]

    side_by_side(check, [("shm", None), ("tcp", KEY)])


def replace_the_founders(store, process, size):
    """Each process joins its predecessor, which leaves in the end. All have the same one port."""
    options = {"ports": PORT, "key": KEY}
    if process == 0:
        comm = lpcoll.Communicator.from_store(store, 0, 1, **options)
    else:
        store.get(f"turn {process}")
        comm = lpcoll.Communicator.join(f"10.77.0.{min(process, 2)}:{PORT}", **options)
    address = f"10.77.0.{process + 1}:{PORT}"
    if process < 3:
        for wanted in range(comm.size + 1, 4):
            store.set(f"turn {wanted - 1}", b"")
            comm = grow_to(comm, wanted)
        assert_works(comm)
        if process == 0:
            return comm.close()
        comm = comm.shrink()
        if process == 2:
            return comm.close()
        comm = comm.shrink()
        assert comm.size == 1
        store.set("turn 3", b"")
        comm = grow_to(comm, 2)
    assert comm.address == address
    return outcome(comm)


def test_a_job_of_one_grows_and_outlives_rank_0_on_one_port_each(lab):
    assert run_ranks(replace_the_founders, 4, hosts=lab.lan(4)) == [None, (0, 2), None, (1, 2)]


def wait_through_a_shrink(store, process, _):
    if process == 2:
        return outcome(join_at(store, process, [1]))
    comm = found(store, process, 2)
    await_newcomers(store, [2])
    return outcome(comm.shrink().grow())


def test_a_shrink_keeps_those_who_wait():
    assert run_ranks(wait_through_a_shrink, 3) == [(0, 3), (1, 3), (2, 3)]


def test_a_death_before_the_ranks_connect():
    cases = [
        lambda: check_a_newcomer_is_lost(1, WAITING),
        lambda: check_a_newcomer_is_lost(2, PLACED, key=KEY),
        lambda: check_a_member_is_lost(0, TRYING),
    ]
    side_by_side(lambda case: case(), cases)


def differ(store, process, _, key, differences):
    if process == 0:
        comm = found(store, 0, 1, key=key)
        return outcome(grow_until_refused(store, comm, range(1, 1 + len(differences))))
    return refusal(store, process, [0], **{"key": key, **differences[process - 1]})


def test_a_newcomer_that_differs_is_told_how():
    cases = {
        KEY: {
            "key: .* has another": {"key": KEY.upper()},
            "key: .* this process has none": {"key": None},
            "transport auto.*transport tcp": {"transport": "tcp"},
        },
        None: {
            "key: .* this process has one": {"key": KEY},
            "link none.*link 50mbit": {"link": "50mbit"},
        },
    }

    def check(key):
        job, *errors = run_ranks(differ, 1 + len(cases[key]), key, list(cases[key].values()))
        assert job == (0, 1)
        for words, error in zip(cases[key], errors, strict=True):
            with pytest.raises(lpcoll.MismatchError, match=f"cannot join at .*{words}"):
                raise error

    side_by_side(check, cases)


def never_grow(store, process, _):
    if process == 2:
        store.get("up")
        error = failure_of(lpcoll.Communicator.join, f"localhost:{PORT}", timeout=0.3).error
        store.set("turned away", b"")
        return error
    comm = join(store, process, 2, "auto", ports=PORT + process)
    store.set("up", b"")
    store.get("turned away")
    return outcome(comm)


def test_a_job_that_never_grows_welcomes_nobody(lab):
    *members, error = run_ranks(never_grow, 3, hosts=[lab.host("alone")] * 3)
    assert members == [(0, 2), (1, 2)]
    assert isinstance(error, lpcoll.TimeoutError)
    assert "no member answers" in str(error)


def join_from_another_host(store, process, _):
    if process < 2:
        return outcome(grow_to(found(store, process, 2), 3))
    return outcome(join_at(store, process, [1]))


def test_a_job_on_one_host_opens_to_a_host_that_only_dials_out(lab):
    first, second = lab.lan(2)
    second.drop_from("eth0", "tcp flags == syn")
    results = run_ranks(join_from_another_host, 3, hosts=[first, first, second])
    assert results == [(0, 3), (1, 3), (2, 3)]


def join_in_thread(address, **options):
    joined = []
    thread = threading.Thread(
        target=lambda: joined.append(lpcoll.Communicator.join(address, **options))
    )
    thread.start()
    return thread, joined


def lone_rank(**options):
    return lpcoll.Communicator.from_address("localhost:1", 0, 1, interface="lo", **options)


def test_one_live_address_in_a_list_is_enough():
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        comm = lone_rank()
        ports = [dead.getsockname()[1], silent.getsockname()[1], comm.address.split(":")[1]]
        typed = " 127.0.0.1:{}, 127.0.0.1:{},LocalHost:{}\n".format(*ports)
        thread, joined = join_in_thread(typed, interface="lo", timeout=ERROR_WITHIN)
        with grow_to(comm, 2):
            thread.join()
            with joined[0] as newcomer:
                assert (newcomer.rank, newcomer.new_ranks) == (1, [1])


@pytest.mark.parametrize(
    ("address", "options", "error", "words"),
    [
        ("localhost", {}, ValueError, "no port; give a member's host"),
        (["localhost:1", "tcp://localhost:1"], {}, ValueError, "bad address"),
        ([], {}, ValueError, "0 addresses"),
        (" ", {}, ValueError, "0 addresses"),
        (None, {}, TypeError, "not NoneType"),
        (("localhost", 1), {}, TypeError, "not int"),
        (b"localhost:1", {}, TypeError, "not bytes"),
        ("localhost:1", {"codec": "int99"}, ValueError, "int99"),
        ("localhost:1", {"ports": "x"}, ValueError, "ports"),
        ("localhost:1", {"key": "short"}, ValueError, "key"),
    ],
)
def test_mistakes_are_refused_at_once(address, options, error, words):
    with pytest.raises(error, match=words):
        lpcoll.Communicator.join(address, **options)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def end_waits(store, rank, size):
    before = descriptors()
    with lone_rank() as comm:
        with pytest.raises(ValueError, match="positive"):
            comm.grow(timeout=0)
        with pytest.raises(lpcoll.TimeoutError, match="for the members to call grow"):
            lpcoll.Communicator.join(comm.address, timeout=0.2)
        seconds = time_to_end(
            lambda: lpcoll.Communicator.join(comm.address), ctrl_c, KeyboardInterrupt
        )
        assert seconds < INTERRUPT_WITHIN
        assert comm.grow() is comm

        if (child := os.fork()) == 0:
            try:
                comm.grow()
            except ValueError as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(ValueError, match="closed"):
        comm.grow()
    assert descriptors() == before


def test_timeout_ctrl_c_fork_and_close_leave_nothing_behind():
    run_ranks(end_waits, 1)


def crowd_the_port(store, rank, size):
    comm = lone_rank()
    host, port = comm.address.split(":")
    before = descriptors()
    crowd = [socket.create_connection((host, int(port))) for _ in range(300)]
    for connection in crowd:  # as a newcomer begins, which then does not apply
        connection.sendall(b"lpcoll newcomer".ljust(28, b"\0"))
    thread, joined = join_in_thread(comm.address, interface="lo")
    comm = grow_to(comm, 2)
    thread.join()
    assert descriptors() - before - len(crowd) < 64 + 40  # and those of two ranks
    return crowd[-1].recv(6), joined[0].rank


def test_a_crowd_takes_few_descriptors_and_keeps_nobody_out():
    assert run_ranks(crowd_the_port, 1) == [(b"lpcoll", 1)]


def grow_alone(store, rank, size):
    comm = join(store, rank, size, "auto")
    return failure_of(comm.barrier if rank else comm.grow).error


def test_a_member_that_does_not_call_it_is_a_mismatch():
    for error in run_ranks(grow_alone, 2):
        assert isinstance(error, lpcoll.MismatchError)
        assert "grow" in str(error)

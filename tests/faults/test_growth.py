"""grow() and join(): who gets in, as which rank, and what becomes of the others."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from at_address import INFO_BYTES, WELCOME, host_and_port, message, receive
from fault_tools import (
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

# The wire format, written again.
HELLO = b"lpcoll newcomer".ljust(28, b"\0")
APPLY, PLACE, INFO, PEERS, READY, FAILED, ADMITTED, POSTPONED, REFUSED = range(32, 41)


def admit_three(store, process, _, transport, key):
    options = {"key": key, "codec": "int8"}
    if process >= 2:
        comm = join_at(store, process, [int(process == 2)], transport=transport, **options)
    else:
        old = found(store, process, 2, transport, **options)
        await_newcomers(store, [2, 3, 4])
        comm = old.grow()
        assert comm.address == old.address == address_of(store, process)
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


def lose_the_only_member(store, process, _, key):
    if process == 0:
        with found(store, 0, 1, key=key):
            return await_newcomers(store, [1])
    return failure_of(join_at, store, 1, [0], key=key, timeout=10).error


def test_a_newcomer_learns_that_nothing_listens_also_with_a_key():
    _, error = run_ranks(lose_the_only_member, 2, KEY)
    assert isinstance(error, lpcoll.PeerError)
    assert "nothing listens" in str(error)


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


def advertise_a_tunnel(store, process, _):
    if process == 2:
        return outcome(lpcoll.Communicator.join(f"10.77.0.1:{PORT}", timeout=60))
    tunnel = f"127.0.0.1:{PORT + process}"
    comm = found(store, process, 2, advertise=tunnel)
    assert comm.address == tunnel
    return outcome(grow_to(comm, 3))


def test_an_advertised_address_is_the_address_and_the_others_open_too(lab):
    first, second = lab.lan(2)
    results = run_ranks(advertise_a_tunnel, 3, hosts=[first, first, second])
    assert results == [(0, 3), (1, 3), (2, 3)]


def admit(comm, address):
    """Return the larger communicator, and that of a newcomer on another thread."""
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(lpcoll.Communicator.join, address, interface="lo", timeout=60)
        return grow_to(comm, comm.size + 1), joining.result()


def lone_rank(**options):
    return lpcoll.Communicator.from_address("localhost:1", 0, 1, interface="lo", **options)


def test_one_live_address_in_a_list_is_enough():
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        comm = lone_rank()
        ports = [dead.getsockname()[1], silent.getsockname()[1], comm.address.split(":")[1]]
        typed = " 127.0.0.1:{}, 127.0.0.1:{},LocalHost:{}\n".format(*ports)
        comm, newcomer = admit(comm, typed)
        with comm, newcomer:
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
    before = descriptors()
    crowd = [socket.create_connection(host_and_port(comm.address)) for _ in range(300)]
    for connection in crowd:  # as a newcomer begins, which then does not apply
        connection.sendall(HELLO)
    comm, newcomer = admit(comm, comm.address)
    assert descriptors() - before - len(crowd) < 64 + 40  # and those of two ranks
    return crowd[-1].recv(6), newcomer.rank


def test_a_crowd_takes_few_descriptors_and_keeps_nobody_out():
    assert run_ranks(crowd_the_port, 1) == [(b"lpcoll", 1)]


def test_a_member_of_another_version_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        address = f"localhost:{server.getsockname()[1]}"
        joining = threads.submit(lpcoll.Communicator.join, address, interface="lo", timeout=60)
        with server.accept()[0] as connection:
            assert connection.recv(len(HELLO), socket.MSG_WAITALL) == HELLO
            connection.sendall(message(WELCOME, 0, 0, version=2, text=b"version lpcoll 99"))
            with pytest.raises(lpcoll.MismatchError, match='the job has "version lpcoll 99"'):
                joining.result()


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (message(INFO, 0, 0, b"lpcoll 99".ljust(INFO_BYTES, b"\0")), REFUSED),
        (message(INFO, 0, 0, bytes(INFO_BYTES)), POSTPONED),
        (message(INFO, 0, 0, b"too short"), POSTPONED),
        (message(READY, 0, 0), POSTPONED),
        (message(INFO, 0, 0, stated=2**31), None),
        (b"no message", None),
    ],
    ids=["version", "zeros", "short", "out of turn", "long", "junk"],
)
def test_a_newcomer_that_answers_wrongly_is_left_out(answer, verdict):
    with (
        lone_rank() as comm,
        ThreadPoolExecutor() as threads,
        socket.create_connection(host_and_port(comm.address)) as connection,
    ):
        connection.sendall(HELLO + message(APPLY, 0, 0, text=b"a test"))
        assert receive(connection).kind == WELCOME
        growing = threads.submit(comm.grow)
        assert receive(connection).kind == PLACE
        connection.sendall(answer)
        if verdict == REFUSED:
            assert receive(connection).kind == PEERS
            connection.sendall(message(READY, 0, 0))
        if verdict:
            assert receive(connection).kind == verdict
        assert connection.recv(1) == b""
        assert growing.result() is comm
        assert_works(comm)


def grow_alone(store, rank, size):
    comm = join(store, rank, size, "auto")
    return failure_of(comm.barrier if rank else comm.grow).error


def test_a_member_that_does_not_call_it_is_a_mismatch():
    for error in run_ranks(grow_alone, 2):
        assert isinstance(error, lpcoll.MismatchError)
        assert "grow" in str(error)

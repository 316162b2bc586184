"""Processes that die, stop or cannot be reached, at each stage of a grow."""

import signal

from fault_tools import INTERRUPT_WITHIN, ctrl_c, die, failure_of, join, side_by_side, time_to_end
from grow_scenarios import (
    CARRIED,
    CONNECTING,
    KEY,
    PLACED,
    READY,
    VOTING,
    WAITING,
    await_newcomers,
    check_a_member_is_lost,
    check_a_newcomer_is_lost,
    found,
    grow_to,
    join_at,
    on_log,
    outcome,
    refusal,
    signal_self,
)
from harness import run_ranks

import lpcoll


def test_a_newcomer_or_a_member_is_lost_at_each_stage():
    newcomers = [
        (1, CONNECTING),
        (3, CONNECTING, signal.SIGKILL, KEY),
        *((2, stage, signal.SIGSTOP) for stage in (WAITING, PLACED, CONNECTING)),
    ]
    members = [(1, CONNECTING), (0, VOTING), (2, VOTING), (0, CARRIED)]
    cases = [
        *((check_a_newcomer_is_lost, *case) for case in newcomers),
        *((check_a_member_is_lost, *case) for case in members),
    ]
    side_by_side(lambda case: case[0](*case[1:]), cases)


def die_when_ready(store, process, _):
    if process == 2:
        on_log(READY, lambda: (store.get("counted"), die(store)))
        return join_at(store, process, [1])
    comm = found(store, process, 2)
    await_newcomers(store, [2])
    if process == 1:
        on_log(VOTING, lambda: (store.set("counted", b""), store.get("died")))
    comm = comm.grow()
    assert failure_of(comm.barrier).error.rank == 2
    return outcome(comm.shrink())


def miss_the_result_of_the_vote(store, process, _, host):
    if process == 3:
        comm = join_at(store, process, [2])
    else:
        comm = found(store, process, 3)
        await_newcomers(store, [3])
        if process == 1:
            on_log(VOTING, lambda: host.drop_from("eth0", "ip saddr 10.77.0.1"))
            comm._handle.set_timeout(1)
        comm = comm.grow(timeout=2)
    if process == 1:
        host.nft("flush ruleset")
    store.barrier("grown", process, 4)
    return outcome(comm)


def end_from_another_thread(store, process, _, how):
    if process == 1:
        on_log(CONNECTING, lambda: signal_self(signal.SIGSTOP))
        return join_at(store, process, [0])
    comm = found(store, 0, 1)
    await_newcomers(store, [1])
    return time_to_end(comm.grow, getattr(comm, how), lpcoll.Error) < INTERRUPT_WITHIN


def lose_the_sponsor(store, process, _, how):
    """The newcomer can only choose rank 2, since the others are not yet open to it."""
    if process == 3:
        return outcome(join_at(store, process, [2, 0]))
    comm = join(store, process, 3, "auto", ports=50000 + process)
    store.set(f"address {process}", comm.address if process == 2 else "localhost:50000")
    await_newcomers(store, [3])
    if process == 2:
        signal_self(how)
    return outcome(grow_to(comm.shrink(timeout=1), 3))


def lose_the_only_sponsor(store, process, _):
    if process == 1:
        return failure_of(join_at, store, process, [0])
    with found(store, 0, 1):
        return await_newcomers(store, [1])


def interrupt_a_member(store, process, _):
    if process == 3:
        on_log(CONNECTING, lambda: signal_self(signal.SIGSTOP))
        return join_at(store, process, [0])
    comm = found(store, process, 3)
    await_newcomers(store, [3])
    if process == 2:
        seconds = time_to_end(comm.grow, ctrl_c, KeyboardInterrupt)
        return seconds < INTERRUPT_WITHIN
    assert failure_of(comm.grow, timeout=2).error.rank == 2
    return outcome(comm.shrink())


def come_unreachable(store, process, _):
    if process < 2:
        comm = found(store, process, 2)
        await_newcomers(store, [2, 3])
        return outcome(grow_to(comm, 3, timeout=2))
    if process == 2:
        return refusal(store, process, [0])
    return outcome(join_at(store, process, [1]))


def test_late_deaths_lost_sponsors_interrupts_and_partitions(lab):
    def ready():
        assert run_ranks(die_when_ready, 3, killed=[2]) == [(0, 2), (1, 2), None]

    def sponsor(how, host):
        results = run_ranks(lose_the_sponsor, 4, how, hosts=[host] * 4, killed=[2])
        assert results == [(0, 3), (1, 3), None, (2, 3)]

    def only_sponsor():
        _, failure = run_ranks(lose_the_only_sponsor, 2)
        assert isinstance(failure.error, lpcoll.PeerError)
        assert "has gone" in str(failure.error)

    def interrupt():
        assert run_ranks(interrupt_a_member, 4, killed=[3]) == [(0, 2), (1, 2), True, None]

    def unreachable(hosts):
        hosts[2].drop_from("eth0", "ip saddr 10.77.0.2")
        first, second, error, last = run_ranks(come_unreachable, 4, hosts=hosts)
        assert [first, second, last] == [(0, 3), (1, 3), (2, 3)]
        assert isinstance(error, lpcoll.PeerError)
        assert "gone on without this process" in str(error)

    def missed_vote(hosts):
        results = run_ranks(miss_the_result_of_the_vote, 4, hosts[1], hosts=hosts)
        assert results == [(rank, 4) for rank in range(4)]

    def ended(how):
        assert run_ranks(end_from_another_thread, 2, how, killed=[1]) == [True, None]

    cases = [
        (missed_vote, tuple(lab.lan(4))),
        (ended, "abort"),
        (ended, "close"),
        (ready,),
        (sponsor, signal.SIGKILL, lab.host("killed")),
        (sponsor, signal.SIGSTOP, lab.host("stopped")),
        (only_sponsor,),
        (interrupt,),
        (unreachable, tuple(lab.lan(4))),
    ]
    side_by_side(lambda case: case[0](*case[1:]), cases)

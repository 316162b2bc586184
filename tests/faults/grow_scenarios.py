"""What the tests of growing share. The first processes are members, and the rest newcomers."""

import logging
import os
import signal
import time

from fault_tools import ERROR_WITHIN, assert_works, failure_of, join
from harness import DEADLINE, run_ranks

import lpcoll

KEY = "sixteen or more characters"

# What a process logs at each stage of a grow, in order.
WAITING, PLACED, CONNECTING, READY = (
    "waits to join",
    "is to be rank",
    "announces these",
    "awaits its admission",
)
TRYING, VOTING, CARRIED = "tries to grow", "votes for", "becomes rank"


def on_log(words, action):
    """Call `action` when lpcoll first logs these words. Communicators made later do log them."""
    pending = [action]
    handler = logging.Handler()
    handler.emit = lambda record: words in record.getMessage() and pending and pending.pop()()
    logger = logging.getLogger("lpcoll")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)


def signal_self(how=signal.SIGKILL):
    os.kill(os.getpid(), how)


def found(store, rank, members, transport="auto", **options):
    logging.getLogger("lpcoll").setLevel(logging.INFO)
    comm = join(store, rank, members, transport, **options)
    store.set(f"address {rank}", comm.address)
    return comm


def address_of(store, rank):
    return store.get(f"address {rank}").decode()


def join_at(store, process, sponsors, **options):
    """Join at any of these members, and tell the store once it waits."""
    on_log(WAITING, lambda: store.set(f"waiting {process}", b""))
    addresses = [address_of(store, rank) for rank in sponsors]
    return lpcoll.Communicator.join(addresses, **{"timeout": DEADLINE, **options})


def await_newcomers(store, processes):
    for process in processes:
        store.get(f"waiting {process}")


def grow_to(comm, size, **options):
    deadline = time.monotonic() + DEADLINE
    while comm.size < size:
        assert time.monotonic() < deadline
        comm = comm.grow(**options)
        time.sleep(0.01 * (comm.size < size))
    return comm


def outcome(comm):
    with comm:
        assert_works(comm)
        return comm.rank, comm.size


def lose_a_newcomer(store, process, _, members, stage, how, key):
    """The last process fails at that stage. The one before it is a newcomer too."""
    if process < members:
        comm = found(store, process, members, key=key)
        await_newcomers(store, [members, members + 1])
        began = time.monotonic()
        comm = comm.grow(timeout=2 if how == signal.SIGSTOP else None)
        assert time.monotonic() - began < 2 * ERROR_WITHIN
        assert comm.new_ranks == [members]
        return outcome(comm)
    if process == members:
        return outcome(join_at(store, process, [members - 1], key=key))
    on_log(stage, lambda: (store.set(f"waiting {process}", b""), signal_self(how)))
    return join_at(store, process, [0], key=key)


def check_a_newcomer_is_lost(members, stage, how=signal.SIGKILL, key=None):
    results = run_ranks(
        lose_a_newcomer, members + 2, members, stage, how, key, killed=[members + 1]
    )
    assert results == [*((rank, members + 1) for rank in range(members + 1)), None]


def lose_a_member(store, process, _, victim, stage):
    """One of three members dies. Newcomers know rank 0 and rank 2, and the victim's also rank 1."""
    if process >= 3:
        sponsor = 2 * (process - 3)
        comm = join_at(store, process, [sponsor, 1] if sponsor == victim else [sponsor])
    else:
        comm = found(store, process, 3)
        await_newcomers(store, [3, 4])
        if process == victim:
            on_log(stage, signal_self)
    if process < 3 and stage == CARRIED:
        comm = comm.grow()
    if process < 3 or stage == CARRIED:
        failure = failure_of(comm.barrier if stage == CARRIED else comm.grow)
        assert isinstance(failure.error, lpcoll.PeerError)
        assert failure.error.rank == victim
        comm = comm.shrink()
        assert comm.lost_ranks == [victim]
    return outcome(grow_to(comm, 4))


def check_a_member_is_lost(victim, stage):
    results = run_ranks(lose_a_member, 5, victim, stage, killed=[victim])
    assert results.pop(victim) is None
    assert results[:2] == [(0, 4), (1, 4)]
    assert sorted(results[2:]) == [(2, 4), (3, 4)]


def refusal(store, process, sponsors, **options):
    error = failure_of(join_at, store, process, sponsors, **options).error
    store.set(f"refused {process}", b"")
    return error


def grow_until_refused(store, comm, processes, **options):
    """Go on growing until those newcomers have their errors."""
    while not comm.allreduce(int(store.check([f"refused {p}" for p in processes])), op="min"):
        comm = comm.grow(**options)
        time.sleep(0.01)
    return comm

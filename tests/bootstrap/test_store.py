"""The rendezvous through a store, whatever earlier ones have left there."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import DEADLINE, DirectoryStore, run_ranks

import lpcoll
from lpcoll._bootstrap.rendezvous import over_store


class PlainStore:
    """Its `get` returns None for a missing key. It notes the traffic of the rounds."""

    def __init__(self, entries=()):
        self.entries = dict(entries)
        self.writes, self.reads = [], []
        self.changed = threading.Condition()

    def set(self, key, value):
        with self.changed:
            self.entries[key] = value
            self.writes += [(key, value)] * ("/probe/" not in key)
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            self.reads += [key] * ("/probe/" not in key)
            self.changed.notify_all()
            return self._look_up(key)

    def _look_up(self, key):
        return self.entries.get(key)

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, DEADLINE)

    def await_answer(self, rank, count=1):
        self.wait_until(lambda: sum(key.endswith(f"/{rank}") for key, _ in self.writes) >= count)


class BlockingStore(PlainStore):
    def _look_up(self, key):
        self.wait_until(lambda: key in self.entries)
        return self.entries[key]


class CheckingStore(BlockingStore):
    def check(self, keys):
        with self.changed:
            self.reads.extend(keys)
            self.changed.notify_all()
            return all(key in self.entries for key in keys)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(200) as threads:
        yield threads


def gather(store, rank, size, label=b"new", timeout=DEADLINE):
    return over_store(store, rank, size).allgather(b"%s%03d" % (label, rank), timeout)


def gathered(size, label=b"new"):
    return b"".join(b"%s%03d" % (label, rank) for rank in range(size))


def crash_states(pool):
    """Return the keys as they were after each write of a rendezvous of three ranks."""
    store = PlainStore()
    list(pool.map(lambda rank: gather(store, rank, 3, b"old"), range(3)))
    return [store.writes[:count] for count in range(len(store.writes) + 1)]


@pytest.mark.parametrize("kind", [PlainStore, BlockingStore, CheckingStore])
def test_nothing_is_taken_from_a_job_that_crashed_at_any_point(pool, kind):
    for state, size, is_leader_last in itertools.product(crash_states(pool), (2, 3, 4), (0, 1)):
        store, ranks = kind(state), []
        for rank in reversed(range(size)) if is_leader_last else range(size):
            reads = len(store.reads)
            ranks.append(pool.submit(gather, store, rank, size))
            store.wait_until(lambda store=store, reads=reads: len(store.reads) > reads)
        assert [rank.result() for rank in ranks] == [gathered(size)] * size


def test_a_dead_round_does_not_decide_who_is_blamed(pool):
    for state in crash_states(pool):
        with pytest.raises(lpcoll.TimeoutError, match=r"rank 0 of 4 .* within 0.01 s$") as caught:
            gather(CheckingStore(state), 3, 4, timeout=0.01)
        assert caught.value.rank == 0


@pytest.mark.parametrize("kind", [PlainStore, CheckingStore])
def test_every_rank_names_the_one_that_is_missing(pool, kind, caplog):
    store = kind(crash_states(pool)[-1])
    errors = [pool.submit(gather, store, rank, 4, timeout=0.6) for rank in (0, 1, 3)]
    assert [error.exception().rank for error in errors] == [2] * 3
    assert caplog.text.count("for rank 2 to create the communicator") == 3


def test_behind_a_get_that_blocks_both_suspects_are_named(pool):
    store = BlockingStore()
    leader = pool.submit(gather, store, 0, 3)
    store.wait_until(lambda: store.reads)
    with pytest.raises(lpcoll.TimeoutError, match=r"rank 0 of 3 .* blocked on rank 1's key"):
        gather(store, 2, 3, timeout=0.01)
    assert gather(store, 1, 3) == leader.result()


def test_a_rank_that_gave_up_may_come_again(pool):
    store = PlainStore()
    leader = pool.submit(gather, store, 0, 3)
    store.wait_until(lambda: store.reads)
    with pytest.raises(lpcoll.TimeoutError):
        gather(store, 1, 3, b"old", timeout=0.01)
    store.wait_until(lambda: store.reads[-1].endswith("/2"))
    again = pool.submit(gather, store, 1, 3)
    store.await_answer(1, count=2)
    assert gather(store, 2, 3) == again.result() == leader.result() == gathered(3)


def test_a_slow_rank_gets_its_result_though_the_next_round_has_begun(pool):
    store, slow = BlockingStore(), PlainStore()
    slow.get = store.get

    def answer_and_pause(key, value):
        store.set(key, value)
        if "/probe/" in key:
            return
        store.wait_until(lambda: sum(key.endswith("/all") for key, _ in store.writes) >= 3)
        store.wait_until(lambda: store.entries["lpcoll/round"].split()[2] == b"1")

    slow.set = answer_and_pause
    leader = pool.submit(lambda: [gather(store, 0, 2, label) for label in (b"one", b"two")])
    results = [gather(slow, 1, 2, b"one", timeout=10), gather(store, 1, 2, b"two", timeout=10)]
    assert results == leader.result() == [gathered(2, b"one"), gathered(2, b"two")]


def test_threads_of_one_rank_take_turns(pool):
    store = PlainStore()
    ranks = [pool.submit(gather, store, rank, 2, timeout=10) for rank in (0, 0, 0, 1, 1, 1)]
    assert [rank.result() for rank in ranks] == [gathered(2)] * 6


@pytest.mark.parametrize("sizes", [(2, 3), (3, 2)])
def test_ranks_that_disagree_on_the_size(pool, sizes):
    store = PlainStore()
    leader = pool.submit(lpcoll.Communicator.from_store, store, 0, sizes[0], timeout=0.5)
    with pytest.raises(lpcoll.MismatchError, match="rank 0 has {}, rank 1 has {}".format(*sizes)):
        lpcoll.Communicator.from_store(store, 1, sizes[1])
    assert leader.exception().rank == sizes[0] - 1


def test_traffic_is_linear_in_the_ranks(pool):
    store, size = PlainStore(), 200
    results = pool.map(lambda r: over_store(store, r, size).allgather(bytes(1536), 99), range(size))
    assert set(results) == {bytes(1536 * size)}
    answers = [key for key in store.reads if not key.endswith("/round")]
    assert len(answers) < 15 * size
    assert len(store.writes) < 15 * size
    assert max(len(value) for _, value in store.writes) < 50 * size


def crash_at_a_write(_, rank, size, path, victim, writes):
    store, countdown = DirectoryStore(path), itertools.count(writes - 1, -1)
    publish = store.set

    def publish_and_crash(key, value):
        publish(key, value)
        if rank == victim and next(countdown) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    store.set = publish_and_crash
    return lpcoll.Communicator.from_store(store, rank, size).allreduce(1)


def test_processes_start_again_after_crashes_and_with_another_size(tmp_path):
    for size, victim, writes in [(3, 0, 2), (2, 1, 1), (4, 0, 1), (3, 2, 1)]:
        others = set(range(size)) - {victim}
        with pytest.raises(AssertionError, match=f"rank {victim} died"):
            run_ranks(crash_at_a_write, size, tmp_path, victim, writes, killed=others)
        assert run_ranks(crash_at_a_write, 3, tmp_path, None, 0) == [3] * 3


class RefusingStore(BlockingStore):
    def set(self, key, value):
        if key in self.entries:
            raise RuntimeError("ALREADY_EXISTS")
        super().set(key, value)


class IgnoringStore(PlainStore):
    def set(self, key, value):
        super().set(key, self.entries.get(key, value))


@pytest.mark.parametrize("kind", [RefusingStore, IgnoringStore])
def test_a_store_that_takes_one_value_for_a_key(pool, kind):
    store = kind()
    for label in (b"one", b"two"):
        ranks = [pool.submit(gather, store, rank, 3, label) for rank in range(3)]
        assert [rank.result() for rank in ranks] == [gathered(3, label)] * 3


def test_such_a_store_names_the_missing_rank():
    with pytest.raises(lpcoll.TimeoutError, match="rank 1 of 2"):
        gather(IgnoringStore(), 0, 2, timeout=0.01)

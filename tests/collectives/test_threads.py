"""`threads=` spreads the work, and changes nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import DEADLINE, run_ranks
from oracle import ALGORITHMS, BFLOAT16, CODECS, TILE, assert_same_bits, gaussians

import lpcoll

needs_two_processors = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="threads are cut to the affinity mask"
)


def count_workers():
    names = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return sum(name.read_text() == "lpcoll-pool\n" for name in names)


def every_case(store, rank, size, threads):
    x = gaussians(size, 17 * TILE + 77)[rank]
    x[5 * TILE : 7 * TILE] = 0  # these tiles' payloads are shorter than their bound
    many = [x[i * 500 : i * 500 + 1 + i].astype(BFLOAT16 if i % 2 else float) for i in range(150)]
    results = []
    with lpcoll.Communicator.from_store(store, rank, size, threads=threads) as comm:

        def keep(result):
            results.append((result, comm.stats()))

        for codec in CODECS:
            keep(comm.allreduce(x.copy(), codec=codec, op="avg"))
        for algorithm in ALGORITHMS:
            keep(comm.iallreduce(x.copy(), codec="adaptive:tol=0.01", algorithm=algorithm).wait())
        feedback = lpcoll.ErrorFeedback()
        for _ in range(2):
            keep(comm.allreduce(x.astype(np.float16), codec="adaptive:bits=3", feedback=feedback))
        arrays = comm.allreduce([a.copy() for a in many], codec="adaptive:bits=6")
        keep(np.concatenate([a.astype(float) for a in arrays]))
        keep(comm.allgather(x, np.empty(size * x.size, x.dtype), codec="int4"))
        return results, count_workers()


@needs_two_processors
@pytest.mark.parametrize("size", [1, 3])
def test_bits_and_statistics_are_those_of_one_thread(size):
    alone, together = (run_ranks(every_case, size, threads) for threads in (1, 2))
    for (expected, no_workers), (results, workers) in zip(alone, together, strict=True):
        assert (no_workers, workers) == (0, 1)
        for (result, stats), (bits, their_stats) in zip(results, expected, strict=True):
            assert_same_bits(result, bits)
            assert stats == their_stats


def count_with_options(store, rank, size, processors, options):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:processors])
    with lpcoll.Communicator.from_store(store, rank, size, **options):
        during = count_workers()
    return during, count_workers()


@needs_two_processors
@pytest.mark.parametrize(
    ("processors", "options", "variable", "workers"),
    [
        (2, {}, "", 0),
        (2, {"threads": 64}, "", 1),
        (1, {"threads": 2}, "", 0),
        (2, {}, "2", 1),
        (2, {"threads": 1}, "2", 0),
        (2, {"threads": None}, "2", 1),
        (2, {"threads": " Auto"}, "", 0),
        (2, {}, "AUTO\r", 0),
    ],
)
def test_threads_stay_within_the_mask_and_end_on_close(processors, options, variable, workers):
    env = {"LPCOLL_THREADS": variable}
    assert run_ranks(count_with_options, 1, processors, options, env=env) == [(workers, 0)]


@pytest.fixture(scope="module")
def many_processors(tmp_path_factory):
    """The environment of processes that take the machine to have 64 processors."""
    library = tmp_path_factory.mktemp("affinity") / "many.so"
    source = """#include <string.h>
        int sched_getaffinity(int pid, size_t bytes, void *mask) {
            memset(mask, 0, bytes); memset(mask, 0xff, 8); return 0; }"""
    subprocess.run(
        ["cc", "-shared", "-o", library, "-xc", "-"], input=source, text=True, check=True
    )
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    return {**os.environ, "LD_PRELOAD": preload, "PYTHONPATH": os.pathsep.join(sys.path)}


def random_call(random, rank, size):
    """Return `call(comm, x, feedback)`, which works in place, and its array."""
    count = int(random.integers(4 * TILE, 24 * TILE))
    x = np.random.default_rng([count, rank]).standard_normal(size * count, np.float32)
    x = x.astype([np.float32, np.float32, BFLOAT16, float][random.integers(4)])
    own, root = slice(rank * count, (rank + 1) * count), int(random.integers(size))
    codec = {"codec": str(random.choice(["exact", "exact", "int8", "adaptive:bits=5", "lossless"]))}
    algorithm, op = str(random.choice(ALGORITHMS)), str(random.choice(["sum", "avg"]))
    calls = [
        *4 * [lambda c, x, f: c.allreduce(x, op=op, algorithm=algorithm, feedback=f, **codec)],
        lambda c, x, f: c.reduce(x, root, op=op, feedback=f, **codec),
        lambda c, x, f: c.reduce_scatter(x, x[own], op=op, feedback=f, **codec),
        lambda c, x, f: c.broadcast(x, root, **codec),
        lambda c, x, f: c.allgather(x[own], x, **codec),
    ]
    return calls[random.integers(len(calls))], x


def random_calls(store, rank, size, rounds):
    alone, pooled = (
        lpcoll.Communicator.from_store(store, rank, size, threads=threads, generation=i)
        for i, threads in enumerate([1, [9, 2, 32][rank % 3]])
    )
    random = np.random.default_rng(size)
    with alone, pooled:
        for _ in range(rounds):
            call, x = random_call(random, rank, size)
            with_feedback, results = random.integers(2), []
            for comm in (alone, pooled):
                feedback = lpcoll.ErrorFeedback() if with_feedback else None
                results.append(x.copy())
                for _ in range(2):
                    call(comm, results[-1], feedback)
            assert_same_bits(*results)
        return count_workers()


@pytest.mark.parametrize("hosts", [[0, 0], [0, 1], [0, 0, 0], [0, 0, 1, 1, 2]], ids=str)
def test_random_calls_in_place_give_the_bits_of_one_thread(many_processors, hosts):
    """In a new interpreter, since ranks are forked and would not load the library."""
    script = f"""from test_threads import random_calls, run_ranks
print(run_ranks(random_calls, {len(hosts)}, 20, hosts={hosts})[:2])"""
    workers = subprocess.check_output([sys.executable, "-c", script], env=many_processors)
    assert workers == b"[8, 1]\n"


AUTO_SCRIPT = """
import sys, numpy as np, harness, lpcoll, test_threads
store, rank, link = harness.DirectoryStore(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
with lpcoll.Communicator.from_store(store, rank, 2, link=link or None) as comm:
    for codec in ("exact", "int8"):
        comm.allreduce(np.ones(300_000, np.float32), codec=codec)
        print(test_threads.count_workers(), end=" ")
"""


@pytest.mark.parametrize(
    ("link", "workers"), [("", 1), ("1gbit", 0), ("18gbit", 2), ("400gbit", 4)]
)
def test_auto_starts_what_the_link_can_use_once_a_codec_needs_it(
    lab, many_processors, tmp_path, link, workers
):
    """A veth interface reports 10 Gbit/s, and one thread drives sockets at no more than 25."""
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and not quota.read_text().startswith("max"):
        pytest.skip("a quota limits the threads")
    ranks = [
        subprocess.Popen(
            host.command(sys.executable, "-c", AUTO_SCRIPT, tmp_path, str(rank), link),
            env=many_processors,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(lab.lan(2))
    ]
    assert [rank.communicate(timeout=DEADLINE)[0] for rank in ranks] == [f"0 {workers} "] * 2


def fork_beside_a_pool(store, rank, size):
    x = gaussians(1, 17 * TILE)[0]
    with lpcoll.Communicator.from_store(store, rank, size, codec="int8", threads=2) as comm:
        before = comm.allreduce(x.copy())
        child = os.fork()
        if child == 0:  # it has none of the pool's threads to wait for
            status = 1
            try:
                with pytest.raises(ValueError, match="fork"):
                    comm.allreduce(x)
                comm.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert_same_bits(comm.allreduce(x.copy()), before)


@needs_two_processors
def test_a_forked_child_leaves_the_pool_alone():
    run_ranks(fork_beside_a_pool, 1)


def count_workers_of_descendants(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size, threads=2)
    with comm.split(0):
        both = count_workers()
    with comm.shrink():
        return both, count_workers()


@needs_two_processors
def test_split_and_shrink_keep_the_threads():
    assert run_ranks(count_workers_of_descendants, 2) == [(2, 1)] * 2


def test_a_narrow_mask_is_worth_a_warning(caplog):
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(mask)])
    try:
        lpcoll.Communicator(threads=2).close()
    finally:
        os.sched_setaffinity(0, mask)
    assert "--bind-to none" in caplog.text


@pytest.mark.parametrize(
    ("threads", "error"),
    [(0, ValueError), (-1, ValueError), (2**40, ValueError), (1.5, TypeError), ("all", ValueError)],
)
def test_a_bad_number_of_threads_is_refused(threads, error):
    with pytest.raises(error, match="threads"):
        lpcoll.Communicator(threads=threads)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LPCOLL_THREADS", "many")
    with pytest.raises(ValueError, match='LPCOLL_THREADS is "many"'):
        lpcoll.Communicator()

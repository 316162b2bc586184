"""`lossless` gives the bits of `exact` in every collective, and sends fewer bytes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from harness import run_ranks
from lossless_inputs import awkward, weights
from oracle import ALGORITHMS, BFLOAT16, FLOATS, TILE, assert_same_bits

import lpcoll
from lpcoll._arrays.dtypes import REDUCIBLE

COUNT = 3 * TILE + 777


def ops_of(dtype):
    kind = np.dtype(dtype).kind
    return ["sum", "prod", *["avg"] * (kind in "fcV"), *["min", "max"] * (kind != "c")]


def assert_like_exact(comm, call, *arrays):
    """`call(codec, *arrays)` may change any of them."""
    ours, theirs = ([array.copy() for array in arrays] for _ in range(2))
    call("exact", *theirs)
    exact = comm.stats()
    call("lossless", *ours)
    stats = comm.stats()
    for got, expected in zip(ours, theirs, strict=True):
        assert_same_bits(got, expected)
    assert (stats.algorithm, stats.relative_error) == (exact.algorithm, 0)
    assert stats.bits_per_value <= exact.bits_per_value


def check_reductions(comm, dtype, op, algorithm):
    x, each = awkward(comm.rank, COUNT, dtype), awkward(comm.rank, comm.size * 20_000, dtype)
    by = {"algorithm": algorithm if algorithm in ("direct", "hierarchical") else None}
    for call, *arrays in (
        (lambda c, x: comm.allreduce(x, op=op, codec=c, algorithm=algorithm), x),
        (lambda c, x, y: comm.ireduce(x, comm.size - 1, out=y, op=op, codec=c).wait(), x, x),
        (lambda c, x, y: comm.reduce_scatter(x, y, op=op, codec=c, **by), each, x[:20_000]),
    ):
        assert_like_exact(comm, call, *arrays)


def check_moves(comm, dtype, count):
    rank, size = comm.rank, comm.size
    x, each = awkward(rank, count, dtype), awkward(rank, size * count, dtype)
    # Some slices are empty, and some have several tiles.
    sent = [count * ((2 * rank + peer) % 3) // 2 for peer in range(size)]
    received = [count * ((2 * peer + rank) % 3) // 2 for peer in range(size)]
    counts = {"send_counts": sent, "recv_counts": received}
    uneven = each[: sum(sent)], each[: sum(received)]
    for call, *arrays in (
        (lambda c, x: comm.broadcast(x, size - 1, codec=c), x),
        (lambda c, x, y: comm.allgather(x, y, codec=c), x, each),
        (lambda c, x, y: comm.allgather(x, y, codec=c, algorithm="hierarchical"), x, each),
        (lambda c, x, y: comm.alltoall(x, y, codec=c, **counts), *uneven),
        (lambda c, x, y: comm.gather(x, y, codec=c), x, each),
        (lambda c, x, y: comm.scatter(x, y, codec=c), each, x),
    ):
        assert_like_exact(comm, call, *arrays)


def check_beside_a_lossy_array(comm):
    """The shards, and so the roundings of the other array, must not move either."""

    def call(codec, *arrays):
        comm.allreduce(arrays, codec=[codec, "int4", codec])

    arrays = [weights(comm.rank, count, np.float32) for count in (COUNT, 40_001, 7)]
    ours, theirs = ([array.copy() for array in arrays] for _ in range(2))
    call("exact", *theirs)
    call("lossless", *ours)
    assert_same_bits(np.concatenate(ours), np.concatenate(theirs))


def check_feedback(comm):
    """What an earlier codec has left is paid out, and nothing new is kept."""

    def call(codec, x):
        feedback = lpcoll.ErrorFeedback()
        comm.allreduce(x.copy(), codec="int4", feedback=feedback)
        assert feedback.state_dict()["residuals"][0].any()
        comm.allreduce(x, codec=codec, feedback=feedback)
        assert not feedback.state_dict()["residuals"][0].any()

    assert_like_exact(comm, call, weights(comm.rank, COUNT))


def check_sizes(comm):
    """The communicator's codec is `lossless`."""
    x = weights(comm.rank, 8 * TILE)
    out = np.empty((comm.size, x.size), x.dtype)
    for call in (comm.allgather, comm.gather):
        call(x, out)
        assert 10 < comm.stats().bits_per_value < 11.5
    comm.allgather(x, out)
    payload = (comm.size - 1) * x.size * comm.stats().bits_per_value / 8
    assert comm.stats().bytes_sent == pytest.approx(payload, 0.01) or comm.size > 3

    noise = np.random.default_rng(comm.rank).integers(0, 2**32, 8 * TILE, np.uint32)
    for array, most in ((np.zeros(noise.size, np.float32), 0.003), (noise, 1.001)):
        comm.allreduce(array.copy(), codec="exact", algorithm="ring")
        exact = comm.stats().bytes_sent
        comm.allreduce(array.copy(), algorithm="ring")
        assert comm.stats().bytes_sent <= most * exact


def like_exact(store, rank, size, options):
    with lpcoll.Communicator.from_store(store, rank, size, codec="lossless", **options) as comm:
        algorithms = itertools.cycle((*ALGORITHMS, "auto"))
        for name in REDUCIBLE if size == 3 else ("bfloat16", "float32"):
            dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name)
            for op in ops_of(dtype):
                check_reductions(comm, dtype, op, next(algorithms))
            check_moves(comm, dtype, 20_000)
        for algorithm in ALGORITHMS:
            check_reductions(comm, BFLOAT16, "sum", algorithm)
        check_moves(comm, ml_dtypes.float8_e4m3fn, COUNT)
        for count in (0, 1, 20 * TILE):
            check_moves(comm, BFLOAT16, count)
        long = awkward(rank, 40 * TILE, BFLOAT16)
        assert_like_exact(comm, lambda c, x: comm.allreduce(x, codec=c), long)
        check_beside_a_lossy_array(comm)
        check_feedback(comm)
        if size > 1:
            check_sizes(comm)


@pytest.mark.parametrize(
    ("hosts", "options"),
    [([0], {}), ([0, 0], {"threads": 2}), ([0, 0, 0], {}), ([0, 0, 1, 1], {"threads": 2})],
    ids=["1", "2", "3", "2x2"],
)
def test_every_collective_has_the_bits_of_exact(hosts, options):
    run_ranks(like_exact, len(hosts), options, hosts=hosts if any(hosts) else None)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_simulator_has_the_bits_of_exact(dtype):
    inputs = [awkward(rank, COUNT, dtype) for rank in range(6)]
    for algorithm, op in itertools.product(ALGORITHMS, ("sum", "avg")):
        options = {"algorithm": algorithm, "op": op, "hosts": [0, 0, 1, 1, 2, 2]}
        expected = lpcoll.simulate(inputs, **options)
        assert_same_bits(lpcoll.simulate(inputs, codec="lossless", **options), expected)


@pytest.mark.parametrize("link", [None, "100gbit"])
def test_auto_adds_in_the_order_of_exact_at_every_size(link):
    chosen, options = set(), {"hosts": [0, 1, 2, 3], "link": link}
    for count in np.geomspace(1000, 60_000, 40).astype(int):
        inputs = [weights(rank, count, np.float32) for rank in range(4)]
        expected, stats = lpcoll.simulate(inputs, stats=True, **options)
        assert_same_bits(lpcoll.simulate(inputs, codec="lossless", **options), expected)
        chosen.add(stats.algorithm)
    assert len(chosen) > 1

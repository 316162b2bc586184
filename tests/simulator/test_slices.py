"""`reduce_scatter` and `allgather` in the simulator: results, peers, and the load on each link."""

import numpy as np
import pytest
from hard_inputs import alike_on_all_ranks, cancelling, heavy_tails
from oracle import (
    BFLOAT16,
    CODECS,
    assert_same_bits,
    assert_within_atol,
    gaussians,
    norm,
    relative_error,
    whole_numbers,
)

import lpcoll

# Each rank's host, and how often a lossy reduce_scatter may round a value there.
LAYOUTS = {
    "even": ([rank // 4 for rank in range(12)], 1),
    "one large host": ([0] * 9 + [1, 2, 3], 2),
    "groups": ([rank % 36 for rank in range(72)], 2),
    "groups, prime": (list(range(37)), 3),
}
on_each_layout = pytest.mark.parametrize(("hosts", "roundings"), LAYOUTS.values(), ids=LAYOUTS)

LARGE_JOBS = {
    "128 hosts of 8": [rank // 8 for rank in range(1024)],
    "one host": [0] * 1024,
    "one rank a host, prime": list(range(1021)),
    "interleaved": [rank % 24 for rank in range(1024)],
    "half on one host": [max(rank - 511, 0) for rank in range(1024)],
}


def reduce_scatter(inputs, codec, hosts, algorithm="hierarchical", **options):
    return lpcoll.simulate(inputs, codec, algorithm, hosts, collective="reduce_scatter", **options)


def allgather(inputs, codec, hosts, algorithm="hierarchical", **options):
    return lpcoll.simulate(inputs, codec, algorithm, hosts, collective="allgather", **options)


def slices_through_links(sent, hosts):
    """Return how many leave each host, and how many enter it. All slices take as many bytes."""
    of_host = np.equal.outer(np.unique(hosts), hosts).astype(np.float64)
    between = of_host @ (sent * len(hosts) * (len(hosts) - 1) / sent.sum()) @ of_host.T
    np.fill_diagonal(between, 0)
    return between.sum(axis=1), between.sum(axis=0)


@pytest.mark.many_ranks
@pytest.mark.parametrize("hosts", LARGE_JOBS.values(), ids=LARGE_JOBS)
def test_1024_ranks_have_few_peers_and_each_link_carries_the_array_once(hosts):
    size = len(hosts)
    inputs = whole_numbers(size, 3 * size)
    summed, up = reduce_scatter(inputs, "exact", hosts, "auto", traffic=True)
    gathered, down = allgather(inputs[:, :3], "exact", hosts, "auto", traffic=True)
    assert np.array_equal(summed, inputs.sum(axis=0))
    assert np.array_equal(gathered, inputs[:, :3])
    assert np.array_equal(up, down.T)

    peers = np.count_nonzero(down + down.T, axis=1).max()
    leaving, entering = slices_through_links(down, hosts)
    print(f"{peers} peers; {leaving.max() / size:.2f} arrays out, {entering.max() / size:.2f} in")
    assert peers <= 4 * size**0.5
    assert entering == pytest.approx(size - np.bincount(hosts))
    assert leaving.max() <= 1.125 * size


def test_direct_sends_a_slice_through_a_link_for_each_rank_behind_it():
    hosts = [rank // 4 for rank in range(12)]
    for algorithm, slices in (("direct", 4 * 8), ("hierarchical", 8)):
        _, stats, sent = allgather(
            gaussians(12, 5000), "int8", hosts, algorithm, stats=True, traffic=True
        )
        assert stats.bytes_sent == sent.sum() // 12
        assert np.array(slices_through_links(sent, hosts)) == pytest.approx(slices)


@pytest.mark.parametrize(
    ("hosts", "algorithm"),
    [
        ("aaaaaaaa", "direct"),
        ("abcdefgh", "direct"),
        ("aabc", "direct"),
        ("abab", "hierarchical"),
        ("aaabcde", "hierarchical"),
        ([0] * 127, "direct"),
        ([0] * 128, "hierarchical"),
        (range(127), "direct"),
        (range(128), "hierarchical"),
    ],
)
def test_what_auto_chooses(hosts, algorithm):
    inputs = whole_numbers(len(hosts), len(hosts))
    for collective in (reduce_scatter, allgather):
        assert collective(inputs, "exact", hosts, "auto", stats=True)[1].algorithm == algorithm


@on_each_layout
def test_an_allgather_has_the_bits_of_direct(hosts, roundings):
    inputs = gaussians(len(hosts), 300)
    for codec in ("int4:rounding=dither", "e5m2:scale=aps", "adaptive:tol=1e-3"):
        result = allgather(inputs, codec, hosts)
        assert_same_bits(result, allgather(inputs, codec, hosts, "direct"))
        assert 0 < norm(result - inputs) / norm(inputs) < CODECS[codec]


@on_each_layout
def test_exact_16_bit_sums_are_rounded_once(hosts, roundings):
    inputs = whole_numbers(len(hosts), 50 * len(hosts)).astype(BFLOAT16)
    expected = inputs.astype(np.float32).sum(axis=0).astype(BFLOAT16)
    assert_same_bits(reduce_scatter(inputs, "exact", hosts), expected)


@on_each_layout
def test_the_error_and_its_estimate(hosts, roundings):
    inputs = gaussians(len(hosts), 256 * len(hosts))
    once = relative_error(lpcoll.quantize(inputs[0], "int8"), inputs[:1])
    result, stats = reduce_scatter(inputs, "int8", hosts, op="avg", stats=True)
    error = relative_error(result, inputs, "avg")
    assert 0.3 < (error / once) ** 2 < roundings
    assert stats.relative_error == pytest.approx(error, rel=0.1)


@on_each_layout
@pytest.mark.parametrize("kind", [alike_on_all_ranks, cancelling, heavy_tails])
def test_the_bound_holds(hosts, roundings, kind):
    inputs = kind(np.random.default_rng(0), (len(hosts), 130 * len(hosts))).astype(np.float32)
    result = reduce_scatter(inputs, "adaptive:tol=0.1", hosts)
    exact = inputs.astype(np.float64).sum(axis=0)
    assert norm(result - exact) <= 0.1 * sum(norm(x) for x in inputs)
    assert_within_atol(reduce_scatter(inputs, "adaptive:atol=0.1", hosts), inputs, 0.1)


@on_each_layout
def test_feedback_remembers_every_rounding(hosts, roundings):
    inputs, calls = gaussians(len(hosts), 64 * len(hosts)), 16
    feedback = [lpcoll.ErrorFeedback() for _ in hosts]
    results = [reduce_scatter(inputs, "int8", hosts, feedback=feedback) for _ in range(calls)]
    assert relative_error(np.mean(results, axis=0), inputs) < 2 * CODECS["int8"] / calls


def test_shapes():
    inputs = whole_numbers(4, 24).reshape(4, 4, 6)
    assert_same_bits(allgather(inputs, "exact", 2), inputs)
    assert_same_bits(reduce_scatter(inputs, "exact", 2, op="max"), inputs.max(axis=0))
    assert allgather(inputs[:, :0], "int8", 2).shape == (4, 0, 6)
    assert reduce_scatter(inputs[:, :0], "int8", 2).shape == (0, 6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"collective": "gather"}, ValueError, "use allreduce, reduce_scatter, allgather"),
        ({"collective": "reduce_scatter"}, ValueError, "5 elements do not make 2 equal slices"),
        ({"algorithm": "ring"}, ValueError, '"ring"; use auto, direct, hierarchical$'),
        ({"algorithm": "rung"}, ValueError, '"rung"; use auto, direct, hierarchical$'),
        ({"op": "max"}, ValueError, "reduces nothing"),
        ({"feedback": [lpcoll.ErrorFeedback(), None]}, ValueError, "for reductions"),
        ({"inputs": [[np.ones(2)]] * 2}, TypeError, "not a list"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        lpcoll.simulate(**{"inputs": gaussians(2, 5), "collective": "allgather", **options})

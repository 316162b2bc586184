"""The simulator's own options, and its numerics against models in NumPy.

That it gives a real run's bits is tested in tests/mpi and test_hosts.py.
"""

import math

import ml_dtypes
import numpy as np
import pytest
from oracle import ALGORITHMS, TILE, assert_same_bits, gaussians, relative_error, whole_numbers

import lpcoll

IEEE_LIKE = {"e5m2": ml_dtypes.float8_e5m2, "e4m3": ml_dtypes.float8_e4m3}


def cast(x, name):
    return x.astype(IEEE_LIKE[name]).astype(np.float32)


def terms_by_owner(inputs):
    """Yield each shard's terms in the order in which `direct` adds them: the owner's first."""
    for owner, shard in enumerate(np.split(inputs, len(inputs), axis=1)):
        yield [shard[owner - distance] for distance in range(len(inputs))]


def aps_shift(tensor, name):
    exponent = math.ceil(math.log2(len(tensor) * float(np.abs(tensor).max())))
    return 2 ** (int(name[1]) - 1) - 1 - exponent


def aps_model(tensors, name):
    shifts = np.concatenate([np.full(t.shape[1], aps_shift(t, name)) for t in tensors])
    sums = [
        cast(sum((cast(term, name) for term in others), own), name)
        for own, *others in terms_by_owner(np.ldexp(np.hstack(tensors), shifts))
    ]
    return np.ldexp(np.concatenate(sums), -shifts)


@pytest.mark.parametrize("name", IEEE_LIKE)
@pytest.mark.parametrize("size", [2, 5])
def test_aps_is_as_published_with_an_exponent_for_each_tensor(name, size):
    tensors = [gaussians(size, 128 * size, scale=scale) for scale in (1e-9, 1, 1e12)]
    tensors[1][-1, 7] = 5000  # one rank's outlier sets the exponent of all
    results = lpcoll.simulate(list(zip(*tensors, strict=True)), f"{name}:scale=aps", "direct")
    assert_same_bits(np.concatenate(results), aps_model(tensors, name))


def test_a_plain_cast_flushes_and_overflows():
    small, large = gaussians(4, 256, scale=1e-9), np.abs(gaussians(4, 256)) * 1e6 + 1e6
    assert not lpcoll.simulate(small, "e5m2:scale=none").any()
    assert not np.isfinite(lpcoll.simulate(large, "e5m2:scale=none")).any()


def low_sum(terms):
    total = terms[0]
    for term in terms[1:]:
        total = cast(total + term, "e5m2")
    return total


def kahan_sum(terms):
    total, excess = terms[0], np.float32(0)
    for term in terms[1:]:
        corrected = cast(term - excess, "e5m2")
        before, total = total, cast(total + corrected, "e5m2")
        excess = cast(cast(total - before, "e5m2") - corrected, "e5m2")
    return total


@pytest.mark.parametrize(("accumulate", "model"), [("low", low_sum), ("kahan", kahan_sum)])
def test_narrow_accumulation(accumulate, model):
    inputs = gaussians(16, 16 * 64) + 1
    expected = np.concatenate([model(terms) for terms in terms_by_owner(cast(inputs, "e5m2"))])
    result = lpcoll.simulate(inputs, "e5m2:scale=none", "direct", accumulate=accumulate)
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_1024_ranks(algorithm):
    inputs = whole_numbers(1024, 200)
    assert np.array_equal(lpcoll.simulate(inputs, "exact", algorithm, 32), inputs.sum(axis=0))


def test_direct_keeps_the_error_flat_where_a_ring_does_not():
    for size in (4, 16, 256):
        inputs = gaussians(size, 64 * 256)
        assert relative_error(lpcoll.simulate(inputs, "int8", "direct"), inputs) < 0.009
    assert relative_error(lpcoll.simulate(inputs, "int8", "ring"), inputs) > 0.05


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("bits", [2, 2.3, 4.5, 8, 12])
def test_the_wire_never_carries_more_bits_than_asked(algorithm, bits):
    rng = np.random.default_rng(0)
    inputs = (rng.standard_cauchy((3, 3 * TILE + 777))).astype(np.float32)
    _, stats = lpcoll.simulate(inputs, f"adaptive:bits={bits}", algorithm, hosts=3, stats=True)
    assert 0.9 * bits < stats.bits_per_value <= bits


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_the_estimate_is_within_a_factor_of_two(algorithm, op):
    rng = np.random.default_rng(0)
    for size, hosts in ((2, 2), (5, 2), (8, 8)):
        shared = rng.standard_t(4, 5000)
        inputs = (rng.standard_t(4, (size, 5000)) + shared).astype(np.float32)
        for codec in ("bf16", "int8", "int3", "e4m3", "adaptive:bits=4", "adaptive:tol=1e-3"):
            result, stats = lpcoll.simulate(inputs, codec, algorithm, hosts, op=op, stats=True)
            ratio = stats.relative_error / relative_error(result, inputs, op)
            assert 0.5 < ratio < 2, (size, codec)


def test_random_rounding_depends_on_seed_and_call_and_nothing_else():
    inputs = gaussians(3, 1000)

    def bits(codec, call):
        return lpcoll.simulate(inputs, codec, call=call).tobytes()

    for codec in ("int4:rounding=stochastic", "int4:rounding=dither"):
        assert bits(codec, 5) == bits(codec, 5)
        assert len({bits(codec, 5), bits(codec, 6), bits(f"{codec}:seed=1", 5)}) == 3
    assert bits("int4", 5) == bits("int4", 6)


def test_ranks_draw_different_random_numbers():
    # The senders' errors then cancel, and leave the owner's one rounding rather than two.
    inputs, codec = np.repeat(gaussians(1, 4096), 64, axis=0), "int8:rounding=dither"
    one_rounding = relative_error(lpcoll.quantize(inputs[0], codec), inputs[:1])
    assert relative_error(lpcoll.simulate(inputs, codec, "direct"), inputs) < 1.1 * one_rounding


def test_inputs_are_spared_and_the_result_is_like_them():
    inputs = [x.reshape(20, 30).T for x in gaussians(3, 600)]
    result = lpcoll.simulate(inputs, "int8")
    assert_same_bits(result, lpcoll.simulate([x.copy() for x in inputs], "int8"))
    assert result.shape == (30, 20)
    assert np.array_equal([x.T.ravel() for x in inputs], gaussians(3, 600))


def test_a_number_of_hosts_is_filled_in_rank_order():
    inputs = gaussians(6, 1000)
    by_number = lpcoll.simulate(inputs, "int8", hosts=2)
    assert_same_bits(by_number, lpcoll.simulate(inputs, "int8", hosts="xxxyyy"))
    assert not np.array_equal(by_number, lpcoll.simulate(inputs, "int8", hosts="xyxyxy"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"inputs": []}, ValueError, "empty"),
        ({"inputs": 5}, TypeError, "list"),
        ({"inputs": np.ones(4)}, TypeError, "array for each rank"),
        ({"inputs": np.ones((1025, 1))}, ValueError, "1024"),
        ({"inputs": [np.ones(3), np.ones(4)]}, ValueError, "like the first"),
        ({"inputs": [np.ones(3), np.ones(3, np.float32)]}, ValueError, "like the first"),
        ({"inputs": [[np.ones(3)], []]}, ValueError, "as many"),
        ({"hosts": 3}, ValueError, "1 to 2 hosts"),
        ({"hosts": [0]}, ValueError, "each of 2"),
        ({"hosts": 1.5}, TypeError, "hosts must be"),
        ({"call": -1}, ValueError, "from 0"),
        ({"accumulate": "narrow"}, ValueError, "kahan"),
        ({"feedback": lpcoll.ErrorFeedback()}, ValueError, "each of 2"),
        ({"feedback": [lpcoll.ErrorFeedback()] * 2}, ValueError, "its own"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        lpcoll.simulate(**{"inputs": np.ones((2, 10)), **arguments})

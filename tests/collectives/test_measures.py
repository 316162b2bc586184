"""The sums of squares from which the training adapters judge a codec."""

import numpy as np
import pytest
from harness import run_ranks

import lpcoll
from lpcoll import _exchange
from lpcoll._measures import INPUT, PARTIAL_ERROR, RESULT, RESULT_ERROR, new_measures
from lpcoll._simulate import simulate_measured
from lpcoll._submit import submit

ALGORITHMS = ("direct", "hierarchical", "doubling", "tree", "ring")
COUNTS, CODECS = (70_001, 300, 0, 40_000), ("int6", "exact", "int8", "adaptive:bits=7")
LOSSY = (0, 3)


def gradients(rank):
    random = np.random.default_rng(rank)
    return [random.standard_normal(n, np.float32) / 10**i for i, n in enumerate(COUNTS)]


def squares(x):
    return np.square(x, dtype=np.float64).sum()


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_input_rounding_and_result_counts_once(algorithm, op):
    inputs, measures = [gradients(rank) for rank in range(6)], new_measures(len(COUNTS))
    results = simulate_measured(measures, inputs, CODECS, algorithm, hosts=3, op=op)
    assert not measures[[1, 2]].any()
    for index in LOSSY:
        terms, row = [each[index] for each in inputs], measures[index]
        exact = np.sum(terms, 0, np.float64) / (6 if op == "avg" else 1)
        error = squares(results[index] - exact)
        assert row[INPUT] == pytest.approx(squares(terms), rel=1e-5)
        assert row[RESULT] == pytest.approx(squares(exact), rel=0.01)
        assert row[PARTIAL_ERROR] + row[RESULT_ERROR] == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize(("bits", "result_bits"), [(3, 7), (7, 3)])
def test_each_rounding_has_its_own_width_and_error(bits, result_bits):
    inputs = [gradients(rank)[0] for rank in range(4)]
    mixed, narrow, wide = (new_measures(1) for _ in range(3))
    codec = f"adaptive:bits={bits}:result_bits={result_bits}"
    _, stats = simulate_measured(mixed, inputs, codec, "direct", stats=True)
    simulate_measured(narrow, inputs, f"adaptive:bits={bits}", "direct")
    simulate_measured(wide, inputs, f"adaptive:bits={result_bits}", "direct")
    assert mixed[0, PARTIAL_ERROR] == narrow[0, PARTIAL_ERROR]
    assert mixed[0, RESULT_ERROR] == pytest.approx(wide[0, RESULT_ERROR], rel=0.15)
    assert 4.95 < stats.bits_per_value <= 5


def test_result_bits_is_only_for_the_results_of_reductions():
    x, codec = gradients(0)[0], "adaptive:bits=3:result_bits=9"
    assert str(lpcoll.Codec("adaptive:result_bits=3:bits=3")) == "adaptive:bits=3"
    expected = lpcoll.quantize(x, "adaptive:bits=3")
    assert np.array_equal(lpcoll.quantize(x, codec), expected)
    assert np.array_equal(lpcoll.decode(lpcoll.encode(x, codec)), expected)
    gathered = lpcoll.simulate([x, x], codec, collective="allgather")
    assert np.array_equal(
        gathered, lpcoll.simulate([x, x], "adaptive:bits=3", collective="allgather")
    )


def real_ranks(store, rank, size):
    codecs = [*CODECS[:-1], "adaptive:bits=3:result_bits=8"]
    inputs = [gradients(each) for each in range(size)]
    shares = []
    for threads in (1, 3):
        with lpcoll.Communicator.from_store(
            store, rank, size, generation=threads, threads=threads
        ) as comm:
            for algorithm in ALGORITHMS:
                share, expected = new_measures(len(COUNTS)), new_measures(len(COUNTS))
                call = _exchange.allreduce(gradients(rank), op="avg", codec=codecs)
                results = submit(
                    comm._handle, True, *call._replace(algorithm=algorithm, measures=share)
                )
                simulated = simulate_measured(
                    expected, inputs, codecs, algorithm, call=comm.stats().calls - 1, op="avg"
                )
                assert all(map(np.array_equal, results, simulated))
                np.testing.assert_allclose(comm.allreduce(share.copy()), expected, rtol=1e-12)
                shares.append(share)
    assert np.array_equal(shares[: len(ALGORITHMS)], shares[len(ALGORITHMS) :])


def test_real_ranks_have_the_simulators_measures_on_any_threads():
    run_ranks(real_ranks, 3)

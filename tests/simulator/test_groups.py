"""`hierarchical` on so many hosts that it gathers them into groups, in the simulator."""

import numpy as np
import pytest
from hard_inputs import alike_on_all_ranks, cancelling, heavy_tails
from oracle import CODECS, gaussians, norm, relative_error, whole_numbers

import lpcoll

# Each rank's host. No number of groups divides 67, and the last has hosts of 1 to 3 ranks.
LAYOUTS = {
    "one rank a host": list(range(67)),
    "two ranks a host": [rank // 2 for rank in range(192)],
    "uneven": [rank % 70 for rank in range(100)] + list(range(0, 70, 9)),
}
on_each_layout = pytest.mark.parametrize("hosts", LAYOUTS.values(), ids=LAYOUTS)


@on_each_layout
@pytest.mark.parametrize("count", [0, 1, 5003])
def test_exact_sums(hosts, count):
    inputs = whole_numbers(len(hosts), count)
    result = lpcoll.simulate(inputs, "exact", "hierarchical", hosts)
    assert np.array_equal(result, inputs.sum(axis=0))


@pytest.mark.parametrize(
    ("size", "hosts", "roundings"), [(128, 64, 2), (130, 65, 3), (512, 512, 3)]
)
def test_groups_cost_one_more_rounding(size, hosts, roundings):
    inputs = gaussians(size, 8192)
    once = relative_error(lpcoll.quantize(inputs[0], "int8"), inputs[:1])
    result, stats = lpcoll.simulate(inputs, "int8", "hierarchical", hosts, stats=True)
    error = relative_error(result, inputs)
    # The root's own share is not rounded on the way up.
    assert roundings - 0.4 < (error / once) ** 2 < roundings + 0.1
    assert stats.relative_error == pytest.approx(error, rel=0.2)


@on_each_layout
@pytest.mark.parametrize("kind", [alike_on_all_ranks, cancelling, heavy_tails])
@pytest.mark.parametrize("tolerance", [0.3, 1e-3])
def test_the_bound_holds(hosts, kind, tolerance):
    inputs = kind(np.random.default_rng(0), (len(hosts), 5003)).astype(np.float32)
    result = lpcoll.simulate(inputs, f"adaptive:tol={tolerance}", "hierarchical", hosts)
    exact = inputs.astype(np.float64).sum(axis=0)
    assert norm(result - exact) <= tolerance * sum(norm(x) for x in inputs)


@on_each_layout
def test_feedback_remembers_all_three_roundings(hosts):
    inputs, calls = gaussians(len(hosts), 2000), 16
    feedback = [lpcoll.ErrorFeedback() for _ in hosts]
    results = [
        lpcoll.simulate(inputs, "int8", "hierarchical", hosts, feedback=feedback)
        for _ in range(calls)
    ]
    assert relative_error(np.mean(results, axis=0), inputs) < 2 * CODECS["int8"] / calls

"""Errors that average out over calls, and the state of `ErrorFeedback`."""

import pickle

import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, assert_same_bits, gaussians, relative_error

import lpcoll


def fresh(size):
    return [lpcoll.ErrorFeedback() for _ in range(size)]


def residual(feedback):
    [only] = feedback.state_dict()["residuals"]
    return only


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("family", ["int4", "e4m3", "adaptive:bits=4"])
@pytest.mark.parametrize("remedy", ["dither", "stochastic", "feedback"])
def test_the_mean_of_200_calls_has_a_fifth_of_the_error(algorithm, family, remedy):
    inputs = gaussians(3, 1000)
    codec = family if remedy == "feedback" else f"{family}:rounding={remedy}"
    feedback = fresh(3) if remedy == "feedback" else None
    results = [
        lpcoll.simulate(inputs, codec, algorithm, "aab", call, feedback=feedback)
        for call in range(200)
    ]
    mean = np.mean(results, axis=0, dtype=np.float64)
    assert relative_error(mean, inputs) <= relative_error(results[0], inputs) / 5


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("size", [2, 5, 8])
def test_residuals_hold_all_that_was_rounded_away(op, size):
    feedback, owed = fresh(size), 0
    hosts = [rank % 3 for rank in range(size)]
    for seed, algorithm in enumerate(ALGORITHMS):
        inputs = gaussians(size, 3000, seed=seed)
        result = lpcoll.simulate(inputs, "int4", algorithm, hosts, op=op, feedback=feedback)
        owed += inputs.sum(axis=0, dtype=np.float64) - result * (size if op == "avg" else 1)
        assert np.abs(owed).max() > 0.05
        assert np.allclose(sum(map(residual, feedback)), owed, rtol=0, atol=1e-4), algorithm


def test_a_run_resumes_bit_for_bit_from_a_checkpoint():
    inputs = [[x[:700], x[700:]] for x in gaussians(2, 1000)]
    running, resumed = fresh(2), fresh(2)
    first = lpcoll.simulate(inputs, "int4", feedback=running)
    checkpoint = [feedback.state_dict() for feedback in running]
    second = lpcoll.simulate(inputs, "int4", feedback=running)
    for feedback, state in zip(resumed, pickle.loads(pickle.dumps(checkpoint)), strict=True):
        feedback.load_state_dict(state)
    again = lpcoll.simulate(inputs, "int4", feedback=resumed)
    assert_same_bits(np.concatenate(again), np.concatenate(second))
    assert not np.array_equal(first[0], second[0])


def version_1_state():
    """Users have stored states like this one. It must load for ever."""
    return {"version": 1, "residuals": [np.float32([0.5, -0.25, 0]), np.float32([8])]}


def loaded():
    feedback = lpcoll.ErrorFeedback()
    feedback.load_state_dict(version_1_state())
    return feedback


def spend(feedback):
    results = lpcoll.simulate([[np.ones(3), np.ones(1)]], feedback=[feedback])
    return [list(result) for result in results]


def test_a_version_1_state_is_added_to_the_next_call_only():
    feedback = loaded()
    np.testing.assert_equal(feedback.state_dict(), version_1_state())
    assert spend(feedback) == [[1.5, 0.75, 1], [9]]
    assert spend(feedback) == [[1, 1, 1], [1]]


def test_scale_follows_a_loss_scale_and_never_leaves_inf():
    feedback = loaded()
    feedback.scale(2)
    assert spend(feedback) == [[2, 0.5, 1], [17]]
    feedback = loaded()
    feedback.scale(2.0**126)
    assert spend(feedback)[1] == [1]
    with pytest.raises(ValueError, match="finite"):
        feedback.scale(np.inf)


@pytest.mark.parametrize(
    ("state", "error", "words"),
    [
        ([], TypeError, "dict"),
        ({}, ValueError, "state_dict"),
        ({"version": 2, "residuals": []}, ValueError, "upgrade"),
        ({"version": 1, "residuals": None}, ValueError, "damaged"),
        ({"version": 1, "residuals": [[0.5]]}, ValueError, "damaged"),
        ({"version": 1, "residuals": [np.ones(3)]}, ValueError, "damaged"),
        (
            {"version": 1, "residuals": [np.float32([1]), np.float32([np.nan])]},
            ValueError,
            "finite",
        ),
    ],
)
def test_a_bad_state_leaves_the_old_one(state, error, words):
    feedback = loaded()
    with pytest.raises(error, match=words):
        feedback.load_state_dict(state)
    np.testing.assert_equal(feedback.state_dict(), version_1_state())


def test_a_refused_call_leaves_the_state():
    feedback = loaded()
    with pytest.raises(ValueError, match="int1"):
        lpcoll.simulate([[np.ones(3), np.ones(1)]], "int1", feedback=[feedback])
    np.testing.assert_equal(feedback.state_dict(), version_1_state())


def fail_the_second_call(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    feedback, x = lpcoll.ErrorFeedback(), gaussians(size)[rank]
    comm.allreduce(x.copy(), codec="int4", feedback=feedback)
    before = residual(feedback)
    store.barrier("first call", rank, size)
    with pytest.raises(lpcoll.MismatchError):
        comm.allreduce(x, codec=f"int{4 + rank}", feedback=feedback)
    return before.any(), residual(feedback).any()


def test_a_failed_call_clears_it():
    assert run_ranks(fail_the_second_call, 2) == [(True, False)] * 2

"""Reductions under `topk`: each rank selects once, and the selections are added in rank order."""

import functools

import ml_dtypes
import numpy as np
import pytest
from harness import run_ranks
from oracle import ALGORITHMS, assert_same_bits, gaussians, relative_error

import lpcoll

CODEC = "topk:density=0.0156:bits=2"
DECAYING = CODEC + ":decay=0.95"
COUNT = 75 * 4096  # several pieces, and whole blocks for each of 3 or 5 ranks


def sum_of_selections(inputs, codec=CODEC):
    return functools.reduce(np.add, [lpcoll.quantize(x, codec) for x in inputs])


def sparseloco(rounds, decay):
    """Yield each round's sum, and the ranks' residuals, as the paper's algorithm has them."""
    residuals = np.zeros_like(rounds[0])
    for inputs in rounds:
        residuals = np.float32(decay) * residuals + inputs
        sent = [lpcoll.quantize(residual, CODEC) for residual in residuals]
        residuals = residuals - sent
        yield functools.reduce(np.add, sent), residuals


def reduce_in_every_way(store, rank, size, inputs, threads):
    x, got = inputs[rank], {}
    with lpcoll.Communicator.from_store(store, rank, size, codec=DECAYING, threads=threads) as comm:
        got["sums"] = [comm.allreduce(x.copy(), algorithm=name) for name in ("auto", *ALGORITHMS)]
        got["stats"] = comm.stats()
        got["reduce"] = comm.reduce(x.copy(), root=size - 1)
        got["slice"] = comm.reduce_scatter(x, np.empty(COUNT // size, np.float32))
        got["half"] = comm.allreduce(x.astype(np.float16))
        got["list"] = comm.allreduce([x[:5000].copy(), x[:100].copy(), np.arange(9), x[:0].copy()])
        got["moved"] = comm.broadcast(x.copy()), comm.allgather(x, np.empty_like(inputs))
        feedback = lpcoll.ErrorFeedback()
        got["rounds"] = [comm.allreduce(x * k, feedback=feedback) for k in (1, -0.5, 2)]
        [got["residual"]] = feedback.state_dict()["residuals"]
    return got


@pytest.mark.parametrize(("hosts", "threads"), [("a", 1), ("aaa", 1), ("abaca", 1), ("aba", 2)])
def test_real_ranks_add_all_selections(hosts, threads):
    size = len(hosts)
    inputs = gaussians(size, COUNT)
    ranks = run_ranks(reduce_in_every_way, size, inputs, threads, hosts=list(hosts))
    expected = sum_of_selections(inputs)
    half = sum_of_selections(inputs.astype(np.float16).astype(np.float32)).astype(np.float16)
    sums, residuals = zip(*sparseloco([inputs * k for k in (1, -0.5, 2)], 0.95), strict=True)
    simulated, stats = lpcoll.simulate(inputs, CODEC, hosts=hosts, stats=True)
    assert_same_bits(simulated, expected)
    assert_same_bits(ranks[-1]["reduce"], expected)
    assert_same_bits(np.concatenate([got["slice"] for got in ranks]), expected)
    for rank, got in enumerate(ranks):
        for result in got["sums"]:
            assert_same_bits(result, expected)
        assert got["stats"].algorithm == "sparse"
        assert got["stats"].relative_error == pytest.approx(stats.relative_error)
        assert_same_bits(got["half"], half)
        assert_same_bits(got["list"][0], sum_of_selections(inputs[:, :5000]))
        assert_same_bits(got["list"][1], functools.reduce(np.add, inputs[:, :100]))
        assert_same_bits(got["list"][2], size * np.arange(9))
        assert_same_bits(got["moved"][0], inputs[0])
        assert_same_bits(got["moved"][1].ravel(), inputs.ravel())
        assert_same_bits(np.stack(got["rounds"]), np.stack(sums))
        assert_same_bits(got["residual"], residuals[-1][rank])
    if len(set(hosts)) == 1:
        assert ranks[0]["stats"].bytes_sent <= (size - 1) * 0.18 * COUNT / 8


def test_a_selection_enters_each_host_once():
    hosts = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2])
    inputs = gaussians(len(hosts), 1 << 18)
    result, sent = lpcoll.simulate(inputs, CODEC, hosts=hosts.tolist(), traffic=True)
    assert_same_bits(result, sum_of_selections(inputs))
    entering = sent[np.ix_(hosts != 0, hosts == 0)].sum()
    assert 0.15 < 8 * entering / inputs[hosts != 0].size < 0.2


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_without_decay_what_is_dropped_is_owed(op, dtype):
    feedback, owed = [lpcoll.ErrorFeedback() for _ in range(3)], 0
    for seed in range(4):
        inputs = gaussians(3, 5000, seed=seed).astype(dtype)
        result = lpcoll.simulate(inputs, CODEC, hosts="aab", op=op, feedback=feedback)
        owed += inputs.astype(float).sum(axis=0) - result.astype(float) * (3 if op == "avg" else 1)
    held = sum(each.state_dict()["residuals"][0] for each in feedback)
    assert np.allclose(held, owed, rtol=0, atol=0.1 if dtype == ml_dtypes.bfloat16 else 1e-5)


def test_overflow_is_visible_and_leaves_no_residual():
    inputs, feedback = gaussians(2, 8192), [lpcoll.ErrorFeedback() for _ in range(2)]
    inputs[1, 5000] = np.inf
    result, stats = lpcoll.simulate(inputs, DECAYING, feedback=feedback, stats=True)
    assert np.isfinite(result).tolist() == [True] * 4096 + [False] * 4096
    assert np.isnan(stats.relative_error)
    assert np.isfinite(feedback[1].state_dict()["residuals"][0]).all()


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("size", [1, 2, 17])
@pytest.mark.parametrize("common", [0, 1, 100])
def test_the_error_estimate_holds_however_alike_the_ranks_are(op, size, common):
    inputs = gaussians(size, 20000) + common * gaussians(1, 20000, seed=99)
    result, stats = lpcoll.simulate(inputs, CODEC, op=op, stats=True)
    true_error = relative_error(result * (size if op == "avg" else 1), inputs)
    assert stats.relative_error == pytest.approx(true_error, rel=0.05)


def test_a_wrong_algorithm_or_op_is_still_refused():
    with pytest.raises(ValueError, match="unknown algorithm"):
        lpcoll.simulate(gaussians(2, 100), CODEC, "rign")
    with pytest.raises(ValueError, match="needs op sum or avg"):
        lpcoll.simulate(gaussians(2, 100), CODEC, op="max")

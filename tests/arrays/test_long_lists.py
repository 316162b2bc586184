"""Lists of arrays are checked exactly, in about as many steps as they are long."""

import itertools
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import lpcoll
from lpcoll._arrays import overlap


def transposed(count):
    return [x.T for x in np.ones((count, 2, 3), np.float32)]


LISTS = {
    "transposed": lambda n: {"x": transposed(n)},
    "columns": lambda n: {"x": list(np.ones((5, n), np.float32).T)},
    "out": lambda n: {"x": transposed(n), "out": list(np.ones((6, n), np.float32).T)},
    "feedback": lambda n: {
        "x": list(np.ones((n, 4), np.float32)),
        "feedback": [lpcoll.ErrorFeedback() for _ in range(n)],
    },
}


def calls_made_by(function, **arguments):
    events = itertools.count()
    sys.setprofile(lambda *_: next(events))
    try:
        function(**arguments)
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize("arguments", LISTS.values(), ids=LISTS)
def test_ten_times_the_arrays_take_ten_times_the_steps(arguments):
    with lpcoll.Communicator() as comm:
        few, many = (calls_made_by(comm.allreduce, **arguments(count)) for count in (100, 1000))
    assert many < 11 * few


def random_view(memory, rng):
    dtype = np.dtype(rng.choice(["u1", "u2", "u4"]))
    matrix = memory[rng.integers(4) :][:512].view(dtype).reshape(16, -1)
    row, column = rng.integers(16), rng.integers(matrix.shape[1])
    rows, columns = rng.choice([-5, -2, 1, 3, 7, 16], 2)
    view = matrix[row::rows, column::columns][: rng.integers(5), : rng.integers(1, 5)]
    return view.T if rng.integers(2) else view


@pytest.mark.parametrize("runs_per_pair", [0, 10**9], ids=["by pairs", "by sorting"])
def test_overlap_is_found_to_the_byte(monkeypatch, runs_per_pair):
    monkeypatch.setattr(overlap, "_RUNS_PER_PAIR", runs_per_pair)
    memory, rng, seen = np.zeros(516, np.uint8), np.random.default_rng(0), set()
    for _ in range(500):
        views = [random_view(memory, rng) for _ in range(5)]
        expected = any(np.shares_memory(a, b) for a, b in itertools.combinations(views, 2))
        assert overlap.any_overlap(views) == expected
        seen.add(expected)
    assert seen == {True, False}


def test_dense_arrays_are_refused_just_if_an_output_meets_another_array():
    """Many lie end to end, which the core checks as one stretch, and there are few or many."""
    random, memory, verdicts = np.random.default_rng(0), np.ones(400, np.float32), set()
    with lpcoll.Communicator() as comm:
        for count in 100 * (1, 2, 3, 9, 17):
            lengths = random.integers(0, 4, count)
            starts = np.cumsum(lengths + (random.random(count) < 0.5)) - lengths
            places = np.array([starts, starts + random.choice([0, 200])])
            places[random.integers(2), random.integers(count)] = random.choice(places.ravel())
            reads, writes = np.zeros((2, memory.size), int)
            for source, target, length in zip(*places, lengths, strict=True):
                reads[source : source + length] += source != target
                writes[target : target + length] += 1
            overlaps = bool((writes * (writes + reads) > 1).any())
            x, out = ([memory[at:][:n] for at, n in zip(p, lengths, strict=True)] for p in places)
            with pytest.raises(ValueError, match="overlap") if overlaps else nullcontext():
                comm.allreduce(x, out=out)
            verdicts.add((count, overlaps))
    assert verdicts >= set(itertools.product((2, 3, 9, 17), (False, True)))


def test_one_overlap_among_many_arrays_is_refused():
    matrix = np.ones((5, 1000), np.float32)
    feedback = [lpcoll.ErrorFeedback() for _ in range(999)]
    with lpcoll.Communicator() as comm:
        with pytest.raises(ValueError, match="overlap"):
            comm.allreduce([*matrix.T, matrix[4, 500:501]])
        with pytest.raises(ValueError, match="two arrays"):
            comm.allreduce(list(matrix.T), feedback=[*feedback, feedback[500]])

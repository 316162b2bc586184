"""Ranks' inputs that are hard on a codec, each a function of a generator and a shape."""

import numpy as np


def heavy_tails(rng, shape):
    return rng.standard_cauchy(shape) ** 3


def cancelling(rng, shape):
    signs = np.resize([1, -1], shape[0])[:, None]
    return signs * rng.standard_normal(shape[1]) + 1e-5 * rng.standard_normal(shape)


def mixed_within_blocks(rng, shape):
    return rng.standard_normal(shape) * 10 ** rng.uniform(-12, 0, shape)


def mixed_across_ranks(rng, shape):
    return rng.standard_normal(shape) * 10 ** rng.uniform(-12, 0, (shape[0], 1))


def alike_on_all_ranks(rng, shape):
    """The worst case: every rank makes the same errors, and they add up."""
    return np.broadcast_to(rng.uniform(-1, 1, shape[1]), shape)


def sparse(rng, shape):
    return rng.standard_normal(shape) * (rng.random(shape) < 0.02)

"""Arrays that take `lossless` through its ways, and would show any bit that it changed."""

import numpy as np
from oracle import BFLOAT16, TILE


def awkward(seed, count, dtype):
    """Small values, then a tile of zeros, then any bits: NaNs with payloads, -0 and subnormals."""
    rng, dtype = np.random.default_rng([seed, count]), np.dtype(dtype)
    x = rng.standard_normal(count)
    x = (x if dtype.kind in "fcV" else np.abs(3 * x)).astype(dtype)
    x[TILE : 2 * TILE] = 0
    if dtype.kind != "b":
        for part in (x[100:400], x[2 * TILE : 3 * TILE]):
            part.view(np.uint8)[:] = rng.integers(0, 256, part.nbytes, np.uint8)
    if dtype.kind in "fcV":
        x[400:500] = -0.0
    return x


def weights(seed, count, dtype=BFLOAT16):
    return (0.02 * np.random.default_rng([seed, count]).standard_normal(count)).astype(dtype)


def stepped(x, step=0):
    """Return a copy in which the lowest bit of one value in a hundred has changed."""
    changed = x.copy()
    changed.reshape(-1).view(np.uint8)[step * x.itemsize :: 100 * x.itemsize] ^= 1
    return changed

"""What the tests of GPU arrays share."""

import numpy as np

import lpcoll

TILE = 16384


def connect(store, rank, size, **options):
    return lpcoll.Communicator.from_store(store, rank, size, **{"timeout": 120, **options})


def values_for(rank, count, dtype=np.float32, seed=0):
    """Return values of varied magnitude, which differ with every argument."""
    random = np.random.default_rng([rank, seed])
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return random.integers(0, 2 if dtype.kind == "b" else 100, count).astype(dtype)
    values = random.standard_normal(count) * 2.0 ** random.integers(-3, 4, count)
    return (values + 1j * values[::-1] if dtype.kind == "c" else values).astype(dtype)


def assert_same_bits(got, expected, what=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), what
    if got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got, expected, err_msg=str(what))
        raise AssertionError(f"the signs of zeros or the bits of NaNs differ: {what}")


def assert_same_state(got, expected, what=""):
    pairs = zip(got.state_dict()["residuals"], expected.state_dict()["residuals"], strict=True)
    for ours, theirs in pairs:
        assert_same_bits(ours, theirs, what)

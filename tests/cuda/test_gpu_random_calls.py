"""Random codecs on values that are hard to round: a GPU's own arithmetic must be the CPU's."""

import ml_dtypes
import numpy as np
from gpu_tools import TILE, assert_same_bits, assert_same_state, connect
from gpus import StandIn
from harness import run_ranks

import lpcoll

CALLS_FOR_A_CODEC = 4


def random_codec(random):
    blocks = f":block={2 ** random.integers(4, 10)}"
    exponent_bits = random.integers(2, 9)
    small_float = f"e{exponent_bits}m{random.integers(0, 16 - exponent_bits)}"
    names = [
        f"int{random.integers(2, 17)}{blocks}",
        small_float + random.choice([blocks, ":scale=none"]),
        f"adaptive:bits={random.integers(8, 49) / 4}",
        random.choice(["int8", "adaptive:bits=8", "bf16", "fp16", "e4m3", "mxfp8", "mxfp4"]),
    ]
    return f"{random.choice(names)}:rounding={random.choice(['nearest', 'stochastic', 'dither'])}"


def random_values(random, count, dtype, kind):
    limits = ml_dtypes.finfo(dtype)
    normal = random.standard_normal(count)
    bit_patterns = np.frombuffer(random.bytes(count * limits.bits // 8), dtype)
    kinds = [
        lambda: normal * np.repeat(10 ** random.uniform(-4, 2, count), 32)[:count],
        lambda: random.standard_cauchy(count),
        lambda: normal * (random.random(count) < 0.02),
        lambda: np.round(normal * 8) / 8,  # ties
        lambda: normal * float(limits.smallest_normal),
        lambda: normal * float(limits.max) / 4,
        lambda: np.where(np.isfinite(bit_patterns), bit_patterns, 0),
        lambda: bit_patterns,
    ]
    with np.errstate(all="ignore"):
        return kinds[kind % len(kinds)]().astype(dtype)


def random_calls(store, rank, size, gpu, codecs):
    on_gpu, on_host = (connect(store, rank, size, generation=i) for i in range(2))
    shared, own = np.random.default_rng(0), np.random.default_rng([1, rank])
    dtypes = [
        dtype for dtype in (np.float32, np.float16, ml_dtypes.bfloat16) if gpu.has_dtype(dtype)
    ]
    for _ in range(codecs):
        codec, dtype = random_codec(shared), dtypes[shared.integers(len(dtypes))]
        for _ in range(CALLS_FOR_A_CODEC):
            count, offset, kind = shared.integers([1, 0, 0], [5 * TILE, 4, 2**20]).tolist()
            algorithm = shared.choice(["direct", "ring", "doubling"])
            options = {"codec": codec, "op": shared.choice(["sum", "avg"]), "algorithm": algorithm}
            expected = random_values(own, offset + count, dtype, kind)
            x, ours, theirs = gpu.array(expected), lpcoll.ErrorFeedback(), lpcoll.ErrorFeedback()
            on_gpu.allreduce(x[offset:], feedback=ours, **options)
            on_host.allreduce(expected[offset:], feedback=theirs, **options)
            what = options, dtype, count, offset, kind
            assert_same_bits(gpu.numpy(x), expected, what)
            assert_same_state(ours, theirs, what)
    assert gpu.warnings == []


def test_random_calls_give_the_hosts_bits(gpu):
    run_ranks(random_calls, 2, gpu, 4 if isinstance(gpu, StandIn) else 150)

"""One budget for a whole array under adaptive:bits.

The reference deals an array in NumPy, as docs/payload-format.md says, and passes its tiles as
arrays of their own, which are too short to be dealt again.
"""

import ml_dtypes
import numpy as np
import pytest
from harness import ROOT, run_ranks

import lpcoll

TILE, RUN = 16384, 512
CODEC = "adaptive:bits=4"
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.complex64]


def dealt_order(count):
    runs = count // RUN if count > TILE else 0
    runs -= runs % 32 == 1
    order = []
    for place in range(runs):
        start, length = 0, runs
        for bit in range(5):
            half = (length + 1) // 2
            start, length = (start + half, length - half) if place >> bit & 1 else (start, half)
        skew = place % min(32, 2 ** ((runs // 32).bit_length() - 1))
        order.append((start + (place // 32 + skew) % length) * RUN + np.arange(RUN))
    return np.concatenate([*order, np.arange(runs * RUN, count)])


def reals(x):
    return x.view(x.real.dtype) if x.dtype.kind == "c" else x


def cut(x):
    return np.split(x, range(TILE, x.size, TILE))


def deal(x):
    return cut(reals(x)[dealt_order(reals(x).size)])


def undeal(tiles):
    dealt = np.concatenate(tiles)
    x = np.full_like(dealt, np.nan)
    x[dealt_order(x.size)] = dealt
    return x


def rounded(x, codec=CODEC):
    return undeal([lpcoll.quantize(tile, codec) for tile in deal(x)])


def gradient(rank, count, dtype=np.float32):
    """Large values first, and small ones last."""
    values = 2 * count if np.dtype(dtype).kind == "c" else count
    x = np.random.default_rng(rank).standard_normal(values) * np.geomspace(4, 0.01, values)
    return x.astype(np.float32).view(dtype) if values > count else x.astype(dtype)


def error(result, inputs):
    exact = np.sum(inputs, axis=0, dtype=np.float64)
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def gain_from_dealing(inputs):
    apart = lpcoll.simulate([cut(x) for x in inputs], CODEC, "direct")
    whole = lpcoll.simulate(list(inputs), CODEC, "direct")
    return error(whole, inputs) / error(np.concatenate(apart), inputs)


# ---- The order ----


@pytest.mark.parametrize(
    "count",
    [TILE, TILE + 1, 20_011, 2 * TILE, 100_003, 33 * TILE + 700, 33 * TILE + 1024],
)
def test_payloads_follow_the_specification(count):
    x = gradient(0, count)
    head = 32 + len(CODEC)
    tiles = b"".join(lpcoll.encode(tile, CODEC)[head:-4] for tile in deal(x))
    assert lpcoll.encode(x, CODEC)[head:-4] == tiles


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codec", [CODEC, "adaptive:bits=12:refine=1"])  # 16-bit tiles go plain
def test_values_return_to_their_places(codec, dtype):
    x = gradient(0, 50_001, dtype)
    expected = rounded(x, codec).tobytes()
    assert lpcoll.quantize(x, codec).tobytes() == expected
    assert lpcoll.decode(lpcoll.encode(x, codec)).tobytes() == expected


@pytest.mark.parametrize("algorithm", ["direct", "ring", "tree", "doubling", "hierarchical"])
@pytest.mark.parametrize(
    ("codec", "dtype", "op", "fed_back"),
    [
        (CODEC, np.float32, "sum", False),
        (CODEC, np.float32, "avg", True),
        (CODEC, np.complex64, "sum", True),
        (CODEC, ml_dtypes.bfloat16, "avg", False),
        ("adaptive:bits=3:refine=1", np.float64, "sum", True),
        ("adaptive:bits=12:refine=1", np.float16, "sum", True),
    ],
)
def test_reductions_and_their_residuals(codec, dtype, op, fed_back, algorithm):
    inputs = [gradient(rank, 70_001, dtype) for rank in range(3)]
    own, apart = ([lpcoll.ErrorFeedback() for _ in inputs] if fed_back else None for _ in range(2))
    for _ in range(1 + fed_back):
        result = lpcoll.simulate(inputs, codec, algorithm, "aab", op=op, feedback=own)
        tiles = [deal(x) for x in inputs]
        expected = lpcoll.simulate(tiles, codec, algorithm, "aab", op=op, feedback=apart)
        assert result.tobytes() == undeal(expected).tobytes()
    for feedback, reference in zip(own or (), apart or (), strict=True):
        (residual,) = feedback.state_dict()["residuals"]
        assert residual.tobytes() == undeal(reference.state_dict()["residuals"]).tobytes()


def every_collective(store, rank, size):
    count = 70_001
    slices = [[gradient(10 * r + s, count) for s in range(size)] for r in range(size)]
    x, own = np.concatenate(slices[rank]), slices[rank][0]
    with lpcoll.Communicator.from_store(store, rank, size, threads=1 + rank % 2) as comm:
        in_place = comm.allreduce([own.copy(), x.copy()], codec=CODEC, algorithm="direct")
        tiles = comm.allreduce([*deal(own), *deal(x)], codec=CODEC, algorithm="direct")
        assert np.array_equal(in_place[0], undeal(tiles[: len(cut(own))]))
        assert np.array_equal(in_place[1], undeal(tiles[len(cut(own)) :]))

        assert np.array_equal(comm.broadcast(own.copy(), 0, codec=CODEC), rounded(slices[0][0]))
        gathered = comm.allgather(own, np.empty_like(x), codec=CODEC)
        assert np.array_equal(gathered, np.concatenate([rounded(row[0]) for row in slices]))
        received = comm.alltoall(x, np.empty_like(x), codec=CODEC).reshape(size, count)
        assert np.array_equal(received[1 - rank], rounded(slices[1 - rank][rank]))
        summed = comm.reduce_scatter(x, np.empty_like(own), codec=CODEC, algorithm="direct")
        assert np.array_equal(summed, slices[rank][rank] + rounded(slices[1 - rank][rank]))


def test_real_ranks_deal_each_array_and_slice():
    run_ranks(every_collective, 2)


# ---- What it gains ----


@pytest.mark.parametrize(
    ("ranks", "count"), [(4, 65_536), (4, 70_001), (4, 300_007), (16, 100_003)]
)
@pytest.mark.parametrize("quarter", range(4))
def test_bits_go_to_the_part_with_the_energy(quarter, ranks, count):
    inputs = np.random.default_rng(0).standard_normal((ranks, count), np.float32)
    inputs[:, quarter * count // 4 : (quarter + 1) * count // 4] *= 100
    assert gain_from_dealing(inputs) < 0.2


@pytest.mark.parametrize("extra", [-900, -256, 256, 512, 768, 1024, 1536, 2048])
@pytest.mark.parametrize(("tiles", "most"), [(4, 1), (16, 0.3)])
@pytest.mark.parametrize("is_first", [True, False])
def test_no_short_tile_starves_a_large_run(is_first, tiles, most, extra):
    """These sizes leave a short tile at the array's end, or would at a shard's edge."""
    count = tiles * TILE + extra
    inputs = np.random.default_rng(0).standard_normal((4, count), np.float32)
    inputs[:, slice(count // 10) if is_first else slice(-count // 10, None)] *= 100
    assert gain_from_dealing(inputs) < most


def test_a_transformers_gradients_gain():
    inputs = np.load(ROOT / "tests/data/distilgpt2-gradients.npy")[:4]
    assert error(lpcoll.simulate(list(inputs), CODEC, "direct"), inputs) < 0.95 * 0.0157
    assert gain_from_dealing(inputs) < 0.95


@pytest.mark.parametrize(("rows", "columns"), [(256, 1024), (192, 1536), (128, 4096)])
def test_no_tile_lies_in_a_few_columns(rows, columns):
    """Here the rows of a matrix are alike, so tiles of whole rows are as good as any."""
    inputs = np.random.default_rng(0).standard_normal((4, rows, columns), np.float32)
    inputs[:, :, :RUN] *= 30
    assert gain_from_dealing(inputs.reshape(4, -1)) < 1.25


# ---- What it keeps ----


@pytest.mark.parametrize(("bits", "most"), [(4, 0.4), (8, 0.11)])
def test_small_gradients_keep_half_the_bits(bits, most):
    x = np.random.default_rng(0).standard_normal(8 * TILE, np.float32)
    x[: 2 * TILE] *= 1e12
    small = slice(2 * TILE, None)
    assert error(lpcoll.quantize(x, f"adaptive:bits={bits}")[small], [x[small]]) < most


def test_links_carry_equal_loads_within_the_bound():
    inputs = [gradient(rank, 16 * TILE) for rank in range(4)]
    _, stats, sent = lpcoll.simulate(inputs, CODEC, "direct", stats=True, traffic=True)
    links = sent[~np.eye(4, dtype=bool)]
    assert links.max() < 1.001 * links.min()
    assert 3.99 < stats.bits_per_value <= 4


@pytest.mark.parametrize("count", [16 * TILE + 700, 16 * TILE - 2000, 300_007])
def test_links_stay_about_even_where_a_shards_edge_moves(count):
    inputs = [gradient(rank, count) for rank in range(4)]
    links = lpcoll.simulate(inputs, CODEC, "direct", traffic=True)[1][~np.eye(4, dtype=bool)]
    assert links.max() < 1.02 * links.min()


def test_special_blocks_stay_to_themselves():
    inputs = [gradient(rank, 70_001) for rank in range(3)]
    for x in inputs:
        x[20_000:30_016] = 0
    inputs[0][[31, 40_000]], inputs[2][[RUN, 70_000]] = np.inf, np.nan
    result = lpcoll.simulate(inputs, CODEC, "ring")
    assert not result[20_000:30_016].any()
    blocks = np.flatnonzero(~np.isfinite(result)) // 32
    assert set(blocks) == {at // 32 for at in (31, RUN, 40_000, 70_000)}

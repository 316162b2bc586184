"""What crosses the bus, and how, by the stand-in's counters."""

import gc

import numpy as np
import pytest
from gpu_tools import TILE, assert_same_bits, connect, values_for
from harness import run_ranks

import lpcoll

MIB = 2**20


def count_a_call(store, rank, size, gpu, tiles, options):
    """Return the counters' growth in a call after the first, and the bytes sent."""
    comm = connect(store, rank, size)
    comm.allreduce(gpu.array(values_for(rank, TILE)), **options)
    feedback = None if options["codec"] == "exact" else lpcoll.ErrorFeedback()
    x, before = gpu.array(values_for(rank, tiles * TILE)), gpu.counters()
    comm.allreduce(x, feedback=feedback, **options)
    return gpu.counters(before), comm.stats().bytes_sent


@pytest.mark.parametrize(
    ("codec", "algorithm"),
    [("int8", "direct"), ("int4", "ring"), ("e4m3", "ring"), ("adaptive:bits=4", "direct")],
)
def test_only_compressed_bytes_cross_the_bus(standin, codec, algorithm):
    tiles = 96
    options = {"codec": codec, "algorithm": algorithm}
    for counted, sent in run_ranks(count_a_call, 2, standin, tiles, options):
        assert sent < 0.27 * 4 * tiles * TILE
        assert 0.99 * sent < counted.bytes_to_host < 1.01 * sent
        assert 0.99 * sent < counted.bytes_to_device < 1.03 * sent  # the jobs too
        assert counted.jobs == 3 * tiles // 2
        assert counted.launches <= counted.jobs / 16


@pytest.mark.parametrize("algorithm", ["ring", "direct", "tree", "doubling"])
def test_staging_crosses_once_each_way_and_keeps_the_stream_busy(standin, algorithm):
    tiles = 256
    options = {"codec": "exact", "algorithm": algorithm}
    for counted, _ in run_ranks(count_a_call, 3, standin, tiles, options):
        assert counted.bytes_to_host == counted.bytes_to_device == 4 * tiles * TILE
        assert counted.copies > 200
        assert counted.drying_waits < 10  # only at the end, with nothing left to fetch


def sending(store, rank, size, gpu):
    comm, x = connect(store, rank, size), gpu.array(values_for(rank, 4 * MIB))
    comm.send(x, 1) if rank == 0 else comm.recv(x)
    return gpu.counters()


def test_a_message_is_fetched_ahead_and_written_behind(standin):
    sender, receiver = run_ranks(sending, 2, standin)
    assert sender.bytes_to_host == receiver.bytes_to_device == 16 * MIB
    assert max(sender.drying_waits, receiver.drying_waits) <= 3
    assert sender.pinned_bytes == receiver.pinned_bytes == 16 * MIB


def growing_arrays(store, rank, size, gpu, has_pools):
    gpu.switches.no_pools = not has_pools
    held = []
    for generation, count in enumerate((100, 100 * TILE, 32 * MIB // 4)):
        with connect(store, rank, size, generation=generation) as comm:
            x = gpu.array(values_for(rank, count))
            comm.allreduce(x, feedback=lpcoll.ErrorFeedback())
            comm.iallreduce(x.reshape(-1, 4)[:50, 1:], codec="int8").wait()
        gc.collect()
        now = gpu.counters()
        held.append((now.pinned_bytes, now.device_bytes, now.events, now.context_depth))
    assert held == [(40 * MIB, 4 * MIB, 56, 0)] * 3


@pytest.mark.parametrize("has_pools", [True, False])
def test_memory_is_bounded_and_nothing_leaks(standin, has_pools):
    run_ranks(growing_arrays, 2, standin, has_pools)


def quantizing(store, rank, size, gpu):
    gpu.imitate_cupy()
    for dtype, codec in [
        ("f4", "int16:rounding=dither"),
        ("f2", "e2m0"),
        ("c8", "adaptive:bits=3"),
    ]:
        values = 1000 * values_for(0, 40 * TILE + 4, dtype).reshape(-1, 4)
        values[7, :2] = np.inf, np.nan
        lpcoll.quantize(gpu.array(values[:9]).T, codec)
        for view in (lambda x: x, lambda x: x[:3000].T):
            before = gpu.counters()
            rounded = lpcoll.quantize(view(gpu.array(values)), codec)
            counted = gpu.counters(before)
            assert counted.bytes_to_host + counted.bytes_to_device < rounded.memory.nbytes / 100
            assert_same_bits(gpu.numpy(rounded), lpcoll.quantize(view(values), codec), codec)
    gpu.switches.wrong_bytes = True
    for codec in ("int8:refine=1", "int5"):
        assert_same_bits(
            gpu.numpy(lpcoll.quantize(gpu.array(values).T, codec)), lpcoll.quantize(values.T, codec)
        )


def test_quantize_stays_on_the_gpu_if_it_can(standin):
    run_ranks(quantizing, 1, standin)


def timing(store, rank, size, gpu):
    from lpcoll._arrays.cuda.timing import time_kernels

    with pytest.raises(ValueError, match="no kernel serves exact"):
        time_kernels("exact", 100)
    return time_kernels("adaptive:bits=4", 2 * TILE + 5, repeats=2)


def test_the_kernels_can_be_timed(gpu):
    (seconds,) = run_ranks(timing, 1, gpu)
    assert list(seconds) == ["copy", "encode", "decode_sum", "decode"]
    assert min(seconds.values()) > 0

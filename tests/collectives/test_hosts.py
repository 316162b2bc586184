"""The bits depend on the host layout, but not on transport, vector path or floating-point mode."""

import ctypes
import platform
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import run_ranks
from oracle import (
    ALGORITHMS,
    CODECS,
    assert_same_bits,
    error_bound,
    gaussians,
    relative_error,
    whole_numbers,
)

import lpcoll

CASES = [(codec, algorithm) for codec in CODECS for algorithm in ALGORITHMS]


def reduce_cases(store, rank, size, inputs, cases, transport="auto"):
    with lpcoll.Communicator.from_store(store, rank, size, transport=transport) as comm:
        return [
            (comm.allreduce(inputs[rank].copy(), codec=codec, algorithm=algorithm), comm.stats())
            for codec, algorithm in cases
        ]


def assert_as_simulated(results, inputs, cases, hosts=None):
    for call, case in enumerate(cases):
        expected = lpcoll.simulate(inputs, *case, hosts, call)
        for of_one_rank in results:
            assert_same_bits(of_one_rank[call][0], expected)


@pytest.mark.parametrize("hosts", ["aab", "abacab", "aaaab", "abc"])
def test_every_codec_is_as_simulated_on_uneven_hosts(hosts):
    inputs = gaussians(len(hosts))
    cases = [(codec, "hierarchical") for codec in CODECS] + [("int8", a) for a in ALGORITHMS]
    results = run_ranks(reduce_cases, len(hosts), inputs, cases, hosts=list(hosts))
    assert_as_simulated(results, inputs, cases, hosts)
    for codec, (result, _) in zip(CODECS, results[0], strict=False):
        # Once to the owner and once back, however many ranks there are.
        assert relative_error(result, inputs) < error_bound(codec, 2), codec


@pytest.mark.parametrize(
    ("hosts", "algorithm", "transport"),
    [("aab", "hierarchical", "shm+tcp"), ("abc", "direct", "tcp"), ("aaa", "direct", "shm")],
)
def test_auto_fits_the_hosts(hosts, algorithm, transport):
    inputs, cases = gaussians(3, 200_000), [("int8", "auto")]
    results = run_ranks(reduce_cases, 3, inputs, cases, hosts=list(hosts))
    assert_as_simulated(results, inputs, cases, hosts)
    _, stats = results[0][0]
    assert (stats.algorithm, stats.transport) == (algorithm, transport)
    assert stats.bits_per_value == pytest.approx(8.25, abs=0.01)


def test_hierarchical_is_exact_within_a_host():
    inputs = whole_numbers(4, 5000)
    inputs[1], inputs[3] = -inputs[0], -inputs[2]
    cases = [("int4", "hierarchical")]
    for [(result, _)] in run_ranks(reduce_cases, 4, inputs, cases, hosts=list("aabb")):
        assert not result.any()


def vector_paths():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": {"avx2"}, "avx512": {"avx512bw", "avx512dq", "avx512vl"}, "neon": {"asimd"}}
    return ["scalar", *(path for path in needs if needs[path] <= flags)]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_ranks_on_different_vector_paths_agree(transport):
    env = [{"LPCOLL_VECTOR": path} for path in (vector_paths() * 3)[:3]]
    inputs = gaussians(3, 5003)
    inputs[0, 70], inputs[1, 70], inputs[2, 4000] = np.inf, -np.inf, np.nan
    results = run_ranks(reduce_cases, 3, inputs, CASES, transport, env=env)
    assert_as_simulated(results, inputs, CASES)


def flush_to_zero_and_round_up():
    """Set the mode through fenv_t, in which x86-64 keeps MXCSR at byte 28."""
    libm, environment = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(32)
    libm.fegetenv(environment)
    [mxcsr] = struct.unpack_from("I", environment, 28)
    struct.pack_into("I", environment, 28, mxcsr | 0x8000 | 0x4000 | 0x0040)
    libm.fesetenv(environment)


def declare_in_either_mode(store, rank, size):
    if rank == 1:
        flush_to_zero_and_round_up()
    with lpcoll.Communicator.from_store(store, rank, size, link="200mbit:30ms") as comm:
        return comm.allreduce(1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the mode as x86-64 does")
def test_ranks_in_different_modes_read_a_link_alike():
    assert run_ranks(declare_in_either_mode, 2) == [2, 2]


def reduce_in_another_mode(store, rank, size, inputs):
    flush_to_zero_and_round_up()
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        results = []
        for turn, (codec, algorithm) in enumerate(CASES):
            x, options = inputs[rank].copy(), {"codec": codec, "algorithm": algorithm}
            blocking = (turn + rank) % 2
            x = comm.allreduce(x, **options) if blocking else comm.iallreduce(x, **options).wait()
            results.append((x, None))
    simulated = [(lpcoll.simulate(inputs, *case, None, n), None) for n, case in enumerate(CASES)]
    assert not (inputs[rank, :1000] * np.float32(1)).any(), "the caller's mode was not restored"
    return results, simulated


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the mode as x86-64 does")
def test_the_callers_floating_point_mode_changes_nothing():
    inputs = np.hstack([gaussians(2, 1000, scale=1e-40), gaussians(2, 1000, scale=1e-36)])
    for results in run_ranks(reduce_in_another_mode, 2, inputs):
        assert_as_simulated(results, inputs, CASES)

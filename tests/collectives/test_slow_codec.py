"""A codec that is slower than the link earns one warning, which says what to set."""

import numpy as np
import pytest
from harness import run_ranks
from harness.logs import collect_logs
from oracle import gaussians

import lpcoll

# Without SIMD, rank 0 is so much the slower that it hardly ever waits for its peer.
ENV = [{"LPCOLL_VECTOR": "scalar"}, {}]


def warnings_of(store, rank, size, codec, count, link, most_calls):
    warnings = collect_logs()
    x = gaussians(1, count)[0]
    with lpcoll.Communicator.from_store(store, rank, size, link=link, threads=1) as comm:
        for _ in range(most_calls):
            comm.allreduce([x[:8].copy(), x.copy()], codec=["exact", codec])
            if comm.allreduce(np.array([len(warnings)]))[0]:
                break
        with comm.split(0) as another:
            for _ in range(6):
                another.allreduce(x.copy(), codec=codec)
    return warnings


@pytest.mark.parametrize(
    ("hosts", "link", "advice"),
    [("ab", "100gbit", "threads="), ("aa", None, "Within one host a codec saves nothing")],
)
def test_a_slow_codec_is_named_once(hosts, link, advice):
    (warning,), others = run_ranks(warnings_of, 2, "e4m3", 2**20, link, 500, hosts=hosts, env=ENV)
    assert "slowing this job down" in warning
    assert "e4m3" in warning
    assert advice in warning
    assert others == []


@pytest.mark.parametrize(
    ("codec", "count", "link"),
    [("e4m3", 2**20, "1mbit"), ("exact", 2**20, "100gbit"), ("e4m3", 2**16, "100gbit")],
)
def test_a_slow_link_an_exact_call_and_a_short_call_are_left_alone(codec, count, link):
    assert run_ranks(warnings_of, 2, codec, count, link, 6, hosts="ab", env=ENV) == [[], []]

"""A pair's frames take several interfaces, on hosts that are made of namespaces."""

import hashlib
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import DEADLINE, run_ranks
from harness.logs import collect_logs
from oracle import ALGORITHMS, gaussians

import lpcoll

ALL = "eth0,eth1,eth2"


def bytes_sent_by_interface():
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {row[0].rstrip(":"): int(row[9]) for row in rows}


def work(store, rank, size, options):
    """Return a digest of all results, each interface's share of the bytes, and the warnings."""
    warnings = collect_logs()
    x = gaussians(size, 500_001)[rank]
    digest = hashlib.sha256()
    with lpcoll.Communicator.from_store(
        store, rank, size, timeout=DEADLINE, **options[rank]
    ) as comm:
        before = bytes_sent_by_interface()
        for algorithm in ALGORITHMS:
            for codec in ("exact", "adaptive:tol=1e-3"):
                for count in (1, 3000, x.size):
                    digest.update(
                        comm.allreduce(x[:count].copy(), codec=codec, algorithm=algorithm)
                    )
        request = comm.isend(x, 1 - rank)
        received = np.empty_like(x)
        comm.recv(received, 1 - rank)
        request.wait()
        assert np.array_equal(received, gaussians(size, x.size)[1 - rank])
        comm.barrier()
        sent = {name: count - before[name] for name, count in bytes_sent_by_interface().items()}
    shares = {name: count / sum(sent.values()) for name, count in sent.items()}
    return digest.hexdigest(), {k: v for k, v in shares.items() if v > 0.01}, warnings


@pytest.fixture(scope="module")
def bits_on_one_link():
    return run_ranks(work, 2, [{"transport": "tcp"}] * 2, hosts="ab")[0][0]


@pytest.fixture
def pair(lab):
    first, second = lab.host("first"), lab.host("second")
    for i in range(3):
        lab.cable(f"eth{i}", first, [f"10.{i}.0.1/24"], second, [f"10.{i}.0.2/24"])
    return first, second


@pytest.fixture
def check(pair, bits_on_one_link):
    def run(interfaces, each=({}, {}), env=None, **options):
        results = run_ranks(work, 2, [options | own for own in each], hosts=pair, env=env)
        for digest, shares, _ in results:
            assert digest == bits_on_one_link
            even = dict.fromkeys(interfaces.split(","), 1 / len(interfaces.split(",")))
            assert shares == pytest.approx(even, abs=0.05)
        return [warning for *_, warnings in results for warning in warnings]

    return run


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, "eth0"),
        ({"interface": ALL}, ALL),
        ({"interface": ALL, "rails": 2, "threads": 2}, "eth0,eth1"),
        ({"interface": "eth2, eth0", "rails": " Auto"}, "eth0,eth2"),
        ({"interface": "eth2,eth0", "rails": 1}, "eth2"),
        ({"rails": 3}, ALL),
    ],
)
def test_the_listed_interfaces_share_the_bytes_and_change_no_bit(check, options, used):
    assert check(used, **options) == []


def test_the_variable_sets_the_rails(check):
    assert check("eth0,eth1", env={"LPCOLL_RAILS": " 2\r", "LPCOLL_INTERFACE": ALL}) == []


def test_hosts_use_what_they_have_in_common(check):
    assert check("eth0,eth2", each=[{"interface": ALL}, {"interface": "eth0,eth2"}]) == []
    assert check("eth0,eth1", each=[{"rails": 3}, {"rails": 2}], interface=ALL) == []


@pytest.mark.parametrize("packets", ["", "meta length gt 1000"], ids=["all", "large"])
def test_a_rail_that_loses_packets_is_left_out_with_a_warning(pair, check, packets):
    pair[0].drop_from("eth1", packets)
    warnings = check("eth0,eth2", interface=ALL)
    assert len(warnings) == 2  # one on each host
    assert all("over 2 of 3 rails" in warning and "eth1" in warning for warning in warnings)


def test_more_rails_than_interfaces_are_worth_a_warning(check):
    warnings = check("eth0,eth1", interface="eth0,eth1", rails=4)
    assert len(warnings) == 2
    assert all("over 2 of 4 rails" in warning for warning in warnings)


def cut_one_rail(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size, interface=ALL, timeout=2)
    comm.barrier()
    if rank == 0:
        subprocess.run(["ip", "link", "set", "eth1", "down"], check=True)
    with pytest.raises((lpcoll.TimeoutError, lpcoll.PeerError)) as caught:
        comm.allreduce(np.ones(1 << 20, np.float32))
    return caught.value.rank


def test_a_cut_rail_ends_the_call(pair):
    assert set(run_ranks(cut_one_rail, 2, hosts=pair)) <= {0, 1}


@pytest.mark.parametrize(
    ("rails", "error"),
    [(0, ValueError), (2**40, ValueError), (1.5, TypeError), ("all", ValueError)],
)
def test_a_bad_number_of_rails_is_refused(rails, error):
    with pytest.raises(error, match="rails"):
        lpcoll.Communicator(rails=rails)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LPCOLL_RAILS", "both")
    with pytest.raises(ValueError, match='LPCOLL_RAILS is "both"'):
        lpcoll.Communicator()

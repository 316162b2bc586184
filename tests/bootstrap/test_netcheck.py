"""Which pairs `info --measure` takes and whom it names, on networks that are only described."""

import itertools
import random
import re

import pytest

from lpcoll._netcheck import report, rounds
from lpcoll._netcheck.verdict import judge
from lpcoll.bench._model import Link

RATE, TRIP = 25e9, 50e-6


class Network:
    """A path has the least of its ends' rates and its own, less up to 15% of noise."""

    def __init__(self, hosts, sends=(), receives=(), paths=(), delays=(), seconds=0.4):
        self.hosts, self.time, self._seconds = hosts, 0.0, seconds
        self._rates, self._delays = [*map(dict, (sends, receives, paths))], dict(delays)
        self._noise = random.Random(hosts)

    def link(self, a, b):
        limits = (
            rates.get(key, RATE) for rates, key in zip(self._rates, (a, b, (a, b)), strict=True)
        )
        delay = sum(self._delays.get(key, 0) for key in (a, b, (a, b), (b, a)))
        return Link(min(limits) * self._noise.uniform(0.85, 1), TRIP + delay)

    def measure(self, pairs):
        busy = [host for pair in pairs for host in pair]
        assert len(set(busy)) == len(busy)
        self.time += self._seconds
        return {path: self.link(*path) for pair in pairs for path in (pair, pair[::-1])}

    def measure_paths(self):
        return rounds.measure_paths(self.hosts, self.measure, lambda: self.time)

    def named(self):
        return {(each.kind, each.host, each.peer) for each in judge(self.measure_paths()).findings}


@pytest.mark.parametrize("hosts", range(2, 17))
def test_up_to_16_hosts_every_pair_is_measured_once_and_none_is_named(hosts):
    pairs = [tuple(sorted(pair)) for each in rounds.rounds(hosts) for pair in each]
    assert sorted(pairs) == list(itertools.combinations(range(hosts), 2))
    assert Network(hosts).named() == set()


@pytest.mark.parametrize("seconds", [0.4, 10], ids=["a fast network", "a slow one"])
@pytest.mark.parametrize("hosts", [3, 4, 5, 8, 301])
def test_a_hosts_link_is_named_in_its_direction_within_a_bounded_time(hosts, seconds):
    for host in (0, hosts - 1):
        slow, sends, receives = {host: RATE / 2}, ("sends", host, None), ("receives", host, None)
        for faults, expected in (
            ({"sends": slow}, {sends}),
            ({"receives": slow}, {receives}),
            ({"sends": slow, "receives": slow}, {sends, receives}),
            ({"delays": {host: 0.005}}, {("round trip", host, None)}),
        ):
            network = Network(hosts, seconds=seconds, **faults)
            assert network.named() == expected
            assert network.time <= 40


@pytest.mark.parametrize("hosts", [2, 3, 4, 16])
def test_one_path_is_not_taken_for_a_hosts_link(hosts):
    assert Network(hosts, paths={(1, 0): RATE / 10}).named() == {("sends", 1, 0)}
    if hosts > 2:
        assert Network(hosts, delays={(0, 2): 0.01}).named() == {("round trip", 0, 2)}


def test_a_host_whose_partners_are_all_slow_is_not_named():
    network = Network(3, sends={0: RATE / 10, 1: RATE / 10})
    assert not [each for each in network.named() if each[:2] == ("receives", 2)]


def test_pairs_that_were_slow_for_a_moment_are_not_named():
    network = Network(8)
    measure = network.measure

    def disturbed(pairs):
        factor = 0.1 if network.time == 0 else 1
        return {path: Link(factor * rate, trip) for path, (rate, trip) in measure(pairs).items()}

    network.measure = disturbed
    assert network.named() == set()


def test_the_report_of_many_hosts_is_short_and_declares_the_slowest_link():
    network = Network(300, receives={217: 1e9}, delays={5: 0.02})
    text = report.describe([f"node{n}" for n in range(300)], 4, network.measure_paths())
    assert len(text.splitlines()) < 30
    assert re.search(r"the link of node217 receives at [\d.]+ [MG]bit/s", text)
    assert "the link of node5 has a round trip of 20.1 ms" in text
    declared = Link.parse(re.search(r'link="(.*)"', text)[1])
    assert declared == pytest.approx((1e9, 0.02), rel=0.15)


@pytest.mark.parametrize(("rate", "is_noted"), [(270e6, True), (100e6, False)])
def test_a_rate_that_tcps_buffers_may_limit_gets_a_note(rate, is_noted, monkeypatch, tmp_path):
    (tmp_path / "tcp_wmem").write_text("4096\t16384\t4194304\n")
    monkeypatch.setattr(report, "_SEND_BUFFERS", tmp_path / "tcp_wmem")
    text = report.describe("ab", 1, dict.fromkeys([(0, 1), (1, 0)], Link(rate, 0.1)))
    assert ("buffers of 4 MiB" in text) == is_noted

"""Several cards on each host."""

import hashlib
import os
import resource

import numpy as np
import pytest
from guest import DEVICE, MTU, counter, only_in_the_guest, run, shell
from numpy.random import default_rng  # now, since a rank may give up the right to read it

pytestmark = only_in_the_guest

COUNT = 1 << 19


def work(me, **options):
    x = default_rng(me.rank).standard_normal(COUNT, dtype=np.float32)
    digest = hashlib.sha256()
    with me.connect("verbs", **options) as comm:
        for codec in ("exact", "int8"):
            digest.update(comm.allreduce(x.copy(), codec=codec, algorithm="ring"))
        return digest.hexdigest(), comm.stats().total_bytes_sent


def shares_of(cards, body, hosts):
    """Return the ranks' digests, and each card's share of the payload by its own counter."""
    before = [counter("rcvd_pkts", card) for card in cards]
    digests, sent = zip(*run(body, hosts), strict=True)
    packets = [counter("rcvd_pkts", card) - old for card, old in zip(cards, before, strict=True)]
    assert sum(packets) >= sum(sent) / MTU
    return set(digests), [count / sum(packets) for count in packets]


@pytest.mark.parametrize("options", [{}, {"rails": 2, "threads": 2}], ids=str)
def test_isolated_rails_share_the_payload_and_change_no_bit(card_on_another_fabric, options):
    cards = DEVICE, card_on_another_fabric
    bits, on_one = shares_of(cards, lambda me: work(me, rails=1), "abc")
    digests, on_two = shares_of(cards, lambda me: work(me, **options), "abc")
    assert len(bits) == 1
    assert digests == bits
    assert on_one == [1, 0]
    assert all(0.4 <= share <= 0.6 for share in on_two), on_two


def test_cards_that_reach_each_other_share_the_payload(cards_on_a_cable):
    _, shares = shares_of(cards_on_a_cable, work, "ab")
    assert all(0.4 <= share <= 0.6 for share in shares), shares


def test_a_host_with_one_card_is_reached_on_that_card(card_on_another_fabric):
    def body(me):
        if me.rank == 1:
            os.environ["LPCOLL_VERBS_DEVICE"] = card_on_another_fabric
        return work(me)

    assert shares_of((DEVICE, card_on_another_fabric), body, "ab")[1] == [0, 1]


def test_the_ranks_of_a_host_spread_over_its_cards(card_on_another_fabric):
    _, shares = shares_of((DEVICE, card_on_another_fabric), work, "aabb")
    assert all(share > 0.25 for share in shares), shares


def test_the_conformance_suite_passes_on_two_cards(card_on_another_fabric):
    shell("build/c/test_transport_conformance verbs --rails")
    assert counter("rcvd_pkts", card_on_another_fabric) > 1000


def lock_memory_for_one_card(me):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4 << 20, 4 << 20))
    os.setuid(60001 + me.rank)


def test_ranks_with_memory_for_one_card_each_keep_to_their_own(cards_on_a_cable):
    def body(me):
        lock_memory_for_one_card(me)
        return work(me)

    _, shares = shares_of(cards_on_a_cable, body, "aabb")
    assert all(share > 0.25 for share in shares), shares

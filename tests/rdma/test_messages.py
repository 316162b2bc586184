"""Sends and receives over real verbs: beyond the bound, and past ranks that have stopped."""

import os

import pytest
from guest import only_in_the_guest, run
from messages import LEAST_BOUND, random_traffic, talk_past_stopped_ranks

pytestmark = only_in_the_guest


def test_messages_beyond_the_bound_keep_their_order():
    def body(me):
        os.environ.update(LEAST_BOUND)
        with me.connect("verbs") as comm:
            random_traffic(comm, seed=1, messages=100, tag_count=20)
            me.barrier()

    run(body, "abc")


@pytest.mark.parametrize("rails", [1, 2])
def test_messages_pass_stopped_ranks_that_hold_every_slot(cards_on_a_cable, rails):
    def body(me):
        with me.connect("verbs", rails=rails) as comm:
            talk_past_stopped_ranks(comm, me, backlog=60)

    run(body, "abcdefgh")

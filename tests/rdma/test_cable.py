"""Two cards with a cable between them."""

import os

import numpy as np
from guest import (
    cards_on_a_cable,  # noqa: F401
    counter,
    only_in_the_guest,
    run,
)

pytestmark = only_in_the_guest


def test_frames_cross_the_cable(cards_on_a_cable):  # noqa: F811
    def body(me):
        os.environ["LPCOLL_VERBS_DEVICE"] = cards_on_a_cable[me.rank]
        with me.connect("verbs") as comm:
            assert (comm.allreduce(np.ones(1 << 18, np.float32)) == 2).all()

    run(body, "ab")
    assert all(counter("rcvd_pkts", card) >= 256 for card in cards_on_a_cable)

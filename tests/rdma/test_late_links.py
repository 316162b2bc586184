"""Pairs that try verbs after set-up, while other pairs have frames on the same card."""

import os

import numpy as np
from guest import (
    DEVICE,
    card_on_another_fabric,  # noqa: F401
    only_in_the_guest,
    run,
)

pytestmark = only_in_the_guest


def test_p2p_goes_on_while_another_pair_finds_no_way(card_on_another_fabric):  # noqa: F811
    count = 1 << 18

    def body(me):
        os.environ["LPCOLL_VERBS_DEVICE"] = card_on_another_fabric if me.rank == 1 else DEVICE
        with me.connect("auto") as comm:
            peers = [peer for peer in range(me.size) if peer != me.rank]
            sends = [comm.isend(np.full(count, me.rank, np.int32), peer) for peer in peers]
            for peer in peers:
                received = np.empty(count, np.int32)
                comm.recv(received, peer)
                assert (received == peer).all()
            transports = [send.stats().transport for send in sends]
            me.barrier()
            return transports

    assert run(body, "abc") == [["ipoib", "verbs"], ["ipoib", "ipoib"], ["verbs", "ipoib"]]

"""Two cards with a cable between them, and what can go wrong with it."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from guest import counter, only_in_the_guest, run, shell
from harness.logs import collect_logs

import lpcoll

pytestmark = only_in_the_guest


def connect(me, cards, transport="verbs", **options):
    os.environ["LPCOLL_VERBS_DEVICE"] = cards[me.rank]
    return me.connect(transport, **options)


def sum_ones(comm):
    assert (comm.allreduce(np.ones(1 << 20, np.float32)) == comm.size).all()


def test_frames_cross_the_cable(cards_on_a_cable):
    def body(me):
        with connect(me, cards_on_a_cable) as comm:
            sum_ones(comm)

    run(body, "ab")
    assert all(counter("rcvd_pkts", card) >= 1024 for card in cards_on_a_cable)


def cut():
    """Frames go to an address that nobody has, so neither card is told. The control links take
    another way."""
    for end in (1, 2):
        shell(f"ip neigh replace 203.0.113.{3 - end} lladdr 02:00:00:00:00:01 dev veth{end}")


def mend():
    for end in (1, 2):
        shell(f"ip neigh delete 203.0.113.{3 - end} dev veth{end}")


def test_a_cut_cable_is_reported_by_the_card(cards_on_a_cable):
    def body(me):
        os.environ["LPCOLL_VERBS_RETRY_SECONDS"] = "1"
        comm = connect(me, cards_on_a_cable)
        sum_ones(comm)
        me.barrier()
        if me.rank == 0:
            cut()
            me.set("cut", b"")
        me.get("cut")
        with pytest.raises(lpcoll.PeerError, match="its card does not answer"):
            sum_ones(comm)

    run(body, "ab")


def test_a_call_outlasts_ten_seconds_without_a_cable(cards_on_a_cable):
    def body(me):
        with connect(me, cards_on_a_cable) as comm:
            me.barrier()
            if me.rank == 0:
                cut()
                me.set("cut", b"")
            me.get("cut")
            request = comm.iallreduce(np.ones(1 << 20, np.float32))
            if me.rank == 0:
                time.sleep(10)
                assert not request.test()
                mend()
            assert (request.wait() == 2).all()

    run(body, "ab")


def test_a_switch_with_a_smaller_mtu_is_found_in_set_up(cards_on_a_cable):
    def body(me):
        warnings = collect_logs()
        with connect(me, cards_on_a_cable, "auto") as comm:
            sum_ones(comm)
            return comm.stats().transport, warnings

    for end in ("veth1", "veth2"):  # tbf drops what is larger than its burst
        shell(f"tc qdisc add dev {end} root tbf rate 10gbit limit 1m burst 1600")
    for transport, (warning,) in run(body, "ab"):
        assert "verbs" not in transport
        assert "active port for verbs" in warning
        assert "MTU" in warning


@pytest.mark.parametrize("threads", [1, 2])
def test_a_stopped_peer_is_named(threads):
    def body(me):
        comm = me.connect("verbs", timeout=15, threads=threads)
        me.set(f"pid-{me.rank}", str(os.getpid()).encode())
        me.barrier()
        if me.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(lpcoll.TimeoutError, match="does not answer") as caught:
            sum_ones(comm)
        me.set(f"failed-{me.rank}", b"")
        me.get(f"failed-{1 - me.rank}")
        if me.rank == 0:
            os.kill(int(me.get("pid-2")), signal.SIGKILL)
        return caught.value.rank

    assert run(body, "abc") == [2, 2, None]


def test_a_peer_that_goes_on_again_loses_nothing():
    def body(me):
        with me.connect("verbs") as comm:
            me.set(f"pid-{me.rank}", str(os.getpid()).encode())
            me.barrier()
            request = comm.iallreduce(np.ones(1 << 20, np.float32))
            if me.rank == 0:
                os.kill(int(me.get("pid-1")), signal.SIGSTOP)
                time.sleep(3)
                os.kill(int(me.get("pid-1")), signal.SIGCONT)
            assert (request.wait() == 2).all()

    run(body, "ab")


def test_a_sender_that_closes_in_an_outage_loses_no_message(cards_on_a_cable):
    def body(me):
        with connect(me, cards_on_a_cable) as comm:
            x = np.full(100, me.rank)
            for turn in range(2):
                if me.rank == 1:
                    comm.recv(x, None)
                    assert (x == turn).all()
                    me.set(f"received {turn}", b"")
                    continue
                if turn == 1:
                    me.get("received 0")
                    cut()
                    threading.Timer(14, mend).start()
                comm.send(x + turn, 1)

    run(body, "ab")


def test_a_suspension_is_no_timeout():
    def body(me):
        with me.connect("verbs", timeout=10) as comm:
            me.set(f"pid-{me.rank}", str(os.getpid()).encode())
            me.barrier()
            if me.rank == 0:
                time.sleep(1)
                pids = f"{os.getpid()} {int(me.get('pid-1'))}"
                shell(f"kill -{signal.SIGSTOP:d} {pids}; sleep 11; kill -{signal.SIGCONT:d} {pids}")
                time.sleep(1)
            sum_ones(comm)

    run(body, "ab")


def test_resets_of_all_sockets_do_no_harm():
    def body(me):
        with me.connect("verbs", ports=50000 + me.rank) as comm:
            for turn in range(2):
                if me.rank == 1:
                    comm.recv(np.ones(1 << 18), 0)
                else:
                    time.sleep(4 * turn)
                    comm.send(np.ones(1 << 18), 1)
                sum_ones(comm)
                if me.rank == turn == 0:
                    ends = "state established '( sport = :50000 or sport = :50001 )'"
                    assert len(shell(f"ss -HtK {ends}").splitlines()) == 3

    run(body, "ab")

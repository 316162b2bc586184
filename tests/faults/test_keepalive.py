"""Idle connections are probed, so that a NAT remembers them."""

import time

import pytest
from fault_tools import TRANSPORTS, assert_works, join, ones, side_by_side
from harness import run_ranks
from network_faults import connections

import lpcoll

FORGETS_AFTER = 4


def swap_messages(comm):
    sent = comm.isend(ones() * comm.rank, 1 - comm.rank)
    comm.recv(received := ones(), 1 - comm.rank)
    sent.wait()
    assert (received == 1 - comm.rank).all()


def list_connections(store, rank, size, transport, options):
    comm = join(store, rank, size, transport, **options)
    swap_messages(comm)
    # Both ranks may have dialled, and the spare connection closes a moment later.
    deadline = time.monotonic() + 5
    while len(found := connections()) > 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    store.barrier("listed", rank, size)
    return found


def intervals(transport="tcp", env=None, hosts=None, **options):
    """Return each rank's, after checking that probes end no outage before TCP would."""
    by_rank = run_ranks(list_connections, 2, transport, options, env=env, hosts=hosts)
    for connection in by_rank[0] + by_rank[1]:
        assert connection.is_kept_alive
        assert connection.idle == connection.interval
        assert (connection.limit_ms / 1000 or connection.probes * connection.interval) > 15 * 60
    return [sorted(connection.idle for connection in found) for found in by_rank]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_connection_is_probed_at_least_once_a_minute(lab, transport):
    assert intervals(transport, hosts=[lab.host("alone")] * 2) == [[5, 60, 60]] * 2


def test_a_shorter_interval_of_the_system_stands(lab):
    hosts = lab.lan(2)
    hosts[1].run("echo 3 >/proc/sys/net/ipv4/tcp_keepalive_time")
    assert intervals(hosts=hosts) == [[5, 60, 60], [3, 3, 3]]


def test_the_interval_can_be_set():
    assert intervals(keepalive=1.5) == [[2, 2, 2]] * 2
    assert intervals(keepalive=float("inf")) == [[5, 32767, 32767]] * 2
    env = [{"LPCOLL_KEEPALIVE": " 2 Min\r"}, {"LPCOLL_KEEPALIVE": "30s"}]
    assert intervals(env=env) == [[5, 120, 120], [5, 30, 30]]
    assert intervals(env=env, keepalive=7) == [[5, 7, 7]] * 2


@pytest.mark.parametrize("name", ["keepalive", "peer_timeout"])
def test_a_bad_time_is_refused(monkeypatch, name):
    for value in (0, -1, float("nan")):
        with pytest.raises(ValueError, match=f"{name} must be a positive"):
            lpcoll.Communicator(**{name: value})
    with pytest.raises(TypeError, match=name):
        lpcoll.Communicator(**{name: "30"})
    for text in ("0", "-5", "soon", "1,5", "30 days"):
        monkeypatch.setenv(f"LPCOLL_{name.upper()}", text)
        with pytest.raises(ValueError, match=f'LPCOLL_{name.upper()} is "{text}"'):
            lpcoll.Communicator()


def forget_idle_connections(host):
    rules = "iif lo accept", "ct state established accept", "tcp flags syn accept", "drop"
    host.nft(
        "add table ip nat",
        "add chain ip nat in { type filter hook input priority 0; }",
        *(f"add rule ip nat in {rule}" for rule in rules),
    )
    settings = "/proc/sys/net/netfilter/nf_conntrack_tcp"
    host.run(f"echo {FORGETS_AFTER} >{settings}_timeout_established", f"echo 0 >{settings}_loose")


def pause(store, rank, size, keepalive):
    comm = join(store, rank, size, "tcp", timeout=5, keepalive=keepalive)
    swap_messages(comm)
    time.sleep(2 * FORGETS_AFTER)
    try:
        assert_works(comm)
        swap_messages(comm)
    except lpcoll.TimeoutError:
        return "forgotten"
    return "remembered"


def test_a_nat_that_forgets_idle_connections(lab):
    def check(keepalive):
        hosts = lab.lan(2)
        forget_idle_connections(hosts[1])
        return set(run_ranks(pause, 2, keepalive, hosts=hosts))

    assert side_by_side(check, [1, 60]) == {1: {"remembered"}, 60: {"forgotten"}}

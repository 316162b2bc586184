"""A rendezvous at an address between emulated hosts, each with its own idea of the names."""

import os
import signal
import socket
import time

import pytest
from at_address import await_true, blame, in_thread, outcome, results, start
from harness import run_ranks
from harness.hosts import take_files

import lpcoll

LOCALHOST = "127.0.0.1 localhost\n"


def take_names(store, rank, hosts):
    """Return this process's own /etc/hosts. Its name server is on its own loopback."""
    contents = {"/etc/hosts": LOCALHOST + hosts, "/etc/resolv.conf": "nameserver 127.0.0.1\n"}
    return take_files(contents, store.path / f"etc{rank}")["/etc/hosts"]


def meet_at_each(store, rank, size, addresses):
    own = "127.0.1.1 host1\n"  # as Debian has it
    others = "10.77.0.1 host1\nfd00::1 six\n10.77.0.9 several\n10.77.0.1 several\n"
    take_names(store, rank, own if rank == 0 else others)
    return [outcome(address, rank, size) for address in addresses]


def test_names_and_addresses_of_both_families(lab):
    hosts = lab.lan(3)
    for number, host in enumerate(hosts, 1):
        host.address("eth0", f"fd00::{number}/64", f"fe80::{number}/64")
    names = ["host1", "HOST1", "six", "several", "10.77.0.1", "[fd00::1]", "[fe80::1%eth0]"]
    addresses = [f"{name}:29400" for name in names]
    assert run_ranks(meet_at_each, 3, addresses, hosts=hosts) == [[6] * len(names)] * 3


def meet_at(store, rank, size, address):
    return outcome(address, rank, size)


def test_the_address_of_a_nat_in_front_of_rank_0(lab):
    first, second = lab.lan(2)
    second.run("ip route add 10.88.0.1 via 10.77.0.1")
    first.nft(
        "add table ip nat",
        "add chain ip nat in { type nat hook prerouting priority -100; }",
        "add rule ip nat in ip daddr 10.88.0.1 dnat to 10.77.0.1",
    )
    assert run_ranks(meet_at, 2, "10.88.0.1:29400", hosts=[first, second]) == [3, 3]


def meet_once_the_name_is_right(store, rank, size):
    hosts = take_names(store, rank, "")
    joining = start("host1:29400", rank, size)
    if rank == 1:
        with socket.create_server(("10.77.0.2", 29400)) as stale:
            time.sleep(0.3)
            hosts.write_text(LOCALHOST + "10.77.0.2 host1\n")
            stale.accept()[0].close()
        hosts.write_text(LOCALHOST + "10.77.0.1 host1\n")
    return results(joining)[0]


def test_a_name_that_resolves_late_and_then_moves(lab):
    assert run_ranks(meet_once_the_name_is_right, 2, hosts=lab.lan(2)) == [3, 3]


def ask_a_silent_name_server(store, rank, size):
    take_names(store, rank, "")
    unknown = outcome("nowhere:29400", 1, 2, timeout=2)
    os.environ["RES_OPTIONS"] = "timeout:30 attempts:5"
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        in_thread(lambda: server.recv(512) and os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            outcome("nowhere:29400", 1, 2)
        return unknown, outcome("nowhere:29400", 1, 2, timeout=0.2)


def test_a_name_that_does_not_resolve_outlasts_neither_the_timeout_nor_ctrl_c(lab):
    [(unknown, silent)] = run_ranks(ask_a_silent_name_server, 1, hosts=[lab.host("one")])
    assert blame(unknown) == blame(silent) == (lpcoll.TimeoutError, 0)
    assert "nowhere:29400 for rank 0 (the name does not resolve: " in str(unknown)
    assert "no answer from the resolver" not in str(unknown)
    assert "no answer from the resolver" in str(silent)


def both_be_rank_0(store, rank, size):
    take_names(store, rank, "10.77.0.1 host1\n")
    return outcome("host1:29400", 0, 2)


def test_two_of_rank_0_on_different_hosts(lab):
    for error in run_ranks(both_be_rank_0, 2, hosts=lab.lan(2)):
        assert blame(error) == (lpcoll.MismatchError, 0)
        assert "on host1 and process" in str(error)


def listeners_of(store, rank, size, addresses):
    def listening():
        rows = []
        for table in ("tcp", "tcp6"):
            with open(f"/proc/self/net/{table}") as lines:
                rows += [line.split() for line in lines]
        ends = [row[1].split(":") for row in rows if row[3] == "0A"]
        return sorted(host for host, port in ends if int(port, 16) == 29400)

    take_names(store, rank, "10.77.0.1 host1\n")
    found = []
    for address, count in addresses:
        leader = start(address, 0, 2)
        await_true(lambda count=count: len(listening()) >= count)
        found.append(listening())
        assert results(start(address, 1, 2), leader) == [3, 3]
        assert listening() == []
    return found


def test_rank_0_listens_on_all_interfaces_only_for_a_name(lab):
    addresses = [("127.0.0.1:29400", 1), ("localhost:29400", 2), ("10.77.0.1:29400", 1)]
    [found] = run_ranks(listeners_of, 1, [*addresses, ("host1:29400", 2)], hosts=lab.lan(1))
    loopback, loopback6 = "0100007F", "0" * 24 + "01000000"
    assert found == [[loopback], [loopback6, loopback], ["01004D0A"], ["0" * 8, "0" * 32]]


def dial_with_rank_0s_port(store, rank, size):
    with open("/proc/sys/net/ipv4/ip_local_port_range", "w") as ports:
        ports.write("40000 40000")
    return outcome("127.0.0.1:40000", 1, 2, timeout=0.3, ports=29000)


def test_a_socket_that_connects_to_itself_is_not_taken_for_a_service(lab):
    [error] = run_ranks(dial_with_rank_0s_port, 1, hosts=[lab.host("one")])
    assert str(error).endswith("(127.0.0.1:40000: nothing listens)")

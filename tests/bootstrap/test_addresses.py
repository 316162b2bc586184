"""Ranks find a path to each other on awkward networks, which are made of namespaces."""

import contextlib
import fcntl
import os
import re
import select
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from harness import DEADLINE, IMPORTABLE, run, run_ranks

import lpcoll

COUNT = 100_000


class Trip(NamedTuple):
    transport: str
    carriers: list[str]  # the interfaces whose own counters show the payload


def bytes_sent_by_interface():
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {row[0].rstrip(":"): int(row[9]) for row in rows}


def make_trip(store, rank, size, options):
    """Return how a correct all-reduce travelled, or the error of creating the communicator."""
    try:
        comm = lpcoll.Communicator.from_store(store, rank, size, **options[rank])
    except (lpcoll.Error, ValueError) as error:
        return error
    with comm:
        before = bytes_sent_by_interface()
        result = comm.allreduce(np.full(COUNT, rank + 1, np.float32))
        assert np.all(result == sum(range(1, size + 1)))
        comm.barrier()
        after = bytes_sent_by_interface()
        carriers = [name for name in after if after[name] - before[name] >= 2 * COUNT]
        return Trip(comm.stats().transport, carriers)


def trips(hosts, env=None, each=None, killed=(), **options):
    options = [{"timeout": DEADLINE, **options, **own} for own in each or [{}] * len(hosts)]
    return run_ranks(make_trip, len(options), options, hosts=hosts, env=env, killed=killed)


def over(interface, transport="tcp"):
    return [Trip(transport, [interface])] * 2


@pytest.fixture
def pair(lab):
    return lab.host("first"), lab.host("second")


@pytest.fixture
def two_cables(lab, pair):
    first, second = pair
    lab.cable("eth0", first, ["10.1.0.1/24"], second, ["10.1.0.2/24"])
    lab.cable("eth1", first, ["10.2.0.1/24", "fd00::1/64"], second, ["10.2.0.2/24", "fd00::2/64"])
    return pair


def test_a_host_name_that_resolves_to_loopback_does_no_harm(lab, tmp_path):
    (tmp_path / "hosts").write_text("127.0.1.1 host1 host2\n")
    (tmp_path / "store").mkdir()
    program = (
        "import socket, sys, lpcoll, harness\n"
        "store = harness.DirectoryStore(sys.argv[1])\n"
        "comm = lpcoll.Communicator.from_store(store, int(sys.argv[2]), 2)\n"
        "print(socket.gethostbyname(socket.gethostname()), comm.allreduce(1))"
    )
    with_hosts_file = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'

    def run_on(rank, host):
        wrapper = host.command("unshare", "--mount", "sh", "-c", with_hosts_file, "sh")
        command = [*wrapper, sys.executable, "-c", program, tmp_path / "store", rank]
        done = run(*command, env=IMPORTABLE)
        return done.stdout or done.stderr

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_on, [0, 1], lab.lan(2))) == ["127.0.1.1 2\n"] * 2


def test_a_docker0_with_the_same_address_on_both_hosts_is_passed_over(lab, pair):
    for number, host in enumerate(pair):
        lab.cable("docker0", host, ["172.17.0.1/16"], lab.host(f"container{number}"), [])
    lab.cable("eth0", pair[0], ["10.1.0.1/24"], pair[1], ["10.1.0.2/24"])
    assert trips(pair) == over("eth0")


def test_an_address_that_drops_packets_is_passed_over(two_cables):
    assert trips(two_cables) == over("eth0")
    for host in two_cables:
        host.drop_from("eth0", "meta l4proto tcp")
    assert trips(two_cables) == over("eth1")


def test_ipv6_only(lab, pair):
    lab.cable("eth0", pair[0], ["2001:db8::1/64"], pair[1], ["2001:db8::2/64"])
    assert trips(pair) == over("eth0")


def test_link_local_only(lab, pair):
    lab.cable("eth0", pair[0], ["fe80::1/64"], pair[1], ["fe80::2/64"])
    assert trips(pair) == over("eth0")


def test_link_local_only_where_the_first_link_leads_elsewhere(lab, pair):
    for number, host in enumerate(pair):
        lab.cable("eth0", host, [], lab.host(f"outsider{number}"), [])
    lab.cable("eth1", pair[0], ["fe80::1/64"], pair[1], ["fe80::2/64"])
    assert trips(pair) == over("eth1")


def test_ranks_of_one_host_need_only_loopback(lab):
    host = lab.host("offline")
    assert trips([host, host], transport="tcp") == over("lo")


def test_hosts_with_no_path_say_so(pair):
    _, second = trips(pair, killed=[0])  # rank 0, which is dialled, can only wait
    assert isinstance(second, lpcoll.PeerError)
    assert "cannot reach rank 0 on first" in str(second)
    assert "LPCOLL_INTERFACE" in str(second)


def test_the_interface_is_chosen_by_name_range_or_variable(two_cables):
    for choice in ("eth1", "10.2.0.0/16", "fd00::/8", "ib7,eth1"):
        assert trips(two_cables, interface=choice) == over("eth1"), choice
    assert trips(two_cables, interface="ib7,eth1,eth0", rails=1) == over("eth1")
    env = {"LPCOLL_INTERFACE": "eth1"}
    assert trips(two_cables, env) == over("eth1")
    assert trips(two_cables, env, interface="eth0") == over("eth0")


def test_settings_mean_the_same_however_they_are_typed(two_cables):
    each = [
        {"interface": "ib7, ETH1", "ports": "5000 - 5010", "advertise": " 10.2.0.1 : 5000 "},
        {"interface": "\t10.2.0.0/16\r\n", "ports": " 5000\r", "advertise": "[FD00::2]\r"},
    ]
    assert trips(two_cables, each=each) == over("eth1")
    env = {"LPCOLL_INTERFACE": "Eth1\r", "LPCOLL_PORTS": "5000-5010\r", "LPCOLL_ADVERTISE": "\r"}
    assert trips(two_cables, {**env, "LPCOLL_IPOIB_INTERFACE": " ETH1\r"}) == over("eth1", "ipoib")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("ports", text) for text in ("50 00", "5000 -", "- 5000", "5010 - 5000", "1-2-3", "0")),
        *(("advertise", text) for text in ("10.0. 0.1", "10.0.0.1:", "::1" + " " * 70 + "x")),
        ("transport", "t cp"),
    ],
)
def test_a_malformed_setting_is_quoted(option, value):
    with pytest.raises(ValueError, match=re.escape(f'"{value}"')):
        lpcoll.Communicator(**{option: value})


def test_an_interface_that_one_host_lacks_is_an_error_on_both(two_cables):
    first, second = trips(two_cables, each=[{}, {"interface": "eth9"}])
    assert isinstance(second, ValueError)
    assert "eth1 10.2.0.2/24" in str(second)
    assert isinstance(first, lpcoll.PeerError)
    assert first.rank == 1
    assert "eth9" in str(first)


def listening_sockets(store, rank, size, options):
    with lpcoll.Communicator.from_store(store, rank, size, **options) as comm:
        comm.barrier()
        table = subprocess.check_output(["ss", "-Hltn"], text=True)
        comm.barrier()
    return sorted(row.split()[3] for row in table.splitlines())


@pytest.mark.parametrize(
    ("options", "env"), [({"ports": "50000-50009"}, {}), ({}, {"LPCOLL_PORTS": "50000-50009"})]
)
def test_ranks_listen_only_on_the_given_ports_and_interface(two_cables, options, env):
    first, second = two_cables
    options = {"interface": "eth0", **options}
    results = run_ranks(listening_sockets, 3, options, hosts=[first, first, second], env=env)
    assert results[0] == ["10.1.0.1:50000", "10.1.0.1:50001"]
    assert results[2] == ["10.1.0.2:50000"]


def test_a_job_on_one_host_listens_only_on_loopback(two_cables):
    sockets, _ = run_ranks(listening_sockets, 2, {}, hosts=[two_cables[0]] * 2)
    assert {address.rsplit(":", 1)[0] for address in sockets} - {"[::1]"} == {"127.0.0.1"}


def test_too_few_ports_is_an_error_on_every_rank(two_cables):
    for error in trips([two_cables[0]] * 2, ports=50000):
        assert isinstance(error, lpcoll.Error)
        assert "are all taken" in str(error)


@pytest.fixture
def behind_nat(lab, pair):
    """Both hosts are 192.168.0.2. Router i is 203.0.113.i, and forwards 5000 and 6000 to 5000."""
    routers = lab.host("router1"), lab.host("router2")
    lab.cable("wan", routers[0], ["203.0.113.1/24"], routers[1], ["203.0.113.2/24"])
    for host, router in zip(pair, routers, strict=True):
        lab.cable("eth0", host, ["192.168.0.2/24"], router, ["192.168.0.1/24"])
        host.run("ip route add default via 192.168.0.1")
        router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
        router.nft(
            "add table ip nat",
            "add chain ip nat in { type nat hook prerouting priority -100; }",
            "add chain ip nat out { type nat hook postrouting priority 100; }",
            "add rule ip nat in iifname wan tcp dport { 5000, 6000 } dnat to 192.168.0.2:5000",
            "add rule ip nat out oifname wan masquerade",
        )
    return pair


def test_advertise_leads_through_nat(behind_nat):
    assert "LPCOLL_ADVERTISE" in str(trips(behind_nat, killed=[0])[1])
    each = [{"advertise": f"203.0.113.{number}:5000"} for number in (1, 2)]
    assert trips(behind_nat, each=each) == over("eth0")
    each = [{"advertise": f"203.0.113.{number}:6000"} for number in (1, 2)]
    assert trips(behind_nat, each=each, ports=5000) == over("eth0")
    env = [{"LPCOLL_ADVERTISE": f"203.0.113.{n}", "LPCOLL_PORTS": "5000"} for n in (1, 2)]
    assert trips(behind_nat, env) == over("eth0")


TUNSETIFF, TUNSETLINK, IFF_TUN, IFF_NO_PI, ARPHRD_INFINIBAND = 0x400454CA, 0x400454CD, 1, 0x1000, 32


def open_infiniband_tunnel(host, name):
    host.enter()
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    fcntl.ioctl(fd, TUNSETLINK, ARPHRD_INFINIBAND)
    return fd


def forward(ends, stop):
    while stop not in (ready := select.select([*ends, stop], [], [])[0]):
        for fd in ready:
            with contextlib.suppress(OSError):  # the far end may not be up yet
                os.write(ends[1 - ends.index(fd)], os.read(fd, 65536))


@pytest.fixture
def with_infiniband(two_cables):
    """Also joins the hosts by `fabric0`: a tunnel whose link type is InfiniBand."""
    try:
        with ThreadPoolExecutor(1) as pool:  # its thread stays on the last host it entered
            ends = list(pool.map(open_infiniband_tunnel, two_cables, ["fabric0"] * 2))
    except OSError as error:
        pytest.skip(f"cannot make a tun device: {error}")
    stop, stopper = socket.socketpair()
    forwarder = threading.Thread(target=forward, args=(ends, stop))
    forwarder.start()
    with stop:
        with stopper:
            for number, host in enumerate(two_cables, 1):
                host.address("fabric0", f"10.9.0.{number}/24")
            yield two_cables
        forwarder.join()
    for fd in ends:
        os.close(fd)


def test_ipoib_is_found_by_its_link_type(with_infiniband):
    assert trips(with_infiniband, transport="ipoib") == over("fabric0", "ipoib")
    assert trips(with_infiniband, transport="auto") == over("fabric0", "ipoib")
    assert trips(with_infiniband, transport="tcp") == over("eth0")
    assert trips(with_infiniband, interface="eth1") == over("eth1")


def test_only_auto_falls_back_from_a_broken_fabric(with_infiniband):
    for host in with_infiniband:
        host.drop_from("fabric0", "meta l4proto tcp")
    assert trips(with_infiniband, transport="auto") == over("eth0")
    for error in trips(with_infiniband, transport="ipoib", timeout=1):
        assert isinstance(error, lpcoll.Error)


def test_an_ethernet_interface_can_stand_in_for_infiniband(two_cables):
    stand_in = {"LPCOLL_IPOIB_INTERFACE": "eth1"}
    assert trips(two_cables, stand_in, transport="ipoib") == over("eth1", "ipoib")
    assert trips(two_cables, [stand_in, {}]) == over("eth0")
    assert trips(two_cables, [{}, stand_in]) == over("eth0")


@pytest.mark.parametrize(
    ("names", "used"),
    [(["TCP", " tcp\r"], "tcp"), (["Shm" + " " * 20, "shm"], "shm"), ([" AUTO", "auto"], "shm")],
)
def test_ranks_agree_on_a_transport_however_they_type_it(names, used):
    results = trips(None, each=[{"transport": name} for name in names])
    assert [result.transport for result in results] == [used] * 2


def test_a_named_transport_never_falls_back(two_cables):
    for transport in ("ipoib", "shm"):
        for error in trips(two_cables, transport=transport):
            assert isinstance(error, lpcoll.Error)
            assert f"transport {transport}" in str(error)

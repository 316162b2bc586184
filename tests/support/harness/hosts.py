"""Emulated hosts, made of namespaces."""

import ctypes
import functools
import os
import shutil
import socket
import subprocess
import time

import pytest

from harness.constants import DEADLINE

_CLONE_NEWNS = 0x00020000
_CLONE_NEWUTS = 0x04000000
_CLONE_NEWNET = 0x40000000


def _libc(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _succeeds(*argv):
    found = shutil.which(argv[0])
    return bool(found) and subprocess.run(argv, capture_output=True).returncode == 0


def require_host_names():
    """Skip the test unless processes may take host names of their own."""
    if not _succeeds("unshare", "--uts", "true"):
        pytest.skip("making a UTS namespace is not permitted")


def require_nftables():
    if not shutil.which("nft"):
        pytest.skip("needs nftables")


def take_host_name(name):
    """Give this process a host name of its own, so that lpcoll takes it for another host."""
    _libc("unshare", _CLONE_NEWUTS)
    socket.sethostname(name)


def take_files(contents, folder):
    """Have this thread, and those it starts, see other text in some files. Returns the copies."""
    _libc("unshare", _CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    folder.mkdir()
    copies = {path: folder / os.path.basename(path) for path in contents}
    for path, copy in copies.items():
        copy.write_text(contents[path])
        subprocess.run(["mount", "--no-mtab", "--bind", copy, path], check=True)
    return copies


class Host:
    """A host name and a network stack of its own, with only `lo` up. Made by `Lab.host`."""

    def __init__(self, name, pid):
        self.name, self.pid = name, pid

    def command(self, *argv):
        """Return the command line that runs `argv` on this host."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *argv]

    def run(self, *lines):
        """Run shell commands on this host and return their output."""
        done = subprocess.run(
            self.command("sh", "-ec", "\n".join(lines)), capture_output=True, text=True
        )
        assert done.returncode == 0, f"{lines} failed on {self.name}: {done.stderr}"
        return done.stdout

    def nft(self, *rules):
        """Give this host's firewall rules. Skips the test without nftables."""
        require_nftables()
        self.run(f"nft '{'; '.join(rules)}'")

    def drop_from(self, interface, packets):
        """Drop the arriving packets that match an expression of nftables."""
        self.nft(
            "add table inet wall",
            "add chain inet wall in { type filter hook input priority 0; }",
            f"add rule inet wall in iifname {interface} {packets} drop",
        )

    def address(self, interface, *addresses):
        """Bring an interface up with the given addresses, each with its prefix length."""
        self.run(
            *(f"ip addr add {a} dev {interface} {'nodad' * (':' in a)}" for a in addresses),
            f"ip link set {interface} up",
        )

    def await_link(self, interface):
        """Wait until the kernel has noticed the carrier, which may take it a second."""
        deadline = time.monotonic() + DEADLINE
        while "state UP" not in self.run(f"ip link show dev {interface}"):
            assert time.monotonic() < deadline, f"{interface} of {self.name} stays down"
            time.sleep(0.02)

    def enter(self):
        """Move the calling thread to this host."""
        for kind, flag in (("net", _CLONE_NEWNET), ("uts", _CLONE_NEWUTS)):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                _libc("setns", namespace.fileno(), flag)


class Lab:
    """Hosts with no way out but the cables between them. Skips the test if it is not permitted.

    Each lives as long as a process that reads a pipe of ours, so none can outlast the test run.
    """

    def __init__(self):
        if not _succeeds("unshare", "--net", "--uts", "ip", "link", "add", "type", "veth"):
            pytest.skip("making network namespaces needs root, util-linux and iproute2")
        self._holders = []
        self._ports = {}

    def host(self, name):
        set_up = (
            f"echo {name} >/proc/sys/kernel/hostname; ip link set lo up; "
            "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad || true; echo ready; exec cat"
        )
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-ec", set_up],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holders.append(holder)
        assert holder.stdout.readline() == b"ready\n"
        return Host(name, holder.pid)

    def cable(self, interface, first, first_addresses, second, second_addresses):
        """Join two hosts by an interface that has the same name on both."""
        first.run(f"ip link add {interface} type veth peer name {interface} netns {second.pid}")
        first.address(interface, *first_addresses)
        second.address(interface, *second_addresses)
        first.await_link(interface)
        second.await_link(interface)

    def lan(self, count):
        """Return hosts on one switch. Host i, from 1, is 10.77.0.i on its eth0.

        The switch becomes `self.switch`, and has that host on its interface `port{i}`.
        """
        switch = self.switch = self.host("switch")
        switch.run("ip link add br0 up type bridge")
        hosts = [self.host(f"host{number}") for number in range(1, count + 1)]
        for number, host in enumerate(hosts, 1):
            switch.run(
                f"ip link add port{number} type veth peer name eth0 netns {host.pid}",
                f"ip link set port{number} master br0 up",
            )
            host.address("eth0", f"10.77.0.{number}/24")
            host.await_link("eth0")
            switch.await_link(f"port{number}")
            self._ports[host] = switch, f"port{number}"
        return hosts

    def shape(self, host, rate):
        """Limit a host of a `lan` to a rate such as "100mbit", in both directions."""
        for end, interface in ((host, "eth0"), self._ports[host]):
            end.run(f"tc qdisc replace dev {interface} root tbf rate {rate} burst 64kb limit 16mb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()

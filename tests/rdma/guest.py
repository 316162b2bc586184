"""Ranks and devices in the Soft-RoCE guest that tools/test-rdma boots.

Ranks are forked, because importing anything takes seconds under emulation.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

import pytest

import lpcoll

DEVICE = "rxe0"
MTU = 4096
NEW_MOUNTS = 0x00020000  # CLONE_NEWNS
NEW_HOST_NAME = 0x04000000  # CLONE_NEWUTS

# These tests change mounts, host names and devices, so they never run anywhere else.
only_in_the_guest = pytest.mark.skipif(
    socket.gethostname() != "rxe-vm", reason="needs the Soft-RoCE guest: run make test-rdma"
)


def counter(name, device=DEVICE):
    """Read one of a device's own counters."""
    time.sleep(0.05)  # the kernel caches them for a few milliseconds
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/{name}").read_text())


def shell(command):
    return subprocess.run(command, shell=True, check=True, text=True, stdout=subprocess.PIPE).stdout


def unshare(what):
    assert ctypes.CDLL(None).unshare(what) == 0


class Rank:
    """One process of a job. It is also the store of the job's rendezvous."""

    def __init__(self, rank, size, folder):
        self.rank = rank
        self.size = size
        self._folder = folder

    def connect(self, transport, **options):
        # Left to themselves, ranks that share a kernel would connect over loopback.
        options = {"transport": transport, "interface": "dummy0", "timeout": 120, **options}
        return lpcoll.Communicator.from_store(self, self.rank, self.size, **options)

    def barrier(self):
        """Wait for all ranks, without lpcoll."""
        self.set(f"arrived-{self.rank}", b"")
        for rank in range(self.size):
            self.get(f"arrived-{rank}")

    def set(self, key, value):
        draft = self._folder / f"draft-{self.rank}"
        draft.write_bytes(value)
        draft.rename(self._folder / key.encode().hex())

    def get(self, key):
        path = self._folder / key.encode().hex()
        while not path.exists():
            time.sleep(0.02)
        return path.read_bytes()


def run(body, hosts):
    """Run body(rank) with one rank for each letter of `hosts`, which names its host.

    Return each rank's result, or None for a rank that was killed.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)  # a rank may give up root
        children = []
        for rank, host in enumerate(hosts):
            children.append(os.fork())
            if children[-1] == 0:
                _be_rank(body, Rank(rank, len(hosts), folder), host, folder / f"result-{rank}")
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        assert set(codes) <= {0, -signal.SIGKILL}, f"the ranks ended with {codes}"
        return [
            None if code else pickle.loads((folder / f"result-{rank}").read_bytes())
            for rank, code in enumerate(codes)
        ]


def _be_rank(body, rank, host, result_path):
    status = 1
    try:
        signal.alarm(240)
        unshare(NEW_HOST_NAME)
        socket.sethostname(f"host-{host}")
        with result_path.open("wb") as result:
            pickle.dump(body(rank), result)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def add_card(device, interface, address):
    shell(
        f"ip link set {interface} mtu 9000 up && ip address replace {address}/24 dev {interface}"
        f" && rdma link add {device} type rxe netdev {interface}"
    )


def remove_card(device):
    # A real card would stall on a missing receive, where Soft-RoCE hardly slows down.
    missing_receives = counter("rcvd_rnr_err", device)
    shell(f"rdma link delete {device}")
    assert missing_receives == 0


@pytest.fixture
def card_on_another_fabric():
    """A second card, as fast as DEVICE. Each of the two reaches only itself: isolated rails."""
    shell("ip link add dummy1 type dummy")
    add_card("rxe1", "dummy1", "198.51.100.1")
    yield "rxe1"
    remove_card("rxe1")
    shell("ip link delete dummy1")


@pytest.fixture
def cards_on_a_cable():
    """Two cards in place of DEVICE, on veth1 and veth2. Each reaches itself and the other."""
    remove_card(DEVICE)
    shell("ip link add veth1 type veth peer name veth2")
    for end in (1, 2):
        Path(f"/proc/sys/net/ipv4/conf/veth{end}/accept_local").write_text("1")
        add_card(f"rxe{end}", f"veth{end}", f"203.0.113.{end}")
    yield "rxe1", "rxe2"
    add_card(DEVICE, "dummy0", "192.0.2.1")
    remove_card("rxe1")
    remove_card("rxe2")
    shell("ip link delete veth1")

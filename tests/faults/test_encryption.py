"""What someone on the path between two emulated hosts can see and do, with a key and without."""

import contextlib
import socket
import struct
import time

import numpy as np
import pytest
from _lpcoll import ffi, lib
from at_address import in_thread
from harness import DEADLINE, run_ranks

import lpcoll

KEY = "correct horse battery staple"
LEFT, RELAY = "10.1.0.1", "10.2.0.2"
RENDEZVOUS_PORT = 4999
PORTS = range(5000, 5004)  # rank 0's, for its communicators
VALUES = np.random.default_rng(0).standard_normal(2**17, np.float32)
ALL_PROTOCOLS, SO_RCVBUFFORCE = 3, 33


class Relay:
    """The only way between two hosts. It keeps each direction of each connection in `streams`."""

    def __init__(self, lab, flips=lambda offset: False):
        self.hosts = left, right = lab.host("left"), lab.host("right")
        self._host, self._flips = lab.host("relay"), flips
        lab.cable("eth0", left, [f"{LEFT}/24"], self._host, ["10.1.0.2/24"])
        lab.cable("eth1", right, ["10.2.0.1/24"], self._host, [f"{RELAY}/24"])
        self.streams, self.flipped = [], 0
        self._tap, *self._listeners = in_thread(self._open).result(DEADLINE)

    def _open(self):
        self._host.enter()
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**26)
        listeners = [socket.create_server((RELAY, port)) for port in (RENDEZVOUS_PORT, *PORTS)]
        for listener in listeners:
            in_thread(self._accept, listener)  # a new thread is on its maker's host
        return tap, *listeners

    def _accept(self, listener):
        while True:
            in_thread(self._join, listener.accept()[0], listener.getsockname()[1])

    def _join(self, client, port):
        with client, socket.create_connection((LEFT, port)) as server:
            back = in_thread(self._copy, server, client, lambda offset: False)
            self._copy(client, server, self._flips)
            back.result()

    def _copy(self, source, target, flips):
        self.streams.append(stream := bytearray())
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while chunk := bytearray(source.recv(2**16)):
                stream += chunk
                if not self.flipped and flips(len(stream)):
                    self.flipped += 1
                    chunk[-min(len(chunk), 8)] ^= 0x10
                target.sendall(chunk)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def packets(self):
        """Return all that has crossed its interfaces."""
        packets = []
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append(self._tap.recv(2**17, socket.MSG_DONTWAIT))
        return b"".join(packets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tap.close()
        for listener in self._listeners:
            with listener:
                listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv("LPCOLL_KEY", raising=False)


def connect(rank, key):
    where = {"advertise": RELAY, "ports": f"{PORTS[0]}-{PORTS[-1]}"} if rank == 0 else {}
    address = f"{RELAY if rank else LEFT}:{RENDEZVOUS_PORT}"
    return lpcoll.Communicator.from_address(address, rank, 2, key=key, timeout=DEADLINE, **where)


def use_every_connection(store, rank, size, key):
    comm = connect(rank, key)
    link = ffi.string(lib.lp_describe_link(comm._handle.comm, 1 - rank)).decode()
    with comm.split(0) as part:
        assert (part.allreduce(VALUES.copy()) == 2 * VALUES).all()
    comm.barrier()
    with comm.shrink() as again:
        x = VALUES * rank
        again.send(x, 0) if rank else again.recv(x, 1)
        assert (x == VALUES).all()
        assert (again.broadcast(VALUES * rank, root=1) == VALUES).all()
        again.barrier()
    return link


def is_tls(stream):
    """Whether it is a hello, and after that only encrypted records."""
    kinds, at = [], 0
    while at + 5 <= len(stream):
        kind, _, length = struct.unpack_from(">BHH", stream, at)
        kinds.append(kind)
        at += 5 + length
    handshake, change_cipher_spec, encrypted = 22, 20, 23
    return kinds[:1] == [handshake] and set(kinds[1:]) <= {change_cipher_spec, encrypted}


@pytest.mark.parametrize("key", [KEY, None], ids=["key", "control"])
def test_capture_holds_the_values_only_without_a_key(lab, key):
    with Relay(lab) as relay:
        links = run_ranks(use_every_connection, 2, key, hosts=relay.hosts)
        packets = relay.packets()
    assert len(packets) > 4 * VALUES.nbytes
    runs = VALUES.reshape(16, -1)[:, :4]
    found = sum(run.tobytes() in packets for run in runs)
    streams = [stream for stream in relay.streams if stream]
    assert len(streams) >= 2 * 9  # the rendezvous, three times data and control, p2p, membership
    if key:
        assert found == 0
        assert not any(words in packets for words in (KEY.encode(), b"right", b"protocol"))
        assert all(map(is_tls, streams))
        assert all("verbs cannot be encrypted" in link for link in links)
    else:
        assert found > len(runs) / 2
        assert b"right" in packets
        assert not any(map(is_tls, streams))


def outcome_of(store, rank, size, key, call):
    """Return whether the values came out right, or the error."""
    x = VALUES * rank
    try:
        with connect(rank, key) as comm:
            if call == "send":
                comm.send(x, 0) if rank else comm.recv(x, 1)
            else:
                comm.allreduce(x)
            comm.barrier()
    except lpcoll.PeerError as error:
        return str(error)
    return bool((x == VALUES).all())


def in_the_payload(offset):
    return offset > VALUES.nbytes / 4


@pytest.mark.parametrize("call", ["allreduce", "send"])
def test_changed_bit_is_an_error_on_both_ranks(lab, call):
    with Relay(lab, in_the_payload) as relay:
        errors = run_ranks(outcome_of, 2, KEY, call, hosts=relay.hosts)
    for error in errors:
        assert "what rank 1 sent to rank 0 was changed on its way" in str(error)


def test_changed_bit_is_a_wrong_sum_without_a_key(lab):
    with Relay(lab, in_the_payload) as relay:
        assert False in run_ranks(outcome_of, 2, None, "allreduce", hosts=relay.hosts)


def await_goodbye(store, rank, size, flag):
    with connect(rank, KEY) as comm:
        comm.barrier()
        if rank == 0:
            flag.touch()
            return str(comm._handle.wait_for_failure(DEADLINE))
        while not flag.exists():
            time.sleep(0.005)
    return None


def test_changed_bit_on_a_control_link_is_an_error(lab, tmp_path):
    flag = tmp_path / "flag"
    with Relay(lab, lambda offset: flag.exists()) as relay:
        error, _ = run_ranks(await_goodbye, 2, flag, hosts=relay.hosts)
    assert "was changed on its way" in error

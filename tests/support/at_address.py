"""For tests of the rendezvous at an address: its wire format, written again, and ranks to use it.

Every address here is on loopback, with a port that was free.
"""

import contextlib
import os
import random
import socket
import struct
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from harness import DEADLINE

import lpcoll

WELCOME, JOIN, WAITING, RESULT, FAILURE = range(1, 6)
TIMEOUT = 5  # as an lpcoll_result
MAGIC, HEADER_BYTES, INFO_BYTES = b"lpcoll\r\n", 512, 1536
_FIELDS = struct.Struct("<QIiiIII464s")
_random = random.SystemRandom()


def free_address(host=None):
    """The host keeps it apart from other tests. The kernel gives nobody so low a port unasked."""
    host = host or ".".join(["127", *(str(_random.randrange(1, 255)) for _ in range(3))])
    while True:
        port = _random.randrange(20000, 29000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((host, port))
            return f"{host}:{port}"


def host_and_port(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def message(kind, rank, size, body=b"", *, version=1, stated=None, sender=None, result=0, text=b""):
    sender = sender or _random.getrandbits(64)
    stated = len(body) if stated is None else stated
    fields = _FIELDS.pack(sender, version, rank, size, kind, result, stated, text)
    checksum = 0xCBF29CE484222325
    for byte in fields:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return MAGIC + struct.pack("<Q", checksum) + fields + body


class Message(NamedTuple):
    kind: int
    rank: int
    result: int
    text: str
    body: bytes


def _read(connection, count):
    data = bytearray()
    while len(data) < count:
        more = connection.recv(count - len(data))
        assert more, "the connection has ended"
        data += more
    return bytes(data)


def receive(connection):
    header = _read(connection, HEADER_BYTES)
    _, version, rank, _, kind, result, length, text = _FIELDS.unpack(header[16:])
    assert (header[:8], version) == (MAGIC, 1)
    return Message(kind, rank, result, text.rstrip(b"\0").decode(), _read(connection, length))


def unpack(runs):
    plain, at = bytearray(), 0
    while at < len(runs):
        zeros, others = runs[at : at + 2]
        plain += bytes(zeros) + runs[at + 2 : at + 2 + others]
        at += 2 + others
    return bytes(plain)


def dial(address):
    """Connect, once rank 0 listens, and read its welcome."""
    deadline = time.monotonic() + DEADLINE
    while True:
        try:
            connection = socket.create_connection(host_and_port(address), DEADLINE)
            break
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, f"nobody listens at {address}"
            time.sleep(0.005)
    assert receive(connection).kind == WELCOME
    return connection


def pose_as(address, rank, size, body=bytes(INFO_BYTES), **fields):
    connection = dial(address)
    connection.sendall(message(JOIN, rank, size, body, **fields))
    return connection


def await_missing(connection, ranks):
    """Read on until rank 0 says that just these are missing, such as "ranks 2-3"."""
    while (news := receive(connection)).text != ranks:
        assert news.kind == WAITING, news


def last_words(connection):
    while (news := receive(connection)).kind == WAITING:
        pass
    return news


def is_hung_up(connection):
    """Wait for the end of the connection, and say whether nothing came before it."""
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def outcome(address, rank, size, **options):
    """Return the sum of rank + 1 over all ranks, or the error of creating the communicator."""
    try:
        comm = lpcoll.Communicator.from_address(
            address, rank, size, **{"timeout": DEADLINE, **options}
        )
    except lpcoll.Error as error:
        return error
    with comm:
        return comm.allreduce(rank + 1)


def in_thread(function, *args, **keywords):
    """Unlike a pool, it never uses a thread twice: lpcoll would take that for the same rank."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def start(address, rank, size, **options):
    return in_thread(outcome, address, rank, size, **options)


def results(*futures):
    return [future.result(DEADLINE) for future in futures]


def blame(error):
    return type(error), getattr(error, "rank", None)


@contextlib.contextmanager
def other_service(address, greeting=None):
    """Serve `greeting` and hang up, or stay silent without one. Yields what clients have sent."""
    received, held = [], []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                held.append(server.accept()[0])
                with contextlib.suppress(OSError):
                    if greeting is not None:
                        held[-1].sendall(greeting)
                        held[-1].shutdown(socket.SHUT_WR)
                    received.append(b"")
                    received[-1] += held[-1].recv(4096)

    with socket.create_server(host_and_port(address)) as server:
        in_thread(serve)
        try:
            yield received
        finally:
            server.shutdown(socket.SHUT_RDWR)
            for connection in held:
                with contextlib.suppress(OSError), connection:
                    connection.shutdown(socket.SHUT_RDWR)


def await_true(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))

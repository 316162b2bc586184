"""Whoever else connects to a rank's port neither joins, delays nor breaks the job."""

import contextlib
import os
import random
import socket
import stat
import struct
import time
from pathlib import Path

import pytest
from fault_tools import ERROR_WITHIN, TRANSPORTS, assert_works, failure_of, join, ones
from harness import DirectoryStore, run_ranks

import lpcoll

# Each test has a network namespace of its own, in which nothing else listens.
PORT = 50000


def connect():
    return socket.create_connection(("127.0.0.1", PORT))


def connect_as_outsiders():
    """Return connections that stay open: more silent ones than a rank keeps, and noisy ones."""
    for linger in (0, 1):  # a port scan, which closes or resets
        with connect() as scan:
            scan.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
    silent = [connect() for _ in range(100)]
    noisy = []
    for data in (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", random.Random(1).randbytes(4096)):
        noisy.append(connect())
        noisy[-1].sendall(data)
    silent.append(connect())
    silent[-1].sendall(b"half a")
    return silent, noisy


def assert_hung_up_on(outsiders):
    for outsider in outsiders:
        with contextlib.suppress(ConnectionResetError):
            assert outsider.recv(1) == b""


def join_among_outsiders(store, rank, size, transport):
    if rank == 1:  # the outsiders are in the queue before the first real peer
        store.get("lpcoll/generation0/round")
        silent, noisy = connect_as_outsiders()
    began = time.monotonic()
    comm = lpcoll.Communicator.from_store(store, rank, size, transport=transport, ports=PORT + rank)
    if rank == 1:
        assert time.monotonic() - began < ERROR_WITHIN
        assert_hung_up_on([*noisy, silent[0]])
        later, noisy = connect_as_outsiders()
        assert_hung_up_on([*noisy, later[0]])
        comm.send(ones(), 0)  # this needs a new connection
    else:
        assert comm.recv(ones()) == 1
    assert_works(comm)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_scans_http_noise_and_silence(lab, transport):
    run_ranks(join_among_outsiders, 2, transport, hosts=[lab.host("alone")] * 2)


def share_a_port_with_a_stale_job(store, process, _):
    """Process 0 is rank 0 of a job whose rank 1 has died; another job's rank 1 has its port."""
    stale = DirectoryStore(store.path / "stale")
    stale.path.mkdir(exist_ok=True)
    if process == 0:
        get = stale.get
        stale.get = lambda key: (store.get("the other job is up"), get(key))[1]
        error = failure_of(lpcoll.Communicator.from_store, stale, 0, 2).error
        store.set("turned away", b"")
        return error
    rank = process - 1
    if rank == 1:
        stale.get("lpcoll/generation0/round")
        failure_of(lpcoll.Communicator.from_store, stale, 1, 2, ports=PORT, timeout=0.01)
    comm = join(store, rank, 2, "tcp", ports=PORT + 1 - rank)
    store.set("the other job is up", b"")
    store.get("turned away")
    return assert_works(comm)


def test_another_job_is_turned_away(lab):
    error, _, _ = run_ranks(share_a_port_with_a_stale_job, 3, hosts=[lab.host("alone")] * 3)
    assert isinstance(error, lpcoll.PeerError)
    assert error.rank == 1


def list_shared_memory(store, rank, size):
    with join(store, rank, size, "shm"):
        files = [file for file in Path("/proc/self/fd").iterdir() if file.exists()]
        regions = [file.stat() for file in files if "memfd:lpcoll" in os.readlink(file)]
    return [(stat.S_IMODE(region.st_mode), region.st_nlink) for region in regions]


def test_shared_memory_has_no_name_and_is_the_users_alone():
    assert run_ranks(list_shared_memory, 2) == [[(0o600, 0)]] * 2

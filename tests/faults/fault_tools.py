"""What the fault tests share. Most of them only wait, so their cases run side by side."""

import logging.handlers
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from harness import DEADLINE

import lpcoll

TRANSPORTS = ("tcp", "shm")

# The contract's deadlines, in seconds. All processes of a machine share time.monotonic().
ERROR_WITHIN = 5.0
INTERRUPT_WITHIN = 1.0

MOST_EXTRA_BYTES = 64 * 2**20


def side_by_side(function, cases):
    """Return {case: function(case)}, with a thread for each case."""
    cases = list(cases)
    with ThreadPoolExecutor(len(cases)) as threads:
        return dict(zip(cases, threads.map(function, cases), strict=True))


def join(store, rank, size, transport, generation=0, timeout=DEADLINE, **options):
    """Return a communicator once every rank has one. Start-up never counts against its timeout."""
    store.barrier(f"started {generation}", rank, size)
    comm = lpcoll.Communicator.from_store(
        store, rank, size, generation=generation, transport=transport, timeout=timeout, **options
    )
    store.barrier(f"joined {generation}", rank, size)
    return comm


def ones(count=50_000, dtype=np.float32):
    return np.ones(count, dtype)


def assert_works(comm):
    x = comm.allreduce(ones() * (comm.rank + 1))
    assert np.all(x == comm.size * (comm.size + 1) / 2)


class Failure(NamedTuple):
    error: lpcoll.Error
    began: float
    ended: float


def failure_of(call, *args, **options):
    began = time.monotonic()
    with pytest.raises(lpcoll.Error) as caught:
        call(*args, **options)
    return Failure(caught.value, began, time.monotonic())


def note_time(store, key):
    store.set(key, repr(time.monotonic()))


def noted_time(store, key):
    return float(store.get(key))


def die(store, how=signal.SIGKILL):
    note_time(store, "died")
    os.kill(os.getpid(), how)


def record_log():
    """Return the list to which lpcoll's log records go from now on."""
    handler = logging.handlers.BufferingHandler(capacity=10**6)
    logging.getLogger("lpcoll").addHandler(handler)
    return handler.buffer


def _edit_neighbours(rank, size, victim, verb, *how):
    for peer in range(size):
        if peer != rank and victim in (rank, peer):
            address = f"10.77.0.{peer + 1}"
            subprocess.run(["ip", "neigh", verb, address, "dev", "eth0", *how], check=True)


def cut_off(store, rank, size, victim):
    """On a `Lab.lan`, have all packets to and from one rank vanish. Every rank calls this."""
    _edit_neighbours(rank, size, victim, "replace", "lladdr", "02:00:00:00:00:01")
    store.barrier("cut off", rank, size)


def reconnect(rank, size, victim):
    _edit_neighbours(rank, size, victim, "del")


def memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_memory(store, rank, size, transport, count, algorithms):
    """Return by how much a communicator and its calls raise the peak of resident memory.

    That counts the shared memory of the other ranks too, as far as this one has read it.
    """
    x = ones(count)
    before = memory_bytes("VmRSS")
    comm = join(store, rank, size, transport)
    for algorithm in algorithms:
        for codec in ("exact", "int8"):
            comm.allreduce(x, op="avg", codec=codec, algorithm=algorithm)
    extra = memory_bytes("VmHWM") - before
    assert 0.9 < x.min() <= x.max() < 1.1
    return extra


def time_to_end(wait, action, raised):
    """Return the seconds from `action`, on another thread, to the exception that ends `wait`."""
    acted = []
    timer = threading.Timer(0.15, lambda: (acted.append(time.monotonic()), action()))
    try:
        timer.start()
        wait()
    except raised:
        return time.monotonic() - acted[0]
    finally:
        timer.join()
    raise AssertionError("the wait returned")


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)

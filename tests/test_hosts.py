"""Ranks on several hosts."""

import socket

import numpy as np
from harness import run_ranks

import lpcoll


def sum_of_ranks(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        return socket.gethostname(), comm.allreduce(np.array([rank + 1.0])).item()


def test_ranks_with_different_host_names_meet():
    results = run_ranks(sum_of_ranks, 3, hosts=[0, 0, 1])
    assert results == [("host0", 6), ("host0", 6), ("host1", 6)]


def test_ranks_in_different_network_namespaces_meet(lab):
    assert run_ranks(sum_of_ranks, 2, hosts=lab.lan(2)) == [("host1", 3), ("host2", 3)]

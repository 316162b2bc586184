"""Waits outside a collective also say whom they wait for."""

import logging.handlers

import pytest
from harness import DirectoryStore, run_ranks

import lpcoll


def test_the_rendezvous_names_the_missing_rank(tmp_path, caplog):
    with pytest.raises(lpcoll.TimeoutError):
        lpcoll.Communicator.from_store(DirectoryStore(tmp_path), 0, 2, timeout=1)
    assert "for rank 1 to create the communicator" in caplog.text


def shrinks_alone(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("lpcoll").addHandler(warnings)
    if rank == 0:
        comm.abort()
        assert comm.shrink(timeout=2).lost_ranks == [1]
    store.barrier("done", rank, size)
    return [record.getMessage() for record in warnings.buffer]


def test_shrink_names_the_rank_that_has_not_called_it():
    (warning,) = run_ranks(shrinks_alone, 2)[0]
    assert "waits in shrink for rank 1" in warning

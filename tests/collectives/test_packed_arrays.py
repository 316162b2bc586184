"""Several arrays in one reduce-scatter or all-gather, against a simulation of each on its own."""

import numpy as np
import pytest
from exchanges import check_packed
from harness import run_ranks

import lpcoll
from lpcoll import _exchange
from lpcoll._operands import Packed
from lpcoll._submit import BLOCKING, submit_any

HOSTS = "aba"


def all_ways(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size, threads=1 + rank % 2) as comm:
        for way in ("direct", "hierarchical", "exchange"):
            check_packed(comm, way, HOSTS)


def test_each_array_has_its_own_codec_residual_and_measures():
    run_ranks(all_ways, len(HOSTS), hosts=list(HOSTS))


def scatter(comm, widths, count=12, codec="int8"):
    x = Packed(np.ones(comm.size * count, np.float32), np.array(widths))
    call = _exchange.reduce_scatter(x, np.empty(count, np.float32), codec=codec)
    submit_any(comm._handle, BLOCKING, *call)


def disagree(store, rank, size):
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        for widths in ([5, 6], [13, -1], [[6, 6], [6, 5]]):
            with pytest.raises(ValueError, match="must fill each row of 12"):
                scatter(comm, widths)
        with pytest.raises(ValueError, match="codec"):
            scatter(comm, [6, 6], codec=["int8"] * 3)
        with pytest.raises(lpcoll.MismatchError):
            scatter(comm, [6 - rank, 6 + rank])


def test_wrong_widths_are_refused():
    run_ranks(disagree, 2)

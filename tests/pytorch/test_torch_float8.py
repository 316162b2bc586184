"""A communicator moves torch's 8-bit floats bit for bit."""

import ml_dtypes
import numpy as np
from moves import check_moves
from torch_ranks import dist, on_ranks, torch

import lpcoll

FORMATS = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]


@on_ranks(2)
def test_every_format_is_moved_exactly_under_a_lossy_default():
    store = dist.group.WORLD.get_group_store()
    with lpcoll.Communicator.from_store(store, dist.get_rank(), 2, codec="int4") as comm:
        for name in FORMATS:
            dtype = getattr(torch, name)
            check_moves(
                comm,
                lambda bits, dtype=dtype: torch.from_numpy(bits).view(dtype),
                lambda x: x.view(torch.uint8).numpy(),
            )
            out = np.empty(2 * 9, getattr(ml_dtypes, name))
            assert (comm.allgather(torch.ones(9).to(dtype), out) == 1).all()

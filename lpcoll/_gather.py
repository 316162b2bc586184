"""Small values from every rank, for the command-line tools."""

import json
from typing import Any

import numpy as np

from lpcoll._communicator import Communicator


def gather_values(comm: Communicator, mine: Any) -> list[Any]:
    """Return every rank's JSON value, as the sum of arrays that are zero elsewhere.

    It takes nothing but an exact all-reduce, so it works when other collectives are under test.
    """
    text = json.dumps(mine).encode()
    (width,) = comm.allreduce(np.array([len(text)]), op="max")
    table = np.zeros((comm.size, width), np.uint8)
    table[comm.rank, : len(text)] = np.frombuffer(text, np.uint8)
    return [json.loads(row.tobytes().rstrip(b"\0")) for row in comm.allreduce(table)]

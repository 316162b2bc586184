"""A barrier at which rank 0 names the ranks that are late."""

import numpy as np

from lpcoll._communicator import Communicator
from lpcoll._deadline import until
from lpcoll._errors import TimeoutError

_TAG = 1 << 32  # torch's tags have 32 bits


def monitored_barrier(comm: Communicator, seconds: float, names_all: bool) -> None:
    """Rank 0 waits for so long, and then aborts the communicator, which ends the others' waits."""
    if comm.rank > 0:
        comm.send(_token(), 0, _TAG)
        comm.recv(_token(), 0, _TAG)
        return
    arrivals = {rank: comm.irecv(_token(), rank, _TAG) for rank in range(1, comm.size)}
    for _ in until(seconds, longest_pause=0.002):
        arrivals = {rank: arrival for rank, arrival in arrivals.items() if not arrival.test()}
        if not arrivals:
            break
    else:
        comm.abort()
        late = list(arrivals) if names_all else [min(arrivals)]
        raise TimeoutError(
            f"Rank 0 timed out in monitoredBarrier after {seconds:g} s, waiting for "
            f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}",
            late[0],
        )
    for rank in range(1, comm.size):
        comm.send(_token(), rank, _TAG)


def _token() -> np.ndarray:
    return np.zeros(1, np.uint8)

"""One rank of setup_cost.py. It prints what each phase of starting a job took, as a line of JSON.

It is a file of its own so that nothing is imported before its phase.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

phases: dict[str, dict[str, float]] = {}


def memory() -> int:
    """Return this process's bytes that no file backs. Ranks that share a page divide it."""
    with open("/proc/self/smaps_rollup") as lines:
        wanted = ("Pss_Anon:", "Pss_Shmem:")
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Note what the block takes."""
    before = memory()
    began, cpu = time.time(), time.process_time()
    yield
    phases[name] = {"cpu": time.process_time() - cpu, "began": began, "ended": time.time()}
    phases[name]["bytes"] = memory() - before


def main() -> None:
    """Go through the phases. With the argument "mpi", the ranks find each other over MPI."""
    phases["python"] = {"cpu": time.process_time(), "bytes": memory()}
    with phase("numpy"):
        import numpy as np
    with phase("import"):
        import lpcoll
    with phase("mpi"):
        if "mpi" in sys.argv:
            from mpi4py import MPI  # noqa: F401
    with phase("create"):
        comm = lpcoll.Communicator()
    with phase("connect"):
        slices = np.ones((comm.size, 16), np.float32)
        comm.reduce_scatter(slices, slices[comm.rank])
        comm.allgather(slices[comm.rank], slices)
    assert (slices == comm.size).all()
    comm.barrier()  # so that no rank's pages fall to the others before they have counted
    with phase("close"):
        comm.close()
    with open(sys.argv[1], "a") as results:
        results.write(json.dumps(phases) + "\n")


if __name__ == "__main__":
    main()

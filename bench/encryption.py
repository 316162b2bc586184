"""What a key costs: an all-reduce between two emulated hosts, with TLS and without.

It needs root and Open MPI. Communicators with and without a key take turns in one job. The
traffic is then captured for one call of each, and searched for the values that were sent.
"""

import argparse
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import threading
import time
from typing import Any

import numpy as np
import scenario

import lpcoll

LINKS = ("1gbit", "10gbit")
VALUES = 32 * 2**20 // 4
TURNS = 9
SAMPLES, SAMPLE_BYTES = 256, 16
ALL_PROTOCOLS, SO_RCVBUFFORCE = 3, 33


def timed(comm: lpcoll.Communicator, x: np.ndarray, out: np.ndarray) -> float:
    """Return the slowest rank's seconds for a call."""
    comm.barrier()
    began = time.perf_counter()
    comm.allreduce(x, out=out)
    return float(comm.allreduce(time.perf_counter() - began, op="max"))


def capture(comm: lpcoll.Communicator, x: np.ndarray) -> bytes:
    """Return the packets of this emulated host while `x` is broadcast."""
    packets = []
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**27)
        tap.settimeout(0.2)
        is_over = threading.Event()

        def listen() -> None:
            while True:
                try:
                    packets.append(tap.recv(2**17))
                except TimeoutError:
                    if is_over.is_set():
                        return

        listener = threading.Thread(target=listen)
        listener.start()
        comm.barrier()
        comm.broadcast(x)
        comm.barrier()
        is_over.set()
        listener.join()
    return b"".join(packets)


def count_found(comm: lpcoll.Communicator, x: np.ndarray) -> int:
    """Return how many runs of values, from all over `x`, a capture holds."""
    packets = capture(comm, x)
    if len(packets) < x.nbytes:
        sys.exit(f"the capture holds only {len(packets)} bytes of {x.nbytes}")
    runs = x.view(np.uint8).reshape(SAMPLES, -1)[:, :SAMPLE_BYTES]
    return sum(run.tobytes() in packets for run in runs)


def run_rank() -> None:
    """Measure, and print the results on rank 0."""
    key = os.environ.pop("BENCH_KEY")
    with lpcoll.Communicator() as plain, lpcoll.Communicator(key=key) as keyed:
        x = np.random.default_rng(0).standard_normal(VALUES, np.float32)
        out = np.empty_like(x)
        turns = [[timed(comm, x, out) for comm in (plain, keyed)] for _ in range(1 + TURNS)][1:]
        results = {
            "seconds": np.median(turns, axis=0).tolist(),
            "speed": statistics.median(one / other for one, other in turns),
            "found": [count_found(comm, x[: VALUES // 8]) for comm in (plain, keyed)],
        }
        if plain.rank == 0:
            print(json.dumps(results))


def measure(link: str) -> Any:
    """Return the results of a job on that link."""
    environment = os.environ | scenario.OPEN_MPI_ANYWHERE | {"BENCH_KEY": secrets.token_hex(32)}
    environment.pop("LPCOLL_KEY", None)
    job = subprocess.run(
        [*scenario.netlab(2, link), sys.executable, __file__, "--as-rank"],
        env=environment | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    )
    if job.returncode != 0:
        sys.exit(f"the job failed with status {job.returncode}")
    return json.loads(job.stdout)


def main() -> None:
    """Run the scenario and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().as_rank:
        run_rank()
        return
    results = {link: measure(link) for link in LINKS}
    rows = [
        [
            scenario.link_in_words(link),
            *(f"{seconds * 1e3:.1f}" for seconds in result["seconds"]),
            f"{result['speed']:.1%}",
            *result["found"],
        ]
        for link, result in results.items()
    ]
    titles = ["Link", "Plain (ms)", "TLS (ms)", "Speed kept", "Found, plain", "Found, TLS"]
    print(
        scenario.markdown(titles, rows),
        f"An exact all-reduce of 32 MiB between two emulated hosts; medians of {TURNS} turns. "
        f"Found counts which of {SAMPLES} runs of four values show in a capture of a broadcast. "
        f"{scenario.measured_on([])}",
        sep="\n\n",
    )
    if any(result["found"][1] or not result["found"][0] for result in results.values()):
        sys.exit("a capture must hold values without a key, and none with one")


if __name__ == "__main__":
    main()

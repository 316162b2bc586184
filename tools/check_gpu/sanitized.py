"""The program that compute-sanitizer watches: every kernel on small arrays, checked by the CPU.

Its ranks are threads, and it loads neither PyTorch nor CuPy, whose kernels would be watched too.
"""

import logging.handlers
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
from _lpcoll import lib
from numpy.typing import NDArray

import lpcoll
from lpcoll import _exchange
from lpcoll._arrays.cuda import memory
from lpcoll._arrays.cuda.array import DeviceArray

RANKS = 2
COUNT = 2 * 16384 + 777  # whole tiles, and one that ends within a block
CASES = (
    ("int8", "float32"),
    ("int3:block=16:rounding=stochastic", "float16"),
    ("e4m3", "float32"),
    ("bf16", "float32"),
    ("adaptive:bits=8", "float32"),
    ("adaptive:bits=2.5:rounding=dither", "float16"),
    ("exact", "float32"),
)


def on_gpu(values: NDArray[Any]) -> DeviceArray:
    array = memory.empty(values.shape, getattr(lib, f"LPCOLL_{values.dtype.name.upper()}"))
    memory.upload(array, values)
    return array


def allreduce(comm: lpcoll.Communicator, x: Any, codec: str) -> None:
    comm.allreduce(x, op="avg", codec=codec, algorithm="direct", feedback=lpcoll.ErrorFeedback())


def strided_allreduce(comm: lpcoll.Communicator, x: Any, codec: str) -> None:
    if isinstance(x, DeviceArray):
        x = replace(x, shape=((COUNT + 2) // 3,), strides=(3 * x.itemsize,))
    else:
        x = x[::3]
    comm.allreduce(x, codec=codec, algorithm="ring")


def exchange(comm: lpcoll.Communicator, x: Any, codec: str) -> None:
    """The launches of the process group's path. The communicator stands in for that group."""
    if not isinstance(x, DeviceArray):
        comm.allreduce(x, codec=codec, algorithm="direct")
        return
    plan = _exchange.Exchanger(comm).plan([_exchange.allreduce(x, codec=codec)])
    sizes = plan.send_bytes, plan.recv_bytes, plan.row_bytes, RANKS * plan.row_bytes
    # The phases run on the default stream, which the communicator's calls must wait for.
    sent, received, row, rows = (replace(on_gpu(np.zeros(n, np.uint8)), stream=0) for n in sizes)
    phases = plan.start([1])
    phases.encode(sent.address)
    requests = comm.isend(sent, 1 - comm.rank), comm.irecv(received, 1 - comm.rank)
    for request in requests:
        request.wait()
    phases.reduce(received.address, row.address)
    comm.allgather(row, rows)
    phases.decode(rows.address)
    phases.relative_errors()


def run_rank(store: Any, rank: int) -> list[str]:
    """Return the cases in which the GPU's bits are not the CPU's."""
    wrong = []
    gpu, cpu = (lpcoll.Communicator.from_store(store, rank, RANKS, timeout=600) for _ in range(2))
    with gpu, cpu:
        for call, codec, dtype in [
            *((allreduce, *case) for case in CASES),
            *((exchange, *case) for case in CASES if "rounding" not in case[0]),
            (strided_allreduce, *CASES[0]),
        ]:
            expected = np.random.default_rng(rank).standard_normal(COUNT).astype(dtype)
            array = on_gpu(expected)
            call(gpu, array, codec)
            call(cpu, expected, codec)
            case = f"{call.__name__} of {dtype} with {codec}"
            if memory.download(array).tobytes() != expected.tobytes():
                wrong.append(f"rank {rank}: {case} differs from the CPU's")
            elif rank == 0:
                print(f"{case}: the CPU's bits")
    return wrong


def main() -> None:
    # lpcoll only warns if it gives up its kernels, and there would be nothing left to watch.
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.addFilter(lambda record: "kernel" in record.getMessage())
    logging.getLogger("lpcoll").addHandler(warnings)
    os.environ.pop("LPCOLL_CUDA_KERNELS", None)
    keys: dict[str, bytes] = {}
    store = SimpleNamespace(set=keys.__setitem__, get=keys.get)
    with ThreadPoolExecutor(RANKS) as threads:
        wrong = chain(*threads.map(partial(run_rank, store), range(RANKS)))
    sys.exit("\n".join([*(record.getMessage() for record in warnings.buffer), *wrong]) or None)


if __name__ == "__main__":
    main()

"""Communicators over Horovod's ranks, and what of Horovod they cannot serve."""

import itertools
import os
from collections import defaultdict
from typing import Any, NoReturn

import horovod.torch as hvd
import torch

from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._communicator import Communicator
from lpcoll._deadline import until
from lpcoll._errors import TimeoutError

_OPS = {hvd.Average: "avg", hvd.Sum: "sum", hvd.Min: "min", hvd.Max: "max", hvd.Product: "prod"}

_operations_so_far: defaultdict[int, "itertools.count[int]"] = defaultdict(itertools.count)


def op_name(op: int) -> str:
    """Return lpcoll's name for one of Horovod's ops."""
    if op == hvd.Adasum:
        raise ValueError(
            "op=hvd.Adasum cannot be compressed, since it is not a sum; use hvd.Average or hvd.Sum"
        )
    if op not in _OPS:
        raise ValueError(f"op must be hvd.Average, Sum, Min, Max or Product, not {op!r}")
    return _OPS[op]


def check_job() -> None:
    """Refuse a job that has not started, or whose ranks may change."""
    if not hvd.is_initialized():
        raise ValueError("Horovod is not running; call hvd.init() first")
    if os.environ.get("HOROVOD_ELASTIC") == "1":
        raise ValueError(
            "Horovod's elastic mode cannot be used, since a communicator's ranks are fixed; "
            "launch with a fixed number of ranks"
        )


def unique_name(process_set: hvd.ProcessSet) -> str:
    """Name a Horovod operation alike on all ranks. Its own counter differs from rank to rank."""
    return f"lpcoll.{next(_operations_so_far[process_set.process_set_id])}"


def connect(process_set: hvd.ProcessSet, **options: Any) -> Communicator:
    """Horovod itself is the rendezvous, so it does not matter what launched the job."""

    def allgather(mine: bytes, timeout: float) -> bytes:
        peer_info = torch.tensor(list(mine), dtype=torch.uint8)
        handle = hvd.allgather_async(peer_info, unique_name(process_set), process_set)
        for _ in until(timeout, longest_pause=0.01):
            if hvd.poll(handle):
                return bytes(hvd.synchronize(handle).tolist())
        raise TimeoutError(f"not all ranks of {process_set} came within {timeout:g} s")

    rendezvous = Rendezvous(process_set.rank(), process_set.size(), allgather)
    communicator = Communicator(rendezvous, **options)
    # Horovod has no hook for this, and the ranks that have not joined would wait in vain.
    hvd.mpi_ops.mpi_lib.horovod_torch_join = _refuse_join
    return communicator


def _refuse_join(*_: object) -> NoReturn:
    raise RuntimeError(
        "hvd.join() cannot be used with lpcoll, since a rank that has joined takes no part in its "
        "reductions; give every rank the same number of steps"
    )

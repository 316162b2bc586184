"""What the scripts that time PyTorch share: starting their ranks, and taking turns."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import scenario

from lpcoll.bench._flags import launched_rank


def run(
    flags: argparse.Namespace, run_rank: Callable[[argparse.Namespace], None], ranks_each: int = 1
) -> None:
    """Be a rank, or start the script again on each emulated host."""
    if flags.as_rank or "TORCHELASTIC_RUN_ID" in os.environ:
        run_rank(flags)
    else:
        again = [sys.executable, sys.argv[0], "--as-rank", *sys.argv[1:]]
        sys.exit(subprocess.call([*scenario.netlab(flags.hosts, flags.rate, ranks_each), *again]))


def init_process_group(flags: argparse.Namespace, backend: str, ranks_each: int = 1) -> str:
    """Make the default group, and return words for where its ranks are."""
    import torch.distributed as dist

    size = flags.hosts * ranks_each if flags.as_rank else int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, rank=launched_rank(), world_size=size)
    if not flags.as_rank:
        return f"A group of {size}"
    if flags.hosts == 1:
        return f"{size} ranks on one host"
    link = "with no limit" if flags.rate == "none" else f"at {scenario.link_in_words(flags.rate)}"
    return f"{flags.hosts} emulated hosts {link}"


def take_turns(
    cases: Sequence[Callable[[], object]], warmup: int, turns: int, device: Any = "cpu"
) -> list[list[float]]:
    """Return each case's seconds in each turn. A case takes as long as its slowest rank."""
    import torch
    import torch.distributed as dist

    seconds = torch.zeros(len(cases), warmup + turns)
    for turn in range(warmup + turns):
        for index, case in enumerate(cases):
            dist.barrier()
            start = time.perf_counter()
            case()
            seconds[index, turn] = time.perf_counter() - start
    seconds = seconds.to(device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    timed: list[list[float]] = seconds[:, warmup:].tolist()
    return timed

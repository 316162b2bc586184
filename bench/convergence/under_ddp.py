"""A run under DDP, with a process for each rank. PyTorch's own hooks cannot be emulated."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tasks import TASKS, loss
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import lpcoll.torch

SUFFIX = " under DDP"


def train(task: str, steps: int, setting: str, seed: int) -> dict[str, float]:
    """`setting` is "PyTorch bf16", "PyTorch PowerSGD" or a codec, and then SUFFIX."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (Path(folder), task, steps, setting.removesuffix(SUFFIX), seed)
        torch.multiprocessing.spawn(_rank, arguments, TASKS[task]().ranks)
        result: dict[str, float] = json.loads(Path(folder, "result").read_text())
    return result


def _rank(rank: int, folder: Path, name: str, steps: int, setting: str, seed: int) -> None:
    task = replace(TASKS[name](), steps=steps)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=task.ranks)
    torch.manual_seed(seed)
    # One bucket: with more, PowerSGD's calls reach Gloo in different orders on different ranks.
    model, batches = DDP(task.model(), bucket_cap_mb=100), task.batches(seed)[:, rank]
    with _averaging(model, setting, seed) as bytes_reduced:
        task.optimize(model, lambda step: loss(model, task.train[batches[step]]).backward())
    if rank == 0:
        bits = 8 * bytes_reduced() / (steps * sum(p.numel() for p in model.parameters()))
        result = {"loss": task.validation_loss(model.module), "bits": bits}
        (folder / "result").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _bf16_hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """PyTorch's hook under another name: DDP refuses its own unless NCCL is there."""
    return default_hooks.bf16_compress_hook(state, bucket)


@contextmanager
def _averaging(model: DDP, setting: str, seed: int) -> Iterator[Callable[[], float]]:
    """Apply a setting to the model. Yield a function that tells the size of all that it reduced."""
    if not setting.startswith("PyTorch"):
        state, ranks = lpcoll.torch.compress(model, codec=setting), dist.get_world_size()
        yield lambda: state.stats().bytes_sent * ranks / (2 * (ranks - 1))
        return

    if setting == "PyTorch bf16":
        model.register_comm_hook(None, _bf16_hook)
    else:  # 2 is the earliest start that it allows
        low_rank = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2, random_seed=seed
        )
        model.register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)

    sizes: list[int] = []
    all_reduce = dist.all_reduce

    def counting_all_reduce(tensor: torch.Tensor, **options: Any) -> Any:
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, **options)

    with mock.patch.object(dist, "all_reduce", counting_all_reduce):
        yield lambda: sum(sizes)

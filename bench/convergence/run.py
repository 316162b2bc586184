"""Trains each task with each way of averaging gradients, and records how the runs end.

    torchrun --standalone --nproc-per-node 4 bench/convergence/run.py results.jsonl

A result is appended after every run, and runs that the file already holds are skipped.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from tasks import TASKS, Task
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP

import lpcoll.torch

FEEDBACK = " + feedback"
SETTINGS = (
    "exact",
    "PyTorch bf16",
    "PyTorch PowerSGD",
    "e5m2:scale=aps",
    "e5m2:scale=none",
    "e4m3:scale=aps",
    "e4m3:scale=none",
    "int8",
    "adaptive:bits=8",
    "adaptive:bits=4",
    "adaptive:bits=4" + FEEDBACK,
    "adaptive:bits=2",
    "adaptive:bits=2" + FEEDBACK,
)
SEEDS = (0, 1, 2)


def bf16_hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """PyTorch's hook under another name: DDP refuses its own unless NCCL is there."""
    return default_hooks.bf16_compress_hook(state, bucket)


@contextmanager
def averaging(model: DDP, setting: str, seed: int) -> Iterator[Callable[[], float]]:
    """Apply a setting to the model. Yield a function that tells this rank's bytes sent."""
    if not setting.startswith("PyTorch"):
        codec = setting.removesuffix(FEEDBACK)
        state = lpcoll.torch.compress(model, codec=codec, error_feedback=codec != setting)
        yield lambda: state.stats().bytes_sent
        return

    if setting == "PyTorch bf16":
        model.register_comm_hook(None, bf16_hook)
    else:  # 2 is the earliest start that it allows; no other setting has exact warm-up steps
        low_rank = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2, random_seed=seed
        )
        model.register_comm_hook(low_rank, powerSGD_hook.powerSGD_hook)

    # Gloo counts no bytes, so charge it the least that an all-reduce can send.
    sizes: list[int] = []
    all_reduce, ranks = dist.all_reduce, dist.get_world_size()

    def counting_all_reduce(tensor: torch.Tensor, **options: Any) -> Any:
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, **options)

    with mock.patch.object(dist, "all_reduce", counting_all_reduce):
        yield lambda: sum(sizes) * 2 * (ranks - 1) / ranks


def mean_over_ranks(*values: float) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals)
    return [float(total) for total in totals / dist.get_world_size()]


@torch.no_grad()  # type: ignore[untyped-decorator]
def validate(model: torch.nn.Module, task: Task) -> tuple[float, float]:
    """Return the loss and accuracy on the validation set, of which each rank takes a share."""
    inputs, targets = (x[dist.get_rank() :: dist.get_world_size()] for x in task.validation)
    logits, targets = model(inputs).flatten(0, -2), targets.flatten()
    loss, correct, count = mean_over_ranks(
        cross_entropy(logits, targets, reduction="sum").item(),
        (logits.argmax(-1) == targets).sum().item(),
        len(targets),
    )
    return loss / count, correct / count


def batches(task: Task, seed: int) -> torch.Tensor:
    """Return this rank's samples for each step. They depend on the seed, and not on the setting."""
    generator = torch.Generator().manual_seed(seed)
    shape = torch.Size((task.steps, dist.get_world_size(), task.batch_per_rank))
    samples = len(task.train[0])
    epochs = [
        torch.randperm(samples, generator=generator) for _ in range(0, shape.numel(), samples)
    ]
    return torch.cat(epochs)[: shape.numel()].view(shape)[:, dist.get_rank()]


def train(task: Task, setting: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = DDP(task.model())
    optimizer = task.optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.learning_rate_factor)
    inputs, targets = task.train
    with averaging(model, setting, seed) as bytes_sent:
        for batch in batches(task, seed):
            optimizer.zero_grad()
            cross_entropy(model(inputs[batch]).flatten(0, -2), targets[batch].flatten()).backward()
            optimizer.step()
            schedule.step()
    loss, accuracy = validate(model.module, task)
    (bytes_per_step,) = mean_over_ranks(bytes_sent() / task.steps)
    return {"loss": loss, "accuracy": accuracy, "bytes_per_step": bytes_per_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="a file of JSON lines, created or continued")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--settings", nargs="+", default=SETTINGS, help=f"codecs, each perhaps with '{FEEDBACK}'"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    done = {(run["task"], run["setting"], run["seed"]) for run in map(json.loads, lines)}
    dist.init_process_group("gloo")
    tasks = {name: TASKS[name]() for name in arguments.tasks}
    for setting, name, seed in itertools.product(arguments.settings, tasks, arguments.seeds):
        if (name, setting, seed) in done:
            continue
        run = {"task": name, "setting": setting, "seed": seed} | train(tasks[name], setting, seed)
        if dist.get_rank() == 0:
            print(f"{name}, {setting}, seed {seed}: loss {run['loss']:.4f}", flush=True)
            with arguments.results.open("a") as file:
                print(json.dumps(run), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

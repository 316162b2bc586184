"""A run whose ranks train alone, and meet through `lpcoll.torch.Averager`.

The ranks take turns on one thread. Only for a round does each have a thread of its own.
"""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from tasks import Task, loss

import lpcoll.torch


class Outer(NamedTuple):
    """How the ranks meet: every `interval` steps, with a step of SGD and Nesterov momentum."""

    codec: str
    interval: int
    rate: float
    momentum: float


def train(task: Task, outer: Outer, seed: int) -> dict[str, float]:
    """Return the loss, and a round's bits for each parameter: of payloads, and all that is sent."""
    batches, ranks = task.batches(seed), range(task.ranks)
    torch.manual_seed(seed)
    first = task.model()
    models = [copy.deepcopy(first) for _ in ranks]
    store = torch.distributed.HashStore()
    sgd = partial(
        torch.optim.SGD, lr=outer.rate, momentum=outer.momentum, nesterov=outer.momentum > 0
    )

    def connect(rank: int) -> lpcoll.torch.Averager:
        return lpcoll.torch.Averager(
            models[rank].named_parameters(),
            outer.codec,
            outer_optimizer=sgd,
            communicator=lpcoll.Communicator.from_store(store, rank, task.ranks),
        )

    def backward(rank: int, step: int) -> None:
        loss(models[rank], task.train[batches[step, rank]]).backward()

    rounds = []
    with ThreadPoolExecutor(task.ranks) as threads:
        averagers = [*threads.map(connect, ranks)]
        trainings = [task.optimizing(models[rank], partial(backward, rank)) for rank in ranks]
        for steps, *_ in zip(*trainings, strict=True):
            if steps % outer.interval == 0 or steps == task.steps:
                _ = [*threads.map(lpcoll.torch.Averager.average, averagers)]
                rounds.append(averagers[0].stats())
    parameters = sum(p.numel() for p in first.parameters())
    return {
        "loss": task.validation_loss(models[0]),
        "bits": mean(stats.bits_per_value for stats in rounds),
        "sent_bits": 8 * mean(stats.bytes_sent for stats in rounds) / parameters,
    }

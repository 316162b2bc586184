"""A run whose ranks are emulated in one process."""

import re
from contextlib import nullcontext
from statistics import mean

import torch
from tasks import Task, loss
from variance import AddedVariance

import lpcoll.torch

FEEDBACK = " + feedback"
_SMALLER_BATCH = re.compile(r"exact, (\d+)/(\d+) of the batch")
_MEASURE_EVERY = 4  # steps


def train(task: Task, setting: str, seed: int) -> dict[str, float]:
    """`setting` is a codec, perhaps with FEEDBACK, or such as "exact, 3/4 of the batch"."""
    codec, batches = setting.removesuffix(FEEDBACK), task.batches(seed)
    if share := _SMALLER_BATCH.fullmatch(setting):
        codec, batches = (
            "exact",
            batches[..., : task.rows_per_rank * int(share[1]) // int(share[2])],
        )
    torch.manual_seed(seed)
    model = task.model()
    ranks = lpcoll.torch.EmulatedRanks(
        model.named_parameters(), task.ranks, codec, error_feedback=setting.endswith(FEEDBACK)
    )
    variance = AddedVariance(model.parameters())
    bits, reported = [], []

    def backward(step: int) -> None:
        is_measured = codec != "exact" and (step + 1) % _MEASURE_EVERY == 0
        with variance.measuring() if is_measured else nullcontext():
            ranks.backward(lambda rank: loss(model, task.train[batches[step, rank]]))
        stats = ranks.stats()
        bits.append(stats.bits_per_value)
        reported.append(stats.added_variance)

    task.optimize(model, backward)
    late = slice(task.steps // 2, None)
    result = {"loss": task.validation_loss(model), "bits": mean(bits)}
    if codec == "exact":  # sampling variance is inversely proportional to the batch
        return result | {"added_variance": task.rows_per_rank / batches.shape[-1] - 1}
    return result | {
        "late_bits": mean(bits[late]),
        **variance.summary(),
        "late_reported_added_variance": mean(reported[late]),
    }

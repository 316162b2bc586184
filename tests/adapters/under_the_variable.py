"""Trains with each framework under LPCOLL_COMPRESS=int4, with and without lpcoll's adapter."""

import sys
from pathlib import Path

import torch
import trainer_runs

for train in (trainer_runs.with_accelerate, trainer_runs.with_trainer, trainer_runs.with_lightning):
    weights = {}
    for codec in (None, "int4", "exact"):
        folder = Path(sys.argv[1], f"{train.__name__}-{codec}")
        model, *_ = train(trainer_runs.Network(), folder, codec and {"codec": codec})
        weights[codec] = torch.nn.utils.parameters_to_vector(model.parameters())
    assert torch.equal(weights[None], weights["int4"]), train
    assert not torch.equal(weights[None], weights["exact"]), train
torch.distributed.destroy_process_group()

"""Trains a small network with DeepSpeed, in a job that may change its backend between runs."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups, safe_get_full_fp32_param
from torch import nn

import lpcoll.deepspeed

# Or DeepSpeed would compile an all-reduce over shared memory, which only its inference uses.
deepspeed.ops.__compatible_ops__ = {}

WIDTH, HIDDEN = 67, 301  # odd, so that shards are padded
BATCH = 16

_worlds = itertools.count()


@functools.cache
def _launchers_store():
    return next(dist.rendezvous("env://"))


@contextlib.contextmanager
def world(backend):
    store, rank, size = _launchers_store()
    store = dist.PrefixStore(f"world{next(_worlds)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    deepspeed.init_distributed()
    yield
    dist.barrier()
    dist.destroy_process_group()
    deepspeed.comm.comm.cdb = groups._WORLD_GROUP = groups.mpu = None
    groups._EXPERT_PARALLEL_GROUP, groups._EXPERT_DATA_PARALLEL_GROUP = {}, {}


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)
    )


def sgd(parameters):
    """Unlike Adam's, its steps show gradients of the wrong scale."""
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.5)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=3e-3)


def engine_for(stage, zero=None, *, model=network, optimizer=sgd, **config):
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 30_000,  # less than the network
            "stage3_param_persistence_threshold": 0,
            **(zero or {}),
        },
        **config,
    }
    module = model()
    optimizer = optimizer(module.parameters())
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def batch(number, dtype=torch.float32, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * number + rank)
    return torch.randn(BATCH, WIDTH, generator=generator).to(dtype)


def train(engine, steps):
    """Return this rank's losses."""
    losses, each = [], engine.gradient_accumulation_steps()
    for number in range(engine.global_steps * each, (engine.global_steps + steps) * each):
        x = batch(number, next(engine.parameters()).dtype)
        loss = nn.functional.mse_loss(engine(x).float(), x.float())
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def weights(engine):
    """Those that this rank computes with."""
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return torch.cat([p.detach().float().flatten() for p in engine.parameters()])


def master_weights(engine):
    """Those that the optimizer updates."""
    if not engine.zero_optimization():
        return weights(engine)
    return torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.parameters()])


class Run(NamedTuple):
    losses: list[float]
    update: torch.Tensor
    weights: torch.Tensor
    norm: float
    stats: object
    report: object


def run(engine, steps=3, codec=None):
    compression = codec and lpcoll.deepspeed.compress(engine, codec)
    before = master_weights(engine)
    losses = train(engine, steps)
    update, norm = master_weights(engine) - before, float(engine.get_global_grad_norm() or 0)
    figures = (compression.stats(), compression.report()) if compression else (None, None)
    return Run(losses, update, weights(engine), norm, *figures)

"""The runs behind the samples in tests/data/states, and the checks of those samples.

This uses only the public interface, so that the release that wrote the samples can run it too.
Gradients are fixed, and rates are powers of two, so that every processor gets the same bits.
"""

import copy
import hashlib
import io
import pickle
from functools import partial
from pathlib import Path

import torch
from torch import nn

import lpcoll
import lpcoll.torch

STATES = Path(__file__).parents[1] / "data" / "states"
SMALL, QUANTIZED = 64, 4096  # the second is the least that a communicator's own codec applies to
HOOK_OPTIONS = {"codec": "int4:rounding=stochastic", "error_feedback": True, "exact_below": 0}


def gradient(count, rank, step=0):
    return (torch.arange(count) * (37 + 2 * rank + 6 * step) % 251 - 125) / 128


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


# A job is an object that has a state, and a function that makes a step and returns its result.


def averager_job(rank):
    weights = nn.Parameter(torch.zeros(QUANTIZED))
    outer = partial(torch.optim.SGD, lr=0.5, momentum=0.5)
    averager = lpcoll.torch.Averager([weights], "int4", outer_optimizer=outer)

    def step(number):
        weights.detach().copy_(gradient(QUANTIZED, rank, number))
        averager.average()
        return weights.detach().clone()

    return averager, step


def emulated_ranks_job(_rank=0):
    ranks = lpcoll.torch.EmulatedRanks([nn.Parameter(torch.zeros(SMALL))], 3, **HOOK_OPTIONS)
    return ranks, partial(step_emulated_ranks, ranks)


def step_emulated_ranks(ranks, number):
    (weights,) = ranks._parameters
    weights.grad = None
    ranks.backward(lambda rank: weights @ gradient(SMALL, rank, number))
    return weights.grad


def horovod_job(rank):
    import lpcoll.horovod

    weights = nn.Parameter(torch.zeros(QUANTIZED))
    optimizer = lpcoll.horovod.DistributedOptimizer(
        torch.optim.SGD([weights], lr=0.5),
        [("weights", weights)],
        codec="int4",
        error_feedback=True,
    )

    def step(number):
        optimizer.zero_grad()
        (weights @ gradient(QUANTIZED, rank, number)).backward()
        optimizer.step()
        return weights.grad.clone()

    return optimizer, step


def sample_of(job, rank):
    """The state after two steps, and a digest of the results of two more."""
    owner, step = job(rank)
    step(0)
    step(1)
    return {"state": copy.deepcopy(owner.state_dict()), "next": digest([step(2), step(3)])}


def check_sample(job, name, rank=0):
    """Check that today's run has the stored state, and resumes from it. Return what has it."""
    stored = torch.load(STATES / f"{name}-v1-rank{rank}.pt", weights_only=True)
    assert_same(sample_of(job, rank), stored)
    owner, step = job(rank)
    owner.load_state_dict(stored["state"])
    assert_same(owner.state_dict(), stored["state"])
    assert digest([step(2), step(3)]) == stored["next"]
    return owner


def assert_same(actual, stored):
    """Compare nested states, bit for bit."""
    assert type(actual) is type(stored)
    if isinstance(stored, dict):
        if "lr" not in stored:  # a later torch may give its optimizers more settings
            assert actual.keys() == stored.keys()
        for key in stored:
            assert_same(actual[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(stored):
        torch.testing.assert_close(actual, stored, rtol=0, atol=0)
    else:
        assert actual == stored


# Objects that users pickle whole.


def emulated_layers():
    torch.manual_seed(0)
    layers = nn.ModuleList(
        [nn.Linear(3, 2), *(c(3, 2, 1) for c in (nn.Conv1d, nn.Conv2d, nn.Conv3d))]
    )
    lpcoll.torch.emulate(layers, "e4m3", "e5m2", accumulator="e5m10", kahan=True, refine=1)
    return layers.append(lpcoll.torch.Quantizer("int4", "int8"))


def whole_objects():
    ranks, step = emulated_ranks_job()
    step(0)
    step(1)
    public = [getattr(module, name) for module in (lpcoll, lpcoll.torch) for name in module.__all__]
    return {
        "layers": emulated_layers(),
        "ranks": ranks,
        "values": [
            lpcoll.Codec("adaptive", bits=4.5),
            lpcoll.Stats("ring", "tcp", 1, 2.5, 0.25, 4, 5),
            lpcoll.torch.HookStats(1, 2, 3, 0.5),
        ],
        "public": public,
    }


def whole_ddp_model():
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    state = lpcoll.torch.compress(model, **HOOK_OPTIONS)
    model(gradient(8, 0)).sum().backward()
    return {"model": model, "state": state}


def private_paths(value):
    """Return the private names of lpcoll's in a new pickle of `value`."""
    found = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("lpcoll") and "._" in f"{module}.{name}":
                found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(value))).load()
    return found

"""The runs behind tests/data/states/sharded-hook-v1.pt, which this writes if it is run."""

import os
from pathlib import Path

from torch_models import flat_sharded, mlp, sharded
from torch_ranks import dist, from_all_ranks, pose_as_two_hosts, torch, treat_gloo_as_nccl

from lpcoll.torch import compress

SAMPLE = Path(__file__).parents[1] / "data" / "states" / "sharded-hook-v1.pt"
OPTIONS = {"error_feedback": True, "exact_below": 0, "overrides": {"*.bias": "int3"}}
WIDTH = 3
EXACT_FROM_NOW_ON = {**OPTIONS, "warmup_steps": 100}


def models(local_groups):
    """Yield a name, and a function that builds a model of one unit with four parameters."""
    if local_groups:
        treat_gloo_as_nccl()
        pose_as_two_hosts()
    kinds = [*((sharded, replicas) for replicas in (1, 2, 4))]
    kinds += [(flat_sharded, strategy) for strategy in ("FULL_SHARD", "HYBRID_SHARD", "NO_SHARD")]
    for wrap, how in kinds:
        name = f"{wrap.__name__}({how}){' in local groups' * local_groups}"
        yield name, lambda wrap=wrap, how=how: wrap(how, torch.nn.Sequential(mlp(WIDTH, 2)))


def local_gradients(model, factor):
    torch.manual_seed(dist.get_rank())
    model.zero_grad()
    (factor * model(torch.randn(2, WIDTH)).sum()).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.cat([(g.to_local() if hasattr(g, "to_local") else g).flatten() for g in gradients])


def paid_out(build, saved):
    """Return what a state's residuals make of a gradient of zero, and the state after that."""
    model = build()
    state = compress(model, "int4", **EXACT_FROM_NOW_ON)
    state.load_state_dict(saved)
    return local_gradients(model, 0).tolist(), state.state_dict()


def write(local_groups):
    samples = {}
    for name, build in models(local_groups):
        model = build()
        state = compress(model, "int4", **OPTIONS)
        local_gradients(model, 1)
        saved = state.state_dict()
        paid, _ = paid_out(build, saved)
        saved["residuals"] = {key: x.tolist() for key, x in saved["residuals"].items()}
        samples[name] = from_all_ranks({"state": saved, "paid": paid})
    return samples


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    everything = write(False) | write(True)
    if dist.get_rank() == 0:
        torch.save(everything, SAMPLE)

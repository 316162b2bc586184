"""Small models and their data, the same in every process."""

import contextlib
import io

from torch_ranks import dist, flat, torch

nn = torch.nn
WIDTH = 97  # so that FSDP2's last shard is padded


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def mlp(width=96, layers=3):
    """Its weights are large enough to be quantized, and its biases are not."""
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(width, width) for _ in range(layers)))


class Branches(torch.nn.Module):
    """Has a layer that only `use_extra` reaches, one that nothing does, and a frozen one."""

    def __init__(self):
        super().__init__()
        self.main, self.extra, self.unused, self.frozen = mlp(layers=4)
        self.frozen.requires_grad_(False)
        self.use_extra = False

    def forward(self, x):
        x = self.frozen(self.main(x))
        return self.extra(x) if self.use_extra else x


def sharded(replicas=1, model=None, **options):
    """The first layer is left to the root, and the others are units within it."""
    from torch.distributed.fsdp import fully_shard

    shape, names = (replicas, dist.get_world_size() // replicas), ("replicate", "shard")
    mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
    model = model or mlp(WIDTH)
    for module in (*list(model)[1:], model):
        fully_shard(module, mesh=mesh if replicas > 1 else mesh["shard"], **options)
    return model


def local_values(model):
    return flat(parameter.to_local() for parameter in model.parameters())


def saved_and_loaded(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loss(model, step, rank=None):
    """The loss on one rank's batch of a step; by default, this rank's."""
    rank = dist.get_rank() if rank is None else rank
    weight = next(model.parameters())
    generator = torch.Generator().manual_seed(100 * step + rank)
    batch = torch.randn(8, weight.shape[-1], generator=generator).to(weight.device, weight.dtype)
    return model(batch).float().square().mean()


def reference_gradients(model, step, ranks=None):
    """The mean gradient of all ranks' batches, by name, from this process alone."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    model.zero_grad()
    (sum(loss(model, step, rank) for rank in ranks) / len(ranks)).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def backward(model, step):
    model.zero_grad()
    loss(model, step).backward()


def train(model, steps, scaler=None):
    """Plain SGD, which has no state of its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()


def _make_one_gradient_infinite(layer, inputs, output):
    # Unseen by the loss, so that only this one value of the gradient overflows.
    zero = layer.weight[0, 0] - layer.weight[0, 0].detach()
    zero.register_hook(lambda gradient: gradient + torch.inf)
    return output + zero


def check_one_inf_skips_one_step(model, layer, state, local_values):
    """Rank 1 gets one Inf in the gradient of `layer`, in step 2."""
    scaler = torch.amp.GradScaler(layer.weight.device.type, init_scale=1024.0)
    skipped = []
    for step in range(6):
        before = local_values()
        with contextlib.ExitStack() as hooks:
            if step == 2 and dist.get_rank() == 1:
                hook = layer.register_forward_hook(_make_one_gradient_infinite, prepend=True)
                hooks.enter_context(hook)
            train(model, [step], scaler)
        skipped.append(torch.equal(before, local_values()))
        assert bool(state.state_dict()["residuals"]) == (step != 2)
    assert skipped == [False, False, True, False, False, False]
    assert scaler.get_scale() == 512


def flat_sharded(strategy="FULL_SHARD", model=None, **options):
    """The same units under FSDP1, which takes the CPU only if it is named. Hybrids have 2 rows."""
    from torch.distributed import fsdp

    if "HYBRID" in strategy:
        options["device_mesh"] = dist.device_mesh.init_device_mesh(
            "cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard")
        )
    model = model or mlp(WIDTH)
    units = list(model)[1:]
    return fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.CustomPolicy(units.__contains__),
        **{"use_orig_params": True, **options},
    )


def replicated(model=None, **options):
    from torch.distributed._composable.replicate import replicate

    return replicate(model or mlp(WIDTH), **options)


def wide_loss(model, step):
    """`loss` for a model of `WIDTH`, whose parameters need not show that."""
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return model(torch.randn(8, WIDTH, generator=generator)).float().square().mean()


def train_wide(model, steps):
    """Train it as `train` does, and return this rank's values."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in steps:
        optimizer.zero_grad()
        wide_loss(model, step).backward()
        optimizer.step()
    return flat(p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())

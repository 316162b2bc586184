"""The PyTorch adapters on real GPUs. Each test also runs on the CPU, which keeps it in order."""

import contextlib
import functools
import os
import signal

import pytest
from torch_models import (
    backward,
    check_one_inf_skips_one_step,
    loss,
    mlp,
    reference_gradients,
    train,
)
from torch_ranks import (
    dist,
    flat,
    identical_on_all_ranks,
    on_ranks,
    pose_as_two_hosts,
    relative_error,
    torch,
)

import lpcoll
from lpcoll.torch import Averager, EmulatedRanks, Quantizer, compress, emulate

DDP = torch.nn.parallel.DistributedDataParallel
WIDTH = 601


def on_gpu(*values):
    missing = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs PyTorch with a GPU")
    return pytest.param("cuda", *values, marks=missing)


devices = pytest.mark.parametrize("device", ["cpu", on_gpu()])
groups = pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "gloo"), on_gpu("gloo"), on_gpu("lpcoll"), on_gpu("nccl")],
)


def fall_behind(x):
    """Keep the current stream busy, so that whoever fails to wait for it reads too early."""
    if x.is_cuda:
        torch.cuda._sleep(50_000_000)
    return x


@contextlib.contextmanager
def never_waiting(is_checked):
    """Have torch raise if one of its operations makes the CPU wait for the GPU."""
    if is_checked:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if is_checked:
        torch.cuda.set_sync_debug_mode("default")


def on_a_new_stream(device):
    module = torch.get_device_module(device)
    module.synchronize()
    return module.stream(module.Stream())


def check_gradients(model, step, bound):
    actual = flat(getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters())
    expected = flat(reference_gradients(mlp(WIDTH), step).values())
    assert relative_error(actual.cpu(), expected) < bound
    assert identical_on_all_ranks([actual])


def check_ddp(device):
    with on_a_new_stream(device):
        model = DDP(mlp(WIDTH).to(device), bucket_cap_mb=1)
        for parameter in model.parameters():
            parameter.register_hook(fall_behind)
        state = compress(model, "exact")
        for step, (codec, bound) in enumerate([("exact", 1e-5), ("int8", 0.02), ("bf16", 0.01)]):
            state.codec = codec
            backward(model, step)
            check_gradients(model, step, bound)
    return state


@groups
@on_ranks(2)
def test_ddp_on_a_stream_that_lags(device, backend):
    state = check_ddp(device)
    assert (state.stats().bytes_sent == 0) == (backend == "nccl")  # which has this one host


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), on_gpu("nccl")])
@on_ranks(4, hosts="aabb")
def test_ddp_on_two_hosts(device, backend):
    assert check_ddp(device).stats().bytes_saved > 0


@pytest.mark.parametrize(
    ("device", "backend", "size"),
    [
        ("cpu", "gloo", 2),
        on_gpu("gloo", 3),
        on_gpu("nccl", 1),
        on_gpu("nccl", 2),
        on_gpu("nccl", 4),
    ],
)
@on_ranks(None)
def test_the_process_group_gives_the_bits_of_direct(device, backend, size):
    def trained(wrap, **options):
        model = wrap(mlp(WIDTH).to(device))
        scaler = torch.amp.GradScaler(device, growth_interval=1)
        state = compress(model, "int8", True, grad_scaler=scaler, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step, codec in enumerate(["int8", "adaptive:bits=4", "e4m3:rounding=stochastic"] * 2):
            state.codec = codec
            optimizer.zero_grad()
            output = fall_behind(scaler.scale(loss(model, step)))
            # By then DDP has rebuilt its buckets, for which it waits. Gloo always does.
            with never_waiting(step > 2 and backend == "nccl" and "transport" in options):
                output.backward()
            scaler.step(optimizer)
            scaler.update()
        assert 0 < state.stats().relative_error < 0.2
        return flat(getattr(p, "to_local", p.clone)() for p in model.parameters())

    def shard(model):
        mesh = dist.device_mesh.init_device_mesh(device, (size,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    from torch.distributed.fsdp import fully_shard

    pose_as_two_hosts()
    cases = [(functools.partial(DDP, bucket_cap_mb=1), {})]
    if size > 1:  # FSDP2 makes no collectives on one rank
        cases.append((shard, {"weight_codec": "int8"}))
    with on_a_new_stream(device):
        for wrap, options in cases:
            expected = trained(wrap, algorithm="direct", **options)
            assert torch.equal(trained(wrap, transport="process_group", **options), expected)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), on_gpu("nccl")])
@on_ranks(2, killed=[1])
def test_a_lost_rank_ends_the_wait_in_the_process_group(device, backend):
    def train_and_wait():
        backward(model, 2)
        torch.get_device_module(device).synchronize()
        backward(model, 3)

    pose_as_two_hosts()
    model = DDP(mlp().to(device))
    compress(model, transport="process_group")
    train(model, range(2))
    torch.get_device_module(device).synchronize()
    if dist.get_rank() == 1:  # between the all-to-all and the all-gather
        lpcoll._exchange.Exchange.reduce = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(lpcoll.PeerError) as raised:
        train_and_wait()
    assert raised.value.rank == 1


@groups
@on_ranks(2)
def test_ddp_skips_an_overflow(device, backend):
    model = DDP(mlp().to(device))
    state = compress(model, "int8", error_feedback=True)
    check_one_inf_skips_one_step(model, model.module[1], state, lambda: flat(model.parameters()))


@devices
@on_ranks(2)
def test_a_state_loads_on_either_device_and_gives_the_same_bits(device):
    def step(model):
        model.zero_grad()
        model(torch.eye(96, device=model.device) * (1 + dist.get_rank())).mul(
            slopes.to(model.device)
        ).sum().backward()
        return model.module.weight.grad.cpu()

    slopes = torch.randn(96, 96, generator=torch.Generator().manual_seed(dist.get_rank()))
    models = [DDP(torch.nn.Linear(96, 96, bias=False).to(place)) for place in ("cpu", device)]
    states = [compress(model, "int4", error_feedback=True) for model in models]
    for first, second in ((0, 1), (1, 0)):
        without_residuals = step(models[first])
        saved = states[first].state_dict()
        assert [residual.device.type for residual in saved["residuals"].values()] == ["cpu"]
        states[second].load_state_dict(saved)
        expected = step(models[first])
        assert torch.equal(step(models[second]), expected)
        assert not torch.equal(expected, without_residuals)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), on_gpu("lpcoll"), on_gpu("nccl")])
@on_ranks(2)
def test_fsdp(device, backend):
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(WIDTH), dist.device_mesh.init_device_mesh(device, (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
        module.register_full_backward_pre_hook(lambda _, gradients: (fall_behind(gradients[0]),))
    compress(model, "int8", error_feedback=True, weight_codec="int12")
    for step in range(2):
        backward(model, step)
        check_gradients(model, step, 0.02)


@devices
@on_ranks(2, backend="lpcoll")
def test_the_backend_orders_its_work_with_streams(device):
    rank = dist.get_rank()
    with on_a_new_stream(device):
        x = fall_behind(torch.zeros(10_000, device=device)).add_(rank + 1)
        parts = [torch.zeros_like(x) for _ in range(2)]
        gathering = dist.all_gather(parts, x.clone(), async_op=True)
        summing = dist.all_reduce(x, async_op=True)
    assert gathering.wait()
    assert [part.unique().tolist() for part in parts] == [[1], [2]]
    doubled = summing.get_future().then(lambda done: fall_behind(done.value()[0]) * 2)
    assert doubled.wait().unique().tolist() == [6]

    sparse = torch.eye(4, device=device)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1, 1, 0, 0]


@devices
@on_ranks(2, backend="lpcoll")
def test_the_backend_serves_ddp_and_torchs_own_hook(device):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    plain, hooked = (DDP(mlp(WIDTH).to(device), bucket_cap_mb=1) for _ in range(2))
    hooked.register_comm_hook(None, fp16_compress_hook)
    for step in range(2):
        for model, bound in ((plain, 1e-5), (hooked, 0.01)):
            backward(model, step)
            check_gradients(model, step, bound)


@groups
@on_ranks(2)
def test_the_averager(device, backend):
    model = mlp().to(device)
    averager = Averager(model.parameters(), "int8", process_group=dist.group.WORLD)
    start = flat(model.parameters())
    train(model, range(2))
    mean = flat(model.parameters()) / 2
    dist.all_reduce(mean)
    averager.average()
    assert relative_error(flat(model.parameters()) - start, mean - start) < 0.02
    assert identical_on_all_ranks(model.parameters())


@devices
def test_emulation_rounds_as_on_the_cpu(device):
    values = torch.randn(2, 64, 96)
    x = values[0].to(device, copy=True).requires_grad_()
    rounded = Quantizer("e4m3", "e5m2")(x)
    rounded.backward(values[1].to(device))
    assert torch.equal(rounded.cpu(), lpcoll.quantize(values[0], "e4m3"))
    assert torch.equal(x.grad.cpu(), lpcoll.quantize(values[1], "e5m2"))

    results = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        model = emulate(torch.nn.Linear(96, 96).to(place), "int8", "bf16")
        ranks = EmulatedRanks(model.parameters(), 2, "int8")
        ranks.backward(lambda rank: model(values[rank].to(place)).sum())  # noqa: B023
        results.append(model.weight.grad.cpu())
    assert relative_error(*results) < 0.01

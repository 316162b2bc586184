"""The PyTorch adapters on tensors that show lpcoll the stand-in's memory, against plain ones."""

from functools import partial

import pytest
from posing import PosingScaler, hook_on, note_the_devices_of_futures, pose_fsdp
from torch_models import check_one_inf_skips_one_step, local_values, mlp, sharded, train
from torch_ranks import dist, flat, on_ranks, torch, treat_gloo_as_nccl

import lpcoll
from lpcoll.torch import HookState, Quantizer, compress, hook

DDP = torch.nn.parallel.DistributedDataParallel
GPU = torch.device("cuda", 0)
WIDTH = 301
DIRECT = {"algorithm": "direct"}


ways = pytest.mark.parametrize(
    "way", [DIRECT, {"transport": "process_group"}], ids=["own", "group"]
)


@ways
@pytest.mark.parametrize("hosts", ["ab", "aabb"])
@on_ranks(None)
def test_ddp_gives_the_cpus_bits_and_states_pass_between_them(standin, hosts, way):
    def start(reduce, **options):
        model = DDP(mlp(WIDTH), bucket_cap_mb=0.5)
        state = HookState(model, "int4", True, overrides={"1.weight": "bf16"}, **options)
        model.register_comm_hook(state, reduce)
        return model, state

    def train_both(steps):
        before = scaler.state_dict()
        for model in (on_cpu, on_gpu):
            scaler.load_state_dict(before)
            train(model, steps, scaler)
        assert torch.equal(flat(on_gpu.parameters()), flat(on_cpu.parameters()))

    treat_gloo_as_nccl()
    standin.switches.eager = True  # since torch's operations and Gloo's wait for no stream
    futures = note_the_devices_of_futures()
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    on_cpu, cpu_state = start(hook, grad_scaler=scaler, **DIRECT)
    on_gpu, gpu_state = start(hook_on(standin), grad_scaler=PosingScaler(standin, scaler), **way)
    train_both(range(3))
    assert futures[-1] == [GPU]
    saved = cpu_state.state_dict(), gpu_state.state_dict()
    torch.testing.assert_close(saved[1]["residuals"], saved[0]["residuals"], rtol=0, atol=0)

    assert saved[1]["loss_scale"] == saved[0]["loss_scale"] == 2**18
    errors = [state.stats().relative_error for state in (cpu_state, gpu_state)]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)

    gpu_state.load_state_dict(saved[0])
    cpu_state.load_state_dict(saved[1])
    train_both(range(3, 5))
    for model, state in ((on_cpu, cpu_state), (on_gpu, gpu_state)):
        # This has a far lower loss scale, of which the residuals are not told.
        with pytest.warns(UserWarning, match="destroying the gradient"):
            check_one_inf_skips_one_step(model, model.module[1], state, partial(values_of, model))
    assert torch.equal(values_of(on_gpu), values_of(on_cpu))


def values_of(model):
    return flat(model.parameters())


@ways
@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(4)
def test_fsdp_gives_the_cpus_bits(standin, replicas, way):
    def trained(way):
        model = sharded(replicas)
        state = compress(model, "e4m3", True, weight_codec="int8", **way)
        check_one_inf_skips_one_step(model, model[1], state, lambda: local_values(model))
        return local_values(model)

    standin.switches.eager = True
    expected = trained(DIRECT)
    pose_fsdp(standin)
    assert torch.equal(trained(way), expected)
    assert standin.counters().launches > 0


@ways
@on_ranks(4)
def test_hsdp_chooses_and_reports_as_on_the_cpu(standin, way):
    def report(way):
        model = sharded(2)
        state = compress(model, "auto", weight_codec="int8", **way)
        train(model, range(5))
        return state.report()

    standin.switches.eager = True
    expected = report(DIRECT)
    pose_fsdp(standin)
    for row, wanted in zip(report(way), expected, strict=True):
        assert (row.codec, row.weight_codec) == (wanted.codec, wanted.weight_codec)
        for figure in ("error", "added_variance", "weight_error"):
            assert getattr(row, figure) == pytest.approx(getattr(wanted, figure), rel=1e-3)
    assert expected["0.weight"].bits < 10


@on_ranks(2, backend="lpcoll")
def test_the_backend_gives_the_cpus_results(standin):
    def results(place):
        def new(count=6000, dtype=torch.float32):
            generator = torch.Generator().manual_seed(dist.get_rank())
            return place((100 * torch.rand(count, generator=generator)).to(dtype))

        group, bitwise = dist.group.WORLD, dist.AllreduceOptions()
        bitwise.reduceOp = dist.ReduceOp.BXOR
        mine, peer = 3000 * (1 + group.rank()), 1 - group.rank()
        works = [
            group.allreduce([new(dtype=torch.bfloat16)]),
            group.allreduce([new()[::2]]),
            group.allreduce([new(dtype=torch.int32)], bitwise),
            group.broadcast([new(dtype=torch.float8_e4m3fn)], dist.BroadcastOptions()),
            group.allgather([[new(), new()]], [new()]),
            group.allgather([[new(3000), new()]], [new(mine)]),
            group.reduce_scatter([new()], [[new(), new()]]),
            group.alltoall([new(), new()], [new(), 2 * new()]),
            group.gather([[new(), new()]], [new()], dist.GatherOptions()),
            group.send([new()], peer),
            group.recv([new()], peer),
        ]
        return [[x.cpu().float() for x in work.get_future().wait()] for work in works]

    futures, expected = note_the_devices_of_futures(), results(lambda x: x)
    standin.tensor(torch.zeros(1))  # from here on, torch has a current stream
    stream, waits, threads = torch.cuda.current_stream(), [], []
    stream.synchronize = lambda: waits.append(GPU)
    torch.cuda.current_stream, torch.cuda.set_device = lambda device: stream, threads.append
    torch.testing.assert_close(results(standin.tensor), expected, rtol=0, atol=0)
    assert standin.counters().bytes_to_host > 0
    assert futures[-1] == [GPU]
    assert set(threads) <= set(waits) == {GPU}


@on_ranks(1)
def test_the_quantizer_rounds_on_the_device(standin):
    values = torch.randn(100, 200)
    x = standin.tensor(values)
    type(x).to = lambda x, device: x if device == GPU else pytest.fail("it left the device")
    rounded = Quantizer("int8")(x)
    assert rounded.is_cuda
    assert torch.equal(rounded.cpu(), lpcoll.quantize(values, "int8"))

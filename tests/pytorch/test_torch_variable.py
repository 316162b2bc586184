"""LPCOLL_COMPRESS within the ranks. test_torch_unedited.py starts whole scripts."""

import contextlib
import copy
import gc
import io
import os
import pickle
import socket
import sys
import weakref
from unittest import mock

import pytest
from torch_models import WIDTH, flat_sharded, mlp, replicated, sharded, train_wide, wide_loss
from torch_ranks import (
    dist,
    flat,
    from_all_ranks,
    on_ranks,
    relative_error,
    torch,
    treat_gloo_as_nccl,
)

import _lpcoll_torch
import lpcoll
from lpcoll.torch import compress

DDP = torch.nn.parallel.DistributedDataParallel
CODEC = "int4:rounding=dither"  # whose bits depend on the parameters' names and on the step
SETTING = f"lpcoll: LPCOLL_COMPRESS={CODEC} "
STEPS = range(3)


def ddp(**options):
    return DDP(mlp(WIDTH), **options)


def set_variable(value=CODEC, store=None):
    """Start the job again, as if `import torch` had found this value. Collective."""
    store, backend = store or dist.distributed_c10d._get_default_store(), dist.get_backend()
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    os.environ["LPCOLL_COMPRESS"] = value
    _lpcoll_torch.register()
    dist.init_process_group(backend, store=dist.PrefixStore("2", store), rank=rank, world_size=size)
    sys.stderr = io.StringIO()


def lines_of_the_job():
    lines = "".join(from_all_ranks(sys.stderr.getvalue())).splitlines()
    return [line.removeprefix(SETTING) for line in lines if line.startswith("lpcoll")]


def check_against_compress(cases):
    """Each case trains a model, on which it calls its argument, and returns the result."""
    plain = [case(lambda model: None) for case in cases]
    explicit = [case(lambda model: compress(model, CODEC)) for case in cases]
    set_variable()
    for case, unwanted, expected in zip(cases, plain, explicit, strict=True):
        assert torch.equal(case(lambda model: None), expected), case
        assert not torch.equal(expected, unwanted), case


def training(build, *arguments, **options):
    def case(prepare):
        model = build(*arguments, **options)
        prepare(model)
        return train_wide(model, STEPS)

    return case


@pytest.mark.parametrize("backend", ["gloo", pytest.param("lpcoll", marks=pytest.mark.torch_slow)])
@on_ranks(2)
def test_every_kind_of_model_gets_the_bits_of_compress_and_one_line(backend):
    check_against_compress([*map(training, (ddp, ddp, replicated, sharded, flat_sharded))])
    assert lines_of_the_job() == [
        f"compresses the gradients of Sequential ({kind}) on 2 ranks"
        for kind in ("DDP", "replicate", "FSDP2", "FSDP1")
    ]


@pytest.mark.torch_slow
@on_ranks(2)
def test_auto_gives_the_bits_of_compress_and_the_summary_its_added_variance():
    model = ddp()
    state = compress(model, "auto:noise=0.01")
    expected = train_wide(model, range(5))
    set_variable("Auto:noise=1%")
    assert torch.equal(train_wide(ddp(), range(5)), expected)
    assert "LPCOLL_COMPRESS=auto:noise=0.01 compresses" in lines_of_the_job()[0]
    (job,) = (each for each in gc.get_objects() if type(each).__name__ == "Job")
    assert job.report._summary().endswith(f"; added variance {state.stats().added_variance:.2%}")


@pytest.mark.torch_slow
@on_ranks(4)
def test_hybrid_sharding_and_mixed_precision():
    from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

    check_against_compress(
        [
            training(sharded, 2),
            training(sharded, 4),
            training(sharded, reshard_after_forward=2),
            training(sharded, 2, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
            training(flat_sharded, "HYBRID_SHARD"),
            training(flat_sharded, "NO_SHARD", use_orig_params=False),
            training(flat_sharded, mixed_precision=MixedPrecision(torch.bfloat16)),
        ]
    )
    assert len(lines_of_the_job()) == 2


def accumulating(build):
    def case(prepare):
        model = build()
        prepare(model)
        if hasattr(model, "no_sync"):
            with model.no_sync():
                wide_loss(model, 7).backward()
        else:
            model.set_requires_gradient_sync(False)
            wide_loss(model, 7).backward()
            model.set_requires_gradient_sync(True)
        wide_loss(model, 8).backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return train_wide(model, ())

    return case


def joining(prepare):
    """Rank 1 has no batch at all, and so never calls the model."""
    model = ddp()
    prepare(model)
    with model.join(divide_by_initial_world_size=False):
        train_wide(model, () if dist.get_rank() == 1 else STEPS)
    return flat(model.parameters())


def evaluating_on_one_rank_first(prepare):
    model = ddp()
    prepare(model)
    if dist.get_rank() == 0:
        wide_loss(model, 0)
    return train_wide(model, STEPS)


def two_models_in_one_pass(prepare):
    models = torch.nn.Sequential(ddp(), ddp())
    for model in models:
        prepare(model)
    return train_wide(models, STEPS)


def scaling_the_loss(prepare):
    model, scaler = ddp(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(wide_loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**24
    return flat(model.parameters())


def in_float64(prepare):
    model = DDP(mlp(WIDTH).double())
    prepare(model)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return train_wide(model, STEPS)


@pytest.mark.torch_slow
@on_ranks(3)
def test_what_scripts_do_with_their_models():
    check_against_compress(
        [
            *map(accumulating, (ddp, replicated, sharded, flat_sharded)),
            training(ddp, static_graph=True),
            training(ddp, find_unused_parameters=True, gradient_as_bucket_view=True),
            training(ddp, init_sync=False),
            training(lambda: copy.deepcopy(ddp())),
            joining,
            evaluating_on_one_rank_first,
            two_models_in_one_pass,
            scaling_the_loss,
            in_float64,
        ]
    )


def frozen_at_first(build):
    """As a GAN's discriminator is, while the generator trains."""

    def case(prepare):
        model = build()
        prepare(model)
        model.requires_grad_(False)
        model(torch.ones(8, WIDTH, requires_grad=True)).sum().backward()
        model.requires_grad_(True)
        return train_wide(model, STEPS)

    return case


@pytest.mark.torch_slow
@on_ranks(2)
def test_a_model_that_is_frozen_in_its_first_backward_pass():
    check_against_compress([*map(frozen_at_first, (sharded, flat_sharded))])


class WithOlderSignature(torch.nn.Sequential):
    def named_parameters(self, prefix="", recurse=True):
        return super().named_parameters(prefix, recurse)


class HidingALayer(torch.nn.Sequential):
    def named_parameters(self, *arguments, **keywords):
        listed = super().named_parameters(*arguments, **keywords)
        return ((name, parameter) for name, parameter in listed if not name.startswith("0."))


def with_an_ignored_lazy_layer(prepare):
    model = torch.nn.Sequential(mlp(WIDTH), torch.nn.LazyLinear(4))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
    model = DDP(model)
    prepare(model)
    return train_wide(model, STEPS)


@pytest.mark.torch_slow
@on_ranks(2)
def test_models_that_list_their_parameters_in_their_own_way():
    check_against_compress(
        [
            training(lambda: DDP(WithOlderSignature(*mlp(WIDTH)))),
            training(lambda: DDP(HidingALayer(*mlp(WIDTH)))),
            training(lambda: sharded(model=HidingALayer(*mlp(WIDTH)))),
            with_an_ignored_lazy_layer,
        ]
    )


def in_a_pipeline(build):
    def case(prepare):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
        model = build()
        prepare(model)
        stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=alone)
        schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
        torch.manual_seed(dist.get_rank())
        schedule.step(torch.randn(8, WIDTH), target=torch.zeros(8, WIDTH))
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return train_wide(model, ())

    return case


def tensor_parallel(wrap):
    def case(prepare):
        from torch.distributed.tensor import Replicate, parallel

        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        model = torch.nn.Sequential(*mlp(WIDTH), torch.nn.Linear(WIDTH, 128))
        plan = {"3": parallel.ColwiseParallel(output_layouts=Replicate())}
        model = wrap(parallel.parallelize_module(model, mesh["tensor"], plan), mesh["data"])
        prepare(model)
        wide_loss(model, 0).backward()
        gradient = next(model.parameters()).grad
        return gradient.to_local() if hasattr(gradient, "to_local") else gradient

    return case


@pytest.mark.torch_slow
@on_ranks(4)
def test_beside_pipeline_and_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard

    check_against_compress(
        [
            in_a_pipeline(sharded),
            tensor_parallel(lambda model, mesh: fully_shard(model, mesh=mesh)),
            tensor_parallel(lambda model, mesh: DDP(model, device_mesh=mesh)),
        ]
    )


def compiling(build):
    def case(prepare):
        torch.compiler.reset()
        model = build()
        prepare(model)
        step = torch.compile(lambda x: model(x).square().mean().backward(), backend="aot_eager")
        step(torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank())))
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return train_wide(torch.compile(model, backend="aot_eager"), STEPS)

    return case


@pytest.mark.torch_slow
@on_ranks(2)
def test_compiled_models_and_steps():
    def compiled_within():
        return DDP(torch.compile(mlp(WIDTH), backend="aot_eager"))

    builds = [ddp, replicated, flat_sharded]
    if torch.__version__ >= "2.13":  # 2.9 cannot compile such a step of FSDP2, even without lpcoll
        builds.append(sharded)
    check_against_compress([*map(compiling, builds), training(compiled_within)])


class OwnReduceScatter:
    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        output_tensor.fill_(0.25)


def with_hook(build, register, after_steps):
    def case():
        model = build()
        if after_steps:
            wide_loss(model, 9).backward()
        register(model)
        return train_wide(model, STEPS)

    return case


@pytest.mark.parametrize("after_steps", [0, pytest.param(1, marks=pytest.mark.torch_slow)])
@on_ranks(2)
def test_a_model_keeps_the_scripts_hook_or_call_of_compress(after_steps):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def for_every_unit(model):
        for module in (*list(model)[1:], model):
            module.set_custom_reduce_scatter(OwnReduceScatter())

    hooks = [
        (ddp, lambda model: model.register_comm_hook(None, fp16_compress_hook)),
        (ddp, lambda m: m._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)),
        (sharded, for_every_unit),
        (flat_sharded, lambda m: m.register_comm_hook(0.25, lambda x, _, shard: shard.fill_(x))),
        *((b, lambda m: compress(m, "int8")) for b in (ddp, replicated, sharded, flat_sharded)),
    ]
    if not after_steps:  # later, replicate() ignores it
        hooks.append((replicated, lambda m: m.register_comm_hook(None, fp16_compress_hook)))
    cases = [with_hook(build, register, after_steps) for build, register in hooks]
    expected = [case() for case in cases]
    set_variable()
    for index, (case, values) in enumerate(zip(cases, expected, strict=True)):
        assert torch.equal(case(), values), index
    if not after_steps:
        assert set(lines_of_the_job()) == {
            f"leaves Sequential ({kind}) as it is: {reason}"
            for kind in ("DDP", "replicate", "FSDP1", "FSDP2")
            for reason in (
                "it has a communication hook of its own",
                "the script compresses it itself",
            )
        }

    model = ddp()
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(RuntimeError, match="only be called once"):
        model.register_comm_hook(None, fp16_compress_hook)


@pytest.mark.torch_slow
@on_ranks(2)
def test_a_layer_that_is_dropped_after_wrapping_does_no_harm():
    def train():
        whole, shards = ddp(find_unused_parameters=True), sharded()
        shards[0].requires_grad_(False)
        del whole.module[2], shards[0]
        return [train_wide(model, STEPS) for model in (whole, shards)]

    expected = train()
    set_variable("int8")
    assert all(0 < error < 1e-3 for error in map(relative_error, train(), expected))


@pytest.mark.torch_slow
@on_ranks(2)
def test_a_step_that_is_captured_in_a_cuda_graph_stays_exact():
    def backward(model):
        model.zero_grad()
        wide_loss(model, 0).backward()
        return flat(parameter.grad for parameter in model.parameters())

    exact = backward(ddp())
    set_variable()
    model = ddp()
    assert not torch.equal(backward(model), exact)
    capturing = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
    with mock.patch.multiple(torch.cuda, **capturing):
        assert torch.equal(backward(model), exact)
    assert lines_of_the_job()[1:] == [
        "leaves Sequential (DDP) as it is: its step is captured in a CUDA graph"
    ]


class OwnStore(dist.Store):
    """Has only what Gloo needs. With `is_gone`, its host has ended."""

    def __init__(self, store):
        super().__init__()
        self._store, self.is_gone = store, False

    def _call(self, name, *arguments):
        if self.is_gone:
            raise dist.DistNetworkError("Broken pipe")
        return getattr(self._store, name)(*arguments)

    def set(self, key, value):
        self._call("set", key, value)

    def get(self, key):
        return self._call("get", key)

    def add(self, key, value):
        return self._call("add", key, value)

    def wait(self, keys, timeout=None):
        self._call("wait", keys)


@pytest.mark.torch_slow
@pytest.mark.parametrize("is_gone", [False, True])
@on_ranks(2)
def test_a_store_that_cannot_answer_does_not_end_the_job(is_gone):
    expected = training(ddp)(lambda model: compress(model, CODEC))
    store = OwnStore(dist.distributed_c10d._get_default_store())
    set_variable(store=store)
    store.is_gone = is_gone
    assert torch.equal(train_wide(ddp(), STEPS), expected)
    assert lines_of_the_job() == ["compresses the gradients of Sequential (DDP) on 2 ranks"]


@pytest.mark.parametrize(
    "name",
    [
        "INTERFACE",
        *(
            pytest.param(name, marks=pytest.mark.torch_slow)
            for name in ("ADVERTISE", "PORTS", "THREADS", "RAILS", "LINK", "EARLY_MIB")
        ),
    ],
)
@on_ranks(1)
def test_a_bad_value_of_another_variable_ends_a_rank_as_it_starts(name):
    os.environ |= {"LPCOLL_INTERFACE": " LO ", "LPCOLL_ADVERTISE": " ", f"LPCOLL_{name}": "b@d"}
    with pytest.raises(SystemExit, match=f"^lpcoll: LPCOLL_{name}.*b@d"):
        set_variable()


@pytest.mark.torch_slow
@on_ranks(1)
def test_a_port_that_is_taken_at_the_start_is_no_bad_value():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        os.environ |= {"LPCOLL_INTERFACE": "lo", "LPCOLL_PORTS": str(taken.getsockname()[1])}
        set_variable()
    assert dist.is_initialized()


@on_ranks(2)
def test_a_model_that_cannot_be_served_trains_as_before_and_says_why():
    def alone():
        return ddp(process_group=[dist.new_group([rank]) for rank in range(2)][dist.get_rank()])

    def skipping():
        return ddp(find_unused_parameters=True, skip_all_reduce_unused_params=True)

    expected = [train_wide(build(), STEPS) for build in (alone, skipping)]
    set_variable()
    assert all(map(torch.equal, (train_wide(b(), STEPS) for b in (alone, skipping)), expected))
    first, second = sorted(lines_of_the_job())
    assert first == "leaves Sequential (DDP) as it is: it has only one rank"
    assert second.endswith("without skip_all_reduce_unused_params")


@pytest.mark.torch_slow
@on_ranks(4)
def test_a_model_of_several_groups_gets_one_line_even_without_rank_0():
    set_variable()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [1, 2, 3])]
    train_wide(ddp(process_group=groups[dist.get_rank() // 2]), STEPS)
    if dist.get_rank():
        train_wide(ddp(process_group=groups[2]), STEPS)
    assert sorted(lines_of_the_job()) == [
        f"compresses the gradients of Sequential (DDP) on {size} ranks" for size in (2, 3)
    ]


@pytest.mark.parametrize("as_nccl", [False, pytest.param(True, marks=pytest.mark.torch_slow)])
@on_ranks(2)
def test_copies_hold_nothing_of_lpcoll_and_a_dropped_model_is_freed(as_nccl):
    if as_nccl:
        treat_gloo_as_nccl()
    names = list(ddp().state_dict())
    set_variable()
    model = ddp()
    train_wide(model, STEPS)
    assert "compresses" in lines_of_the_job()[0]
    assert list(model.state_dict()) == names
    if dist.get_rank() == 0:  # alone, as scripts do it
        for each in (model, model.module, model.state_dict(), copy.deepcopy(model)):
            assert b"lpcoll" not in pickle.dumps(each)

    for build in (ddp, replicated, flat_sharded):
        model = build()
        train_wide(model, STEPS)
        parameter = weakref.ref(next(model.parameters()))
        del model
        gc.collect()
        assert parameter() is None, build


@pytest.mark.parametrize(("other", "fault"), [("", "does not have it"), ("int8", "has int8")])
@pytest.mark.parametrize(
    "build",
    [ddp, *(pytest.param(b, marks=pytest.mark.torch_slow) for b in (sharded, flat_sharded))],
)
@on_ranks(3, killed=[2])
def test_a_rank_with_another_value_or_none_is_named(build, other, fault):
    set_variable(other if dist.get_rank() == 2 else CODEC)
    if dist.get_rank() == 2:
        with contextlib.suppress(RuntimeError):  # it finds out when the others end
            train_wide(build(), STEPS)
    else:
        with pytest.raises(lpcoll.MismatchError, match=f"LPCOLL_COMPRESS: .* rank 2 {fault}"):
            train_wide(build(), STEPS)


@pytest.mark.torch_slow
@on_ranks(2, killed=[1])
def test_ranks_that_have_not_met_wait_only_so_long():
    from lpcoll.torch._auto import agreement

    agreement._GRACE_SECONDS = 0.1
    set_variable("" if dist.get_rank() else CODEC)
    with pytest.raises(RuntimeError if dist.get_rank() else lpcoll.MismatchError):
        train_wide(ddp(init_sync=False), STEPS)

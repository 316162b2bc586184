"""FSDP1 and replicate(), against a single process, and the models that are not served."""

import pytest
from torch_models import (
    WIDTH,
    flat_sharded,
    mlp,
    reference_gradients,
    replicated,
    train_wide,
    wide_loss,
)
from torch_ranks import (
    dist,
    from_all_ranks,
    on_ranks,
    pose_as_two_hosts,
    relative_error,
    torch,
    treat_gloo_as_nccl,
)

from lpcoll.torch import HookState, compress, hook

DDP = torch.nn.parallel.DistributedDataParallel
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD")


def errors(model, step, plain=None, passes=1):
    """Of each gradient, which is what SGD at a rate of 1 takes from the weights."""
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    def weights():
        with FSDP.summon_full_params(model):
            return {name: p.detach().clone() for name, p in model.named_parameters()}

    before, plain = weights(), plain or mlp(WIDTH)
    plain.load_state_dict(before, strict=False)
    model.zero_grad()
    for _ in range(passes - 1):
        with model.no_sync():
            wide_loss(model, step).backward()
    wide_loss(model, step).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after, expected = weights(), reference_gradients(plain, step)
    return {n: relative_error(before[n] - after[n], passes * g) for n, g in expected.items()}


def lossy(found):
    assert max(found.values()) < 0.03
    return {name for name in found if found[name] > 1e-3}


def check_strategy(strategy, use_orig_params=True, **options):
    model = flat_sharded(strategy, use_orig_params=use_orig_params)
    state = compress(model, "int8", overrides={"1.weight": "exact"}, warmup_steps=1, **options)
    assert lossy(errors(model, 0)) == set()
    assert lossy(errors(model, 1, passes=2)) == {"0.weight", "2.weight"}
    assert state.stats().steps == 2
    assert 0 < state.stats().relative_error < 0.03


@on_ranks(4)
def test_every_strategy_quantizes_all_but_small_and_named_parameters():
    for strategy in STRATEGIES:
        check_strategy(strategy)
    check_strategy("FULL_SHARD", use_orig_params=False)
    check_strategy("HYBRID_SHARD", transport="process_group")


@pytest.mark.torch_slow
@on_ranks(4)
def test_with_a_step_within_each_host_as_under_nccl():
    treat_gloo_as_nccl()
    pose_as_two_hosts()
    for strategy in ("FULL_SHARD", "NO_SHARD", "HYBRID_SHARD"):
        check_strategy(strategy, error_feedback=True)


@pytest.mark.torch_slow
@pytest.mark.parametrize("backend", ["gloo", "lpcoll"])
@on_ranks(3)
def test_the_savings_are_against_what_fsdp1_would_send(backend):
    model = flat_sharded()
    state = compress(model, "int8")
    train_wide(model, range(1))
    stats, values = state.stats(), sum(p.numel() for p in mlp(WIDTH).parameters())
    assert stats.bytes_sent + stats.bytes_saved == pytest.approx(4 * values * 2 / 3, rel=0.002)
    assert stats.bytes_saved > 2 * stats.bytes_sent


@pytest.mark.torch_slow
@on_ranks(2)
def test_mixed_precision_and_tied_frozen_and_checkpointed_layers():
    from torch.distributed.fsdp import MixedPrecision
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for layer in list(self)[1:]:
                x = checkpoint(layer, x, use_reentrant=True)
            return x

    def build():
        model = Checkpointed(*mlp(WIDTH))
        model[0].twin = model[0].weight
        model[1].bias.requires_grad_(False)
        return model

    model = flat_sharded(model=build())
    state = compress(model, "int8", overrides={"0.twin": "exact"})
    assert lossy(errors(model, 0, build())) == {"1.weight", "2.weight"}
    assert state.stats().steps == 1

    model = flat_sharded(mixed_precision=MixedPrecision(torch.bfloat16))
    compress(model, "int8")
    assert max(errors(model, 0).values()) < 0.03


@pytest.mark.torch_slow
@on_ranks(4)
def test_a_resumed_run_has_the_same_bits_as_do_replicas():
    for strategy, shards in (("FULL_SHARD", 4), ("HYBRID_SHARD", 2), ("NO_SHARD", 1)):
        model, resumed = flat_sharded(strategy), flat_sharded(strategy)
        state, resumed_state = (
            compress(each, "int4:rounding=dither", True, overrides={"*.bias": "int8"})
            for each in (model, resumed)
        )
        train_wide(model, range(2))
        assert state.state_dict()["residuals"]
        for ours, theirs in zip(resumed.parameters(), model.parameters(), strict=True):
            ours.data.copy_(theirs)
        resumed_state.load_state_dict(state.state_dict())
        mine = train_wide(model, range(2, 4))
        assert torch.equal(train_wide(resumed, range(2, 4)), mine)
        assert torch.equal(from_all_ranks(mine)[dist.get_rank() % shards], mine)


@pytest.mark.torch_slow
@on_ranks(2)
def test_an_overflow_in_one_shard_clears_the_residuals_of_all_ranks():
    model = flat_sharded(use_orig_params=False)
    state = compress(model, "int8", error_feedback=True)
    train_wide(model, range(1))
    assert state.state_dict()["residuals"]

    def overflow(layer, inputs, output):
        zero = layer.weight[0, 0] - layer.weight[0, 0].detach()
        zero.register_hook(lambda gradient: gradient + torch.inf)
        return output + zero

    if dist.get_rank() == 1:
        model.module[0].register_forward_hook(overflow)
    wide_loss(model, 1).backward()
    is_finite = all(p.grad.isfinite().all() for p in model.parameters())
    assert from_all_ranks(is_finite) == [False, True]
    assert not state.state_dict()["residuals"]


@on_ranks(2)
def test_replicate_has_the_bits_of_ddp_however_it_gets_the_hook():
    options = {"codec": "int4:rounding=dither", "overrides": {"1.weight": "exact"}}
    ddp, before, after, by_hand = DDP(mlp(WIDTH)), replicated(), replicated(), replicated()
    with torch.no_grad():
        wide_loss(after, 0)
    states = [compress(model, **options) for model in (ddp, before, after)]
    by_hand.register_comm_hook(HookState(by_hand, **options), hook)
    expected = train_wide(ddp, range(3))
    assert not torch.equal(train_wide(replicated(), range(3)), expected)
    for model in (before, after, by_hand):
        assert torch.equal(train_wide(model, range(3)), expected)
    assert states[0].stats() == states[1].stats()


@pytest.mark.torch_slow
@on_ranks(2)
def test_the_replicate_that_is_built_on_fsdp2():
    module = pytest.importorskip("torch.distributed._composable.replicate_with_fsdp")
    model = module.replicate(mlp(WIDTH))
    state = compress(model, "int8")
    wide_loss(model, 0).backward()
    expected = reference_gradients(mlp(WIDTH), 0)
    found = {
        n: relative_error(p.grad.full_tensor(), expected[n]) for n, p in model.named_parameters()
    }
    assert lossy(found) == {"0.weight", "1.weight", "2.weight"}
    assert state.stats().steps == 1


@on_ranks(2)
def test_what_is_not_served_says_so_and_is_not_sent_to_ddp():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def from_package(package, name):
        return type(name, (torch.nn.Sequential,), {"__module__": package})(mlp())

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    stage = PipelineStage(mlp(), dist.get_rank(), 2, torch.device("cpu"))
    for model, reason in (
        (parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}), "only tensor-parallel"),
        (stage, "stage.submod"),
        (ScheduleGPipe(stage, 2), "stage.submod"),
        (torch.nn.DataParallel(mlp()), "one process"),
        (from_package("deepspeed.runtime.engine", "DeepSpeedEngine"), "docs/guides/deepspeed.md"),
        (from_package("megatron.core", "DistributedDataParallel"), "is from megatron.core"),
        (torch.nn.ModuleDict({"policy": DDP(mlp())}), "part is policy"),
        (torch.nn.Sequential(replicated()), "part is 0"),
        (torch.optim.SGD(mlp().parameters()), "not a model"),
    ):
        for function in (compress, HookState):
            with pytest.raises(TypeError, match=f"does not serve .*{reason}") as raised:
                function(model)
            assert "wrap" not in str(raised.value)

    for model in (flat_sharded(), replicated()):
        with pytest.raises(ValueError, match="weight_codec is for FSDP2"):
            compress(model, weight_codec="int8")
        compress(model)
        with pytest.raises(ValueError, match="has a communication hook already"):
            compress(model)
    with pytest.raises(ValueError, match="meta device"):
        compress(replicated(mlp().to("meta")))

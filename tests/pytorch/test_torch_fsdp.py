"""FSDP2 and HSDP, against a single process."""

import os
import signal

import pytest
from torch_models import (
    WIDTH,
    backward,
    check_one_inf_skips_one_step,
    local_values,
    loss,
    mlp,
    reference_gradients,
    sharded,
    train,
)
from torch_ranks import dist, flat, from_all_ranks, on_ranks, relative_error, torch

import lpcoll
from lpcoll.torch import compress

MESHES = pytest.mark.parametrize("replicas", [1, 2], ids=["fsdp", "hsdp"])


def gradients(model):
    return {n: p.grad.full_tensor() for n, p in model.named_parameters() if p.grad is not None}


def errors(model, step):
    backward(model, step)
    expected = reference_gradients(mlp(WIDTH), step)
    return {name: relative_error(g, expected[name]) for name, g in gradients(model).items()}


@pytest.mark.parametrize(
    ("backend", "replicas"), [("gloo", 1), ("gloo", 2), ("gloo", 4), ("lpcoll", 2)]
)
@on_ranks(4)
def test_exact_gradients_are_the_mean(backend, replicas):
    model = sharded(replicas)
    state = compress(model, "exact", weight_codec="exact")
    for step in range(2):
        backward(model, step)
        torch.testing.assert_close(gradients(model), reference_gradients(mlp(WIDTH), step))
    assert state.stats().steps == 2
    assert state.stats().bytes_sent > 0


@on_ranks(2)
def test_sum_and_premultiplied_sum():
    summing, dividing = sharded(), sharded()
    for module in (*summing[1:], summing):
        module.set_force_sum_reduction_for_comms(True)
    for module in (*dividing[1:], dividing):
        module.set_gradient_divide_factor(8)
    expected = reference_gradients(mlp(WIDTH), 0)
    for model, factor in ((summing, 1), (dividing, 2 / 8)):
        compress(model, "exact")
        backward(model, 0)
        torch.testing.assert_close(gradients(model), {n: g * factor for n, g in expected.items()})


@pytest.mark.parametrize("replicas", [1, 2, 4])
@on_ranks(4)
def test_every_unit_is_quantized_but_for_small_and_named_parameters(replicas):
    model = sharded(replicas)
    state = compress(model, "int8", overrides={"1.weight": "exact"}, warmup_steps=1)
    assert max(errors(model, 0).values()) < 1e-5
    assert state.stats().bytes_saved == 0
    found = errors(model, 1)
    assert {name for name in found if found[name] > 1e-5} == {"0.weight", "2.weight"}
    assert max(found.values()) < 0.03
    assert state.stats().bytes_saved > 0
    assert 0 < state.stats().relative_error < 0.03


@pytest.mark.parametrize("reshard_after_forward", [True, False, 2])
@on_ranks(4)
def test_quantized_weights_are_the_same_on_all_ranks_and_in_both_passes(reshard_after_forward):
    model, original = sharded(reshard_after_forward=reshard_after_forward), mlp(WIDTH)
    compress(model, "exact", weight_codec="int8:rounding=stochastic")
    shards, seen = local_values(model), []

    def look(layer):
        seen.append((layer.weight.detach().clone(), layer.bias.detach().clone()))

    def look_now_and_in_backward(layer, inputs, output):
        look(layer)
        output.grad_fn.register_hook(lambda *_: look(layer))

    model[1].register_forward_hook(look_now_and_in_backward, prepend=True)
    backward(model, 0)
    (weight, bias), (weight_in_backward, _) = seen
    assert 0 < relative_error(weight, original[1].weight.detach()) < 0.02
    assert torch.equal(bias, original[1].bias)
    assert torch.equal(weight, weight_in_backward)
    assert all(torch.equal(weight, theirs) for theirs in from_all_ranks(weight))
    assert torch.equal(local_values(model), shards)


@on_ranks(2)
def test_bf16_and_accumulation_without_sync():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    state = compress(model, "int8", error_feedback=True)
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        loss(model, step).backward()
    expected = sum(flat(reference_gradients(mlp(WIDTH), step).values()) for step in range(2))
    assert relative_error(flat(gradients(model).values()), expected) < 0.03
    assert state.stats().steps == 1


@on_ranks(2)
def test_nested_backward_passes_are_one_step():
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for layer in list(self)[1:]:
                x = checkpoint(layer, x, use_reentrant=True)
            return x

    model = sharded(model=Checkpointed(*mlp(WIDTH)))
    state = compress(model, "exact")
    assert max(errors(model, 0).values()) < 1e-5
    assert state.stats().steps == 1


@on_ranks(2)
def test_a_pipeline_schedule_reduces_outside_of_backward():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model = sharded()
    state = compress(model, "int8")
    stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=alone)
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(torch.randn(8, WIDTH), target=torch.zeros(8, WIDTH))
    assert state.stats().steps == 2
    assert state.stats().bytes_saved > 0


@on_ranks(2)
def test_frozen_and_unused_parameters():
    plain = mlp(WIDTH)
    plain[1].bias.requires_grad_(False)
    plain[2].spare = torch.nn.Parameter(torch.zeros(10))
    model = sharded(model=plain)
    compress(model, "int8")
    with pytest.warns(UserWarning, match="sharded with 2.weight got no gradient"):
        found = errors(model, 0)
    assert {name for name in found if found[name] > 1e-5} == {"0.weight", "1.weight"}
    assert max(found.values()) < 0.03


@MESHES
@on_ranks(4)
def test_one_inf_makes_every_rank_skip_one_step(replicas):
    model = sharded(replicas)
    state = compress(model, "int8", error_feedback=True)
    check_one_inf_skips_one_step(model, model[1], state, lambda: local_values(model))


@MESHES
@on_ranks(4)
def test_a_resumed_run_has_the_same_bits_as_do_replicas(replicas):
    def start():
        model, codec = sharded(replicas), "int4:rounding=dither"
        return model, compress(model, codec, True, weight_codec="int8:rounding=stochastic")

    (model, state), (resumed, resumed_state) = start(), start()
    train(model, range(2))
    assert len(state.state_dict()["residuals"]) == 3 * replicas
    resumed.load_state_dict(model.state_dict())
    resumed_state.load_state_dict(state.state_dict())
    train(model, range(2, 4))
    train(resumed, range(2, 4))
    mine = local_values(model)
    assert torch.equal(local_values(resumed), mine)
    assert torch.equal(from_all_ranks(mine)[dist.get_rank() % (4 // replicas)], mine)


@on_ranks(2, killed=[1])
def test_a_dead_peer_raises_from_backward():
    model = sharded(reshard_after_forward=False)
    compress(model)
    output = loss(model, 0)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(lpcoll.PeerError):
        output.backward()


@on_ranks(2)
def test_compressing_twice_is_refused():
    model = sharded()
    compress(model)
    with pytest.raises(ValueError, match="compressed already"):
        compress(model)

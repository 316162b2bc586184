"""The DDP hook's gradients, against a single process."""

import copy
import os
import signal
import threading

import pytest
from torch_models import (
    Branches,
    Layer,
    backward,
    check_one_inf_skips_one_step,
    loss,
    mlp,
    reference_gradients,
    train,
)
from torch_ranks import dist, flat, identical_on_all_ranks, on_ranks, relative_error, torch

import lpcoll
from lpcoll.torch import HookState, compress, hook

DDP = torch.nn.parallel.DistributedDataParallel


def gradients(model):
    return {name: p.grad for name, p in model.module.named_parameters() if p.grad is not None}


def quantized_names(model, step):
    """Run a step, and tell which gradients came out other than exact."""
    backward(model, step)
    expected = reference_gradients(mlp(), step)
    return {n for n, g in gradients(model).items() if relative_error(g, expected[n]) > 1e-5}


WEIGHTS = {"0.weight", "1.weight", "2.weight"}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("gloo", {"bucket_cap_mb": 0.03}),
        ("gloo", {"gradient_as_bucket_view": True}),
        ("gloo", {"static_graph": True}),
        ("lpcoll", {"bucket_cap_mb": 0.03}),
    ],
)
@on_ranks(3)
def test_exact_gradients_are_the_mean_before_and_after_the_rebuild(backend, options):
    model = DDP(mlp(), **options)
    model.register_comm_hook(HookState(model, "exact"), hook)
    for step in range(4):
        backward(model, step)
        torch.testing.assert_close(gradients(model), reference_gradients(mlp(), step))


@pytest.mark.parametrize(
    ("codec", "bound"),
    [("adaptive:bits=4", 0.3), ("int8:rounding=stochastic", 0.03), ("e5m2:scale=aps", 0.2)],
)
@on_ranks(3)
def test_lossy_gradients_are_close_and_parameters_identical(codec, bound):
    model = DDP(mlp())
    compress(model, codec, error_feedback=True)
    backward(model, 0)
    expected = flat(reference_gradients(mlp(), 0).values())
    assert 1e-4 < relative_error(flat(gradients(model).values()), expected) < bound
    train(model, range(5))
    assert identical_on_all_ranks(model.parameters())


@on_ranks(2)
def test_bf16_models_and_convolutions_in_channels_last():
    def convolution():
        torch.manual_seed(0)
        return torch.nn.Conv2d(32, 32, 3).to(torch.bfloat16, memory_format=torch.channels_last)

    def output(model, rank):
        images = torch.randn(2, 32, 5, 5, generator=torch.Generator().manual_seed(rank))
        return model(images.bfloat16()).float().square().mean()

    model, reference = DDP(convolution()), convolution()
    compress(model, "int8", error_feedback=True)
    output(model, dist.get_rank()).backward()
    ((output(reference, 0) + output(reference, 1)) / 2).backward()
    assert relative_error(model.module.weight.grad, reference.weight.grad) < 0.02
    assert identical_on_all_ranks(gradients(model).values())


@on_ranks(2)
def test_complex_and_mixed_dtypes():
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            dtypes = (torch.float32, torch.complex64, torch.float64, torch.complex64)
            self.layers = torch.nn.ModuleList(torch.nn.Linear(96, 96, dtype=d) for d in dtypes)

        def forward(self, x):
            return sum(layer(x.to(layer.weight.dtype)).abs() for layer in self.layers)

    model = DDP(Mixed())
    state = compress(model, "int8", error_feedback=True)
    for step in range(3):
        backward(model, step)
        for name, expected in reference_gradients(Mixed(), step).items():
            assert (gradients(model)[name] - expected).norm() < 0.03 * expected.norm(), name
        assert identical_on_all_ranks(gradients(model).values())
    state.load_state_dict(state.state_dict())


@on_ranks(2)
def test_no_sync_sends_nothing_until_the_last_pass():
    model = DDP(mlp())
    state = compress(model, "exact")
    with model.no_sync():
        loss(model, 0).backward()
    assert state.stats().bytes_sent == state.stats().steps == 0
    loss(model, 1).backward()
    first, second = reference_gradients(mlp(), 0), reference_gradients(mlp(), 1)
    torch.testing.assert_close(gradients(model), {n: first[n] + second[n] for n in first})


@pytest.mark.parametrize("backend", ["gloo", "lpcoll"])
@pytest.mark.parametrize("divide_by_all", [True, False])
@on_ranks(2)
def test_a_rank_that_has_joined_sends_zeros(backend, divide_by_all):
    model = DDP(mlp(), bucket_cap_mb=0.03)
    state = compress(model, "int16", error_feedback=True)
    with model.join(divide_by_initial_world_size=divide_by_all):
        for step in range(2 + 2 * dist.get_rank()):
            backward(model, step)
    assert state.stats().steps == 4
    if dist.get_rank() == 1:
        expected = flat(reference_gradients(mlp(), 3, [1]).values()) / (2 if divide_by_all else 1)
        assert relative_error(flat(gradients(model).values()), expected) < 1e-3


@on_ranks(2)
def test_unused_and_frozen_parameters():
    model, reference = DDP(Branches(), find_unused_parameters=True, bucket_cap_mb=0.03), Branches()
    compress(model, "exact")
    for step in range(3):
        model.module.use_extra = dist.get_rank() == step
        backward(model, step)
        reference.zero_grad()
        for rank in range(2):
            reference.use_extra = rank == step
            (loss(reference, step, rank) / 2).backward()
        expected = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
        torch.testing.assert_close(gradients(model), expected)


@pytest.mark.parametrize("backend", ["gloo", "lpcoll"])
@on_ranks(2)
def test_sparse_gradients_stay_sparse_and_exact(backend):
    def embedder():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(100, 96, sparse=True), Layer(96, 96))

    model, reference = DDP(embedder()), embedder()
    state = compress(model, "int8")
    words = [torch.tensor([1, 5, 5]), torch.tensor([5, 70])]
    (sum(reference(each).sum() for each in words) / 2).backward()
    for _ in range(3):
        model.zero_grad()
        model(words[dist.get_rank()]).sum().backward()
        assert model.module[0].weight.grad.is_sparse
        torch.testing.assert_close(
            model.module[0].weight.grad.to_dense(), reference[0].weight.grad.to_dense()
        )
        assert 0 < relative_error(model.module[1].weight.grad, reference[1].weight.grad) < 0.02
    assert state.stats().steps == 3


@on_ranks(4)
def test_the_ranks_are_those_of_the_models_group():
    pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
    model = DDP(mlp(), process_group=pair)
    compress(model, "exact")
    backward(model, 0)
    expected = reference_gradients(mlp(), 0, dist.get_process_group_ranks(pair))
    torch.testing.assert_close(gradients(model), expected)


@on_ranks(2)
def test_calls_start_while_backward_still_runs():
    model = DDP(mlp(width=1500), bucket_cap_mb=1)
    state = compress(model, "int8")
    train(model, range(2))
    comm = state._buckets._route.transport.comm
    calls_before = comm.stats().calls
    finished = []

    def look(gradient):
        # A call that has started needs nothing more from this thread in order to finish.
        comm.barrier()
        finished.append(comm.stats().calls - calls_before - 1)

    model.module[0].weight.register_hook(look)
    backward(model, 2)
    assert finished == [2]


@on_ranks(2)
def test_hybrid_precision():
    model = DDP(mlp())
    overrides = {"0.weight": "exact", "1.bias": "int4", "[01].*": "exact"}
    state = compress(model, "int4", overrides=overrides, warmup_steps=2)
    assert quantized_names(model, 0) == quantized_names(model, 1) == set()
    assert state.stats().bytes_saved == state.stats().relative_error == 0
    assert quantized_names(model, 2) == {"1.bias", "2.weight"}
    state.codec = "exact"
    assert state.codec == lpcoll.Codec("exact")
    assert quantized_names(model, 3) == {"1.bias"}

    for exact_below, quantized in ((96, 6), (97, 3), (96 * 96 + 1, 0)):
        model = DDP(mlp())
        compress(model, "int4", exact_below=exact_below)
        assert len(quantized_names(model, 0)) == quantized


@on_ranks(2)
def test_overrides_know_tied_parameters_and_wrapped_layers_by_their_plain_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    plain = mlp(layers=5)
    plain[4].weight = plain[0].weight
    plain[1], plain[2] = checkpoint_wrapper(plain[1]), torch.compile(plain[2], backend="eager")
    model = DDP(plain)
    overrides = dict.fromkeys(["1.weight", "2.weight", "4.weight"], "exact")
    state = compress(model, "int8", error_feedback=True, overrides=overrides)
    backward(model, 0)
    assert list(state.state_dict()["residuals"]) == ["3.weight"]


@on_ranks(2)
def test_stats_give_bytes_saved_and_error():
    model = DDP(mlp(width=512))
    state = compress(model, "int8")
    for step in range(2):
        backward(model, step)
    stats, exact_bytes = state.stats(), 2 * 4 * len(flat(model.parameters()))
    assert stats.steps == 2
    assert stats.bytes_sent + stats.bytes_saved == exact_bytes
    assert stats.bytes_sent == pytest.approx(exact_bytes * 8.25 / 32, rel=0.02)
    expected = flat(reference_gradients(mlp(width=512), 1).values())
    actual_error = relative_error(flat(gradients(model).values()), expected)
    assert stats.relative_error == pytest.approx(actual_error, rel=0.3)


@on_ranks(2)
def test_residuals_follow_their_parameters_through_the_rebuild():
    # The one bucket keeps its index and size, but its equally large parameters are reversed.
    model = DDP(mlp())
    state = compress(model, "int3", error_feedback=True)
    total = 0
    for _ in range(4):
        backward(model, 0)
        total += flat(gradients(model).values())
    state.codec = "exact"  # pays out the residuals
    backward(model, 0)
    total += flat(gradients(model).values())
    assert model._has_rebuilt_buckets
    assert relative_error(total / 5, flat(reference_gradients(mlp(), 0).values())) < 1e-5
    assert not state.state_dict()["residuals"]


@pytest.mark.parametrize("codec", ["int8", "adaptive:bits=4", "e4m3"])
@on_ranks(3)
def test_one_inf_makes_every_rank_skip_one_step(codec):
    model = DDP(mlp())
    state = compress(model, codec, error_feedback=True)
    check_one_inf_skips_one_step(model, model.module[1], state, lambda: flat(model.parameters()))


@on_ranks(2)
def test_residuals_follow_the_loss_scale():
    plain, scaled = DDP(mlp()), DDP(mlp())
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, growth_factor=4)
    compress(plain, "int4", error_feedback=True)
    compress(scaled, "int4", error_feedback=True, grad_scaler=scaler)
    train(plain, range(5))
    train(scaled, range(5), scaler)
    assert torch.equal(flat(plain.parameters()), flat(scaled.parameters()))


@on_ranks(2)
def test_other_hooks_can_chain_on_ours_but_not_wait_for_it():
    def doubling(state, bucket):
        return hook(state, bucket).then(lambda done: 2 * done.value())

    def waiting(state, bucket):
        future = hook(state, bucket)
        future.wait()
        return future

    model = DDP(mlp(), bucket_cap_mb=0.03)
    model.register_comm_hook(HookState(model, "exact"), doubling)
    for step in range(2):
        backward(model, step)
    expected = {name: 2 * value for name, value in reference_gradients(mlp(), 1).items()}
    torch.testing.assert_close(gradients(model), expected)

    model = DDP(mlp(), bucket_cap_mb=0.03)
    model.register_comm_hook(HookState(model), waiting)
    backward(model, 0)
    with pytest.raises(RuntimeError, match="chain on it"):
        backward(model, 1)


@on_ranks(2)
def test_compiled_and_copied_models():
    model = DDP(mlp())
    compress(torch.compile(model, backend="eager"), "int8")
    assert quantized_names(model, 0) == WEIGHTS
    duplicate = copy.deepcopy(model)
    assert quantized_names(duplicate, 0) == set()
    compress(duplicate, "int8")
    assert quantized_names(duplicate, 1) == WEIGHTS


@on_ranks(2, killed=[1])
def test_a_dead_peer_raises_from_backward():
    model = DDP(mlp(), bucket_cap_mb=0.03)
    compress(model)
    train(model, range(2))
    output = loss(model, 2)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(lpcoll.PeerError) as raised:
        output.backward()
    assert raised.value.rank == 1


@on_ranks(2)
def test_ranks_with_different_codecs_raise():
    model = DDP(mlp())
    compress(model, ["int8", "int4"][dist.get_rank()])
    with pytest.raises(lpcoll.MismatchError):
        backward(model, 0)


@on_ranks(2)
def test_ctrl_c_ends_a_backward_that_waits():
    model = DDP(mlp())
    compress(model)
    if dist.get_rank() == 0:
        interrupt = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
        model.module[0].weight.register_hook(lambda _: interrupt.start())
        with pytest.raises(KeyboardInterrupt):
            backward(model, 0)
    dist.barrier()


@on_ranks(1)
def test_what_cannot_be_served_says_what_it_needs():
    with pytest.raises(TypeError, match="wrap it in DistributedDataParallel, or call fully_shard"):
        compress(mlp())
    with pytest.raises(ValueError, match="without skip_all_reduce_unused_params"):
        compress(DDP(mlp(), find_unused_parameters=True, skip_all_reduce_unused_params=True))

    model = DDP(mlp())
    for options, error, message in (
        ({"codec": "int99"}, ValueError, "int99"),
        ({"codec": "adaptive:tol=0.01", "error_feedback": True}, ValueError, "one or the other"),
        ({"error_feedback": "yes"}, TypeError, "True or False"),
        ({"overrides": {"module.0.*": "exact"}}, ValueError, "such as 0.weight"),
        ({"overrides": ["0.weight"]}, TypeError, "map name patterns to codecs"),
        ({"warmup_steps": -1}, ValueError, "0 or more"),
        ({"exact_below": 0.5}, TypeError, "must be an integer"),
        ({"grad_scaler": 1024}, TypeError, "must be a GradScaler"),
        ({"weight_codec": "int8"}, ValueError, "for FSDP2"),
        ({"transport": "pigeon"}, ValueError, "pigeon"),
    ):
        with pytest.raises(error, match=message):
            compress(model, **options)

    state = compress(model, "int8")  # none of the above has left anything behind
    with pytest.raises(ValueError, match="int99"):
        state.codec = "int99"
    with pytest.raises(ValueError, match=r"set state\.codec"):
        compress(model)
    train(model, range(2))

    for wrong, error, message in ((None, TypeError, "HookState"), (state, ValueError, "another")):
        other = DDP(mlp())
        other.register_comm_hook(wrong, hook)
        with pytest.raises(error, match=message):
            backward(other, 0)

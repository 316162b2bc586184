"""Leaving the step within a host to the model's group. Gloo stands in for NCCL."""

import contextlib
import gc
import math
import os
import signal
import socket
from unittest import mock

import pytest
from harness.logs import collect_logs
from torch_models import (
    WIDTH,
    Branches,
    Layer,
    backward,
    check_one_inf_skips_one_step,
    local_values,
    loss,
    mlp,
    reference_gradients,
    saved_and_loaded,
    sharded,
    train,
)
from torch_ranks import (
    dist,
    flat,
    from_all_ranks,
    identical_on_all_ranks,
    on_ranks,
    relative_error,
    torch,
    treat_gloo_as_nccl,
)

import lpcoll
from lpcoll.torch import compress
from lpcoll.torch._common import cuda
from lpcoll.torch._hooks import local_groups

DDP = torch.nn.parallel.DistributedDataParallel
PAIRS = "aabb"
slow = pytest.mark.torch_slow


def gradients(model):
    found = {n: p.grad for n, p in getattr(model, "module", model).named_parameters()}
    return {n: getattr(g, "full_tensor", g.clone)() for n, g in found.items() if g is not None}


def error(model, step, reference):
    expected = reference_gradients(reference, step)
    return relative_error(flat(gradients(model).values()), flat(expected.values()))


@pytest.mark.parametrize(
    ("hosts", "layout"),
    [
        ("aabb", [[0, 1], [2, 3]]),
        ("abab", [[0, 2], [1, 3]]),
        ("aaa", [[0, 1, 2]]),
        ("aaaabb", [[0, 1], [2, 3], [4, 5]]),
        ("aaabb", [[0], [1], [2], [3], [4]]),
    ],
)
def test_local_groups_are_as_large_as_all_hosts_allow(hosts, layout):
    assert local_groups.divide(hosts) == layout


@pytest.mark.parametrize(
    "hosts", ["ababab", *(pytest.param(h, marks=slow) for h in ("aaaabb", "aaa", "aab"))]
)
@on_ranks(None)
def test_exact_gradients_are_the_mean_before_and_after_the_rebuild(hosts):
    calls = treat_gloo_as_nccl()
    model = DDP(mlp(WIDTH), bucket_cap_mb=0.03, gradient_as_bucket_view=hosts == "aaaabb")
    state = compress(model, "exact")
    for step in range(3):
        backward(model, step)
        torch.testing.assert_close(gradients(model), reference_gradients(mlp(WIDTH), step))
    assert bool(calls) == (hosts != "aab")
    assert (state.stats().bytes_sent == 0) == (hosts == "aaa")


@on_ranks(4, hosts="abab")
def test_only_compressed_shards_cross_hosts():
    calls = treat_gloo_as_nccl()
    model = DDP(mlp(width=512))
    state = compress(model, "int8", overrides={"1.weight": "int4"}, algorithm="direct")
    backward(model, 0)

    # The same sums by other means: each host's mean, and then half of it between the hosts.
    means = [reference_gradients(mlp(width=512), 0, ranks) for ranks in ([0, 2], [1, 3])]
    batch = {"1.bias": "exact", "1.weight": "int4", "0.bias": "exact", "0.weight": "int8"}
    for half in range(2):
        *inputs, actual = (
            [each[name].view(2, -1)[half] for name in batch] for each in (*means, gradients(model))
        )
        expected = lpcoll.simulate(inputs, [*batch.values()], "direct", 2, op="avg")
        assert max(map(relative_error, actual, expected)) < 1e-3
    assert identical_on_all_ranks(gradients(model).values())

    stats, whole = state.stats(), 4 * len(flat(model.parameters()))
    payload = (512 * 512 * (8.25 + 4.25 + 8.25) + 3 * 512 * 32) / 8 / 2
    assert payload <= stats.bytes_sent < 1.01 * payload
    assert stats.bytes_sent + stats.bytes_saved == whole / 2
    assert stats.relative_error == pytest.approx(error(model, 0, mlp(width=512)), rel=0.5)
    comm = state._buckets._route.transport.comm
    assert (comm.size, comm.rank) == (2, "ab".index(socket.gethostname()[-1]))
    assert all(theirs == calls for theirs in from_all_ranks(calls))


@on_ranks(4, hosts=PAIRS)
def test_one_inf_makes_every_rank_skip_one_step():
    treat_gloo_as_nccl()
    model = DDP(mlp())
    state = compress(model, "adaptive:bits=4", error_feedback=True)
    check_one_inf_skips_one_step(model, model.module[1], state, lambda: flat(model.parameters()))
    assert identical_on_all_ranks(model.parameters())


@slow
@on_ranks(2, hosts="aa")
def test_a_single_host_sends_nothing_and_still_rounds():
    treat_gloo_as_nccl()
    model = DDP(mlp())
    state = compress(model, "int4")
    backward(model, 0)
    assert 0.02 < error(model, 0, mlp()) < 0.2
    assert identical_on_all_ranks(gradients(model).values())
    assert state.stats().bytes_sent == state.stats().bytes_saved == 0
    assert 0.02 < state.stats().relative_error < 0.2


@slow
@on_ranks(4, hosts=PAIRS)
def test_calls_start_while_backward_still_runs():
    calls = treat_gloo_as_nccl()
    model = DDP(mlp(width=1500), bucket_cap_mb=1)
    state = compress(model, "int8", transport="tcp")
    train(model, range(2))
    comm = state._buckets._route.transport.comm
    calls_before, seen = comm.stats().calls, []

    def look(gradient):
        comm.barrier()
        seen.append((comm.stats().calls - calls_before - 1, [name for name, _ in calls]))

    model.module[0].weight.register_hook(look)
    calls.clear()
    backward(model, 2)
    assert seen == [(2, ["_reduce_scatter_base"] * 2)]
    assert [name for name, _ in calls] == ["_reduce_scatter_base"] * 3 + ["_allgather_base"] * 3


@slow
@on_ranks(4, hosts=PAIRS)
def test_residuals_are_shards_that_follow_their_parameters():
    treat_gloo_as_nccl()
    model = DDP(mlp(WIDTH))
    state = compress(model, "int3", error_feedback=True)
    total = 0
    for _ in range(4):
        backward(model, 0)
        total += flat(gradients(model).values())
    sizes = {key: len(residual) for key, residual in state.state_dict()["residuals"].items()}
    place = dist.get_rank() % 2
    assert sizes == {f"{i}.weight@shard{place}/2": (WIDTH * WIDTH + 1) // 2 for i in range(3)}
    state.codec = "exact"  # pays out the residuals
    backward(model, 0)
    total += flat(gradients(model).values())
    assert model._has_rebuilt_buckets
    assert relative_error(total / 5, flat(reference_gradients(mlp(WIDTH), 0).values())) < 1e-5


@slow
@on_ranks(4, hosts=PAIRS)
def test_a_run_resumes_bit_for_bit_and_another_layout_warns():
    def start(**options):
        model = DDP(mlp(width=600), **options)
        return model, compress(model, "int4:rounding=stochastic", error_feedback=True)

    whole, whole_state = start()
    train(whole, range(1))
    treat_gloo_as_nccl()
    model, state = start(bucket_cap_mb=1)
    train(model, range(3))
    weights, hook_state = saved_and_loaded([model.state_dict(), state.state_dict()])
    train(model, range(3, 5))

    resumed, resumed_state = start(bucket_cap_mb=6)
    resumed.load_state_dict(weights)
    resumed_state.load_state_dict(hook_state)
    train(resumed, range(3, 5))
    assert torch.equal(flat(resumed.parameters()), flat(model.parameters()))

    for target, saved in ((state, whole_state.state_dict()), (whole_state, hook_state)):
        with pytest.warns(UserWarning, match="other shards"):
            target.load_state_dict(saved)
        assert (target.state_dict()["residuals"], target.stats().steps) == ({}, saved["steps"])
    cut = {key: residual[1:] for key, residual in hook_state["residuals"].items()}
    with pytest.raises(ValueError, match="another model's"):
        state.load_state_dict(hook_state | {"residuals": cut})


@slow
@pytest.mark.parametrize("divide_by_all", [True, False])
@on_ranks(4, hosts=PAIRS)
def test_no_sync_and_ranks_that_have_joined(divide_by_all):
    calls = treat_gloo_as_nccl()
    model = DDP(mlp(), bucket_cap_mb=0.03)
    state = compress(model, "int16", error_feedback=True)
    calls.clear()
    with model.no_sync():
        backward(model, 0)
    assert not calls
    with model.join(divide_by_initial_world_size=divide_by_all):
        for step in range([1, 3, 2, 3][dist.get_rank()]):
            backward(model, step)
    assert state.stats().steps == 3
    if dist.get_rank() % 2:
        expected = flat(reference_gradients(mlp(), 2, [1, 3]).values()) / (1 + divide_by_all)
        assert relative_error(flat(gradients(model).values()), expected) < 1e-3


@slow
@on_ranks(4, hosts=PAIRS)
def test_unused_frozen_and_sparse_parameters():
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(100, 96, sparse=True), Branches())

    def run(model, branches, rank, step):
        branches.use_extra = rank == step
        return model(torch.tensor([rank, 5, 50 + step])).square().mean()

    treat_gloo_as_nccl()
    model, reference = DDP(network(), find_unused_parameters=True, bucket_cap_mb=0.03), network()
    compress(model, "exact")
    for step in range(3, 6):
        model.zero_grad()
        reference.zero_grad()
        run(model, model.module[1], dist.get_rank(), step).backward()
        (sum(run(reference, reference[1], rank, step) for rank in range(4)) / 4).backward()
        actual, expected = (
            {name: each.to_dense() for name, each in gradients(m).items()}
            for m in (model, reference)
        )
        torch.testing.assert_close(actual, expected)
        assert model.module[0].weight.grad.is_sparse


@slow
@on_ranks(6, hosts="aaabbb")
def test_every_dtype_and_size_and_sums_beyond_float16():
    class Constants(torch.nn.Module):
        def __init__(self, values):
            super().__init__()
            self.values = torch.nn.ParameterList(values)

        def forward(self, slopes):
            pairs = zip(self.values, slopes, strict=True)
            return sum((value * slope.conj()).real.sum().float() for value, slope in pairs)

    def slopes(rank):
        generator = torch.Generator().manual_seed(rank)
        values = [torch.rand(p.shape, dtype=p.dtype, generator=generator) for p in zeros]
        return [30000 * (1 + each) for each in values]

    treat_gloo_as_nccl()
    dtypes = (torch.float16, torch.complex64, torch.bfloat16, torch.float64)
    zeros = [torch.zeros(size, dtype=d) for size in (0, 1, 2, 4, 7, 5000) for d in dtypes]
    model = DDP(Constants(zeros))
    compress(model, "exact")
    model(slopes(dist.get_rank())).backward()
    for parameter, *terms in zip(model.parameters(), *map(slopes, range(6)), strict=True):
        mean = torch.stack(terms).to(torch.promote_types(parameter.dtype, torch.float64)).mean(0)
        rounding = max(torch.finfo(parameter.dtype).eps / 2, 1e-6) * 1.01
        assert ((parameter.grad - mean).abs() <= rounding * mean.abs()).all()


@slow
@on_ranks(6, hosts="aaabbc")
def test_the_ranks_are_those_of_the_models_group():
    calls = treat_gloo_as_nccl()
    ranks = [1, 2, 3, 4]
    group = dist.new_group(ranks)
    if dist.get_rank() in ranks:  # the others take no part, not even in making local groups
        model = DDP(mlp(), process_group=group)
        compress(model, "exact")
        backward(model, 0)
        torch.testing.assert_close(gradients(model), reference_gradients(mlp(), 0, ranks))
        assert calls


@slow
@on_ranks(2)
def test_a_groups_models_share_a_local_group_that_ends_with_it():
    calls, group = treat_gloo_as_nccl(), dist.new_group()
    models = [DDP(mlp(), process_group=group) for _ in range(2)]
    assert len({compress(model)._buckets._route._local_group for model in models}) == 1
    train(models[0], range(2))
    dist.destroy_process_group(group)
    assert ("abort", 0) not in calls
    del models, group
    gc.collect()
    assert calls[-1] == ("abort", 0)


@slow
@pytest.mark.parametrize("lag", [3, math.inf])
@on_ranks(2)
def test_a_local_group_ends_only_after_its_last_call_unless_that_is_stuck(lag):
    def has_passed():
        calls.append(("query", 0))
        return calls.count(("query", 0)) > lag

    cuda.mark_stream = lambda device: has_passed
    local_groups._LINGER_SECONDS = 1 if lag == math.inf else 1000
    calls, group, warnings = treat_gloo_as_nccl(), dist.new_group(), collect_logs()
    local_groups.local_group_of(group, torch.device("cpu"))
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert calls[-3:] == [("query", 0), ("query", 0), ("abort", 0)]
    assert any("abandoned the local group's" in each for each in warnings) == (lag == math.inf)


@slow
@on_ranks(4, hosts=PAIRS)
def test_the_backend_between_hosts_may_send_its_last_bytes_before_it_is_aborted():
    calls = treat_gloo_as_nccl()
    local_group = local_groups.local_group_of(dist.new_group(), torch.device("cpu"))
    assert local_group.across.size() == 2
    dist.barrier()
    with mock.patch("time.sleep", side_effect=lambda seconds: calls.append(("sleep", 0))):
        local_group.close()
    assert calls[-3:] == [("sleep", 0), ("abort", 0), ("abort", 0)]


@slow
@on_ranks(4, hosts=PAIRS, killed=[0, 2, 3])  # two are left waiting for their local groups
def test_a_lost_peer_is_named_by_its_rank_in_the_group():
    treat_gloo_as_nccl()
    model = DDP(torch.nn.Sequential(Layer(96, 96)))
    state = compress(model, transport="tcp")
    output = loss(model, 0)
    if dist.get_rank() == 3:  # after its local group's step, and before that between hosts
        state._buckets._route.transport.start = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() != 1:
        with contextlib.suppress(RuntimeError):  # Gloo reports a lost rank, where NCCL would wait
            output.backward()
        signal.pause()
    with pytest.raises(lpcoll.PeerError) as raised:
        output.backward()
    assert raised.value.rank == 3


@pytest.mark.parametrize(
    ("hosts", "replicas"),
    [
        ("abab", 1),
        *(pytest.param(*c, marks=slow) for c in [("aaabbb", 1), ("aabb", 4), ("abab", 2)]),
    ],
)
@on_ranks(None)
def test_fsdp_gets_the_mean_and_the_right_weights(hosts, replicas):
    calls = treat_gloo_as_nccl()
    model = sharded(replicas)
    compress(model, "exact", weight_codec="exact", overrides={"1.weight": "int16"})
    calls.clear()
    for step in range(2):
        backward(model, step)
        expected = reference_gradients(mlp(WIDTH), step)
        torch.testing.assert_close(gradients(model), expected, atol=1e-6, rtol=1e-4)
    assert calls


@slow
@on_ranks(4, hosts=PAIRS)
def test_fsdp_sends_each_value_to_the_other_host_once():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    treat_gloo_as_nccl()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for weight_codec, collectives in ((None, 1), ("int8", 2)):
        model = sharded(model=mlp(512), reshard_after_forward=False, mp_policy=policy)
        state = compress(model, "int8", weight_codec=weight_codec, exact_below=0)
        backward(model, 0)
        assert 1e-3 < error(model, 0, mlp(512)) < 0.04
        payload = collectives * len(local_values(model)) * 8.25 / 8  # a third of the flat route's
        assert payload <= state.stats().bytes_sent < 1.02 * payload


@slow
@on_ranks(4, hosts=PAIRS)
def test_hsdp_within_a_host_keeps_its_own_reduce_scatter():
    calls = treat_gloo_as_nccl()
    model = sharded(2, mlp(512))
    state = compress(model, "int8", exact_below=0, transport="tcp")
    calls.clear()
    backward(model, 0)
    assert not calls
    assert 1e-3 < error(model, 0, mlp(512)) < 0.02
    payload = len(local_values(model)) * 8.25 / 8
    assert payload <= state.stats().bytes_sent < 1.02 * payload
    with pytest.raises(ValueError, match="compressed already"):
        compress(model)


@slow
@pytest.mark.parametrize("replicas", [1, 2, 4])
@on_ranks(4, hosts=PAIRS)
def test_fsdp_skips_an_overflow_and_resumes_bit_for_bit(replicas):
    def start():
        model = sharded(replicas)
        return model, compress(model, "int4:rounding=dither", True, weight_codec="int8")

    treat_gloo_as_nccl()
    (model, state), (resumed, resumed_state) = start(), start()
    check_one_inf_skips_one_step(model, model[1], state, lambda: local_values(model))
    resumed.load_state_dict(model.state_dict())
    resumed_state.load_state_dict(state.state_dict())
    train(model, range(2))
    train(resumed, range(2))
    assert torch.equal(local_values(resumed), local_values(model))

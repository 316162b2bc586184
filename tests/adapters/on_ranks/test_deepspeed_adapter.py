"""Runs on four ranks. The reference is always DeepSpeed alone, on Gloo."""

import functools
import math
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import PipelineModule
from deepspeed_runs import (
    HIDDEN,
    WIDTH,
    adam,
    batch,
    engine_for,
    master_weights,
    network,
    run,
    sgd,
    train,
    weights,
    world,
)
from torch import nn
from torch_ranks import from_all_ranks, identical_on_all_ranks, relative_error

import lpcoll.deepspeed
from lpcoll.deepspeed import _borders, _engine

pytestmark = pytest.mark.filterwarnings("error:lpcoll")

STAGES = [1, 2, 3]
STEPS = 3
VALUES = sum(p.numel() for p in network().parameters())
LARGE = ["0.weight", "3.weight"]
BF16 = {"bf16": {"enabled": True}}
BUSY = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}


def sharded_from_the_start():
    with deepspeed.zero.Init():
        return network()


# Between them, these take every way in which an engine sums gradients.
SETTINGS = {
    "0": {"stage": 0},
    **{f"{stage}": {"stage": stage} for stage in STAGES},
    **{f"{stage}-accumulate-clip": {"stage": stage, **BUSY} for stage in STAGES},
    **{f"{stage}-bf16": {"stage": stage, **BF16, **BUSY} for stage in STAGES},
    "1-bf16-optimizer": {"stage": 1, **BF16, "data_types": {"grad_accum_dtype": "fp32"}},
    "2-reduce": {"stage": 2, "zero": {"use_multi_rank_bucket_allreduce": False}},
    "2-allreduce": {"stage": 2, "zero": {"reduce_scatter": False}},
    "2-scattered": {"stage": 2, "zero": {"contiguous_gradients": False}},
    "3-allreduce": {"stage": 3, "zero": {"reduce_scatter": False}},
    "3-init": {"stage": 3, "model": sharded_from_the_start},
}


@functools.cache
def on_gloo(setting):
    with world("gloo"):
        return run(engine_for(**SETTINGS[setting]), STEPS)


def bytes_on_the_backend(engine):
    groups = dist.group.WORLD, engine.data_parallel_group
    return sum(group.comm.stats().total_bytes_sent for group in groups)


def total(count):
    counts = torch.tensor(count)
    dist.all_reduce(counts)
    return int(counts)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_backend_trains_as_gloo_does(setting):
    expected = on_gloo(setting)
    with world("lpcoll"):
        engine = engine_for(**SETTINGS[setting])
        actual = run(engine, STEPS)
        assert identical_on_all_ranks([actual.weights])
        before = bytes_on_the_backend(engine)
        train(engine, 1)
        # No sum of gradients can send less, so they have gone no other way.
        least = VALUES * next(engine.parameters()).itemsize * (dist.get_world_size() - 1)
        assert total(bytes_on_the_backend(engine) - before) >= least
    tolerance = 1e-2 if "bf16" in setting else 1e-5  # Gloo rounds after each addition
    assert relative_error(actual.update, expected.update) < tolerance
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance)
    assert actual.norm == pytest.approx(expected.norm, rel=tolerance)


@pytest.mark.parametrize("setting", SETTINGS)
def test_compressed_gradients_are_close_and_the_ranks_identical(setting):
    expected = on_gloo(setting)
    with world("lpcoll"):
        actual = run(engine_for(**SETTINGS[setting]), STEPS, "adaptive:bits=8")
        assert identical_on_all_ranks([actual.weights])
        sent, saved = total(actual.stats.bytes_sent), total(actual.stats.bytes_saved)
    assert 1e-3 < relative_error(actual.update, expected.update) < 3e-2
    assert actual.losses == pytest.approx(expected.losses, rel=1e-2)
    assert actual.stats.steps == STEPS
    assert 1e-3 < actual.stats.relative_error < 3e-2
    assert [row.name for row in actual.report if 1e-3 < row.error < 3e-2] == LARGE
    itemsize = 2 if "bf16" in setting else 4
    assert saved > 0.6 * (itemsize - 1) * sent


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_codec_exact_changes_nothing(setting):
    with world("gloo"):
        actual = run(engine_for(**SETTINGS[setting]), STEPS, "exact")
    tolerance = 1e-2 if "bf16" in setting else 1e-5
    assert relative_error(actual.update, on_gloo(setting).update) < tolerance
    assert actual.stats.bytes_sent > 0
    assert actual.stats.bytes_saved == 0
    assert 0 < actual.stats.wait_seconds < actual.stats.step_seconds


# Gradients shrink to a quarter. Stage 3 sends them once, and the others twice. Weights go once.
@pytest.mark.parametrize(("stage", "share"), [(1, 1 / 2), (2, 1 / 2), (3, 5 / 8)])
def test_the_bytes_saved_are_those_that_the_backend_no_longer_sends(stage, share):
    with world("lpcoll"):
        engine = engine_for(stage)
        train(engine, 1)
        start = bytes_on_the_backend(engine)
        train(engine, 1)
        middle = bytes_on_the_backend(engine)
        compression = lpcoll.deepspeed.compress(engine)
        connected = bytes_on_the_backend(engine)
        train(engine, 1)
        stats = compression.stats()
        sent = total(bytes_on_the_backend(engine) - connected + stats.bytes_sent)
        exact, saved = total(middle - start), total(stats.bytes_saved)
    assert sent / exact == pytest.approx(share, abs=0.03)
    assert sent + saved == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("stage", STAGES)
def test_adam_reaches_the_same_loss(stage):
    with world("gloo"):
        expected = run(engine_for(stage, optimizer=adam), 20).losses
        actual = run(engine_for(stage, optimizer=adam), 20, "adaptive:bits=8").losses
    assert expected[-1] < expected[0] / 3
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("stage", "zero"),
    [(1, {}), (2, {}), (3, {}), (3, {"stage3_use_all_reduce_for_fetch_params": True})],
)
def test_weights_and_other_sums_stay_exact(stage, zero):
    with world("lpcoll"):
        engine = engine_for(stage, zero, optimizer=functools.partial(torch.optim.SGD, lr=0.0))
        actual = run(engine, 2, "int4")
        plain = network()
        expected = [nn.functional.mse_loss(plain(x), x).item() for x in map(batch, range(2))]
        metrics = torch.arange(10_000.0)
        deepspeed.comm.all_reduce(metrics, group=engine.data_parallel_group)
        assert torch.equal(metrics, torch.arange(10_000.0) * dist.get_world_size())
    assert actual.stats.bytes_saved > 0
    assert torch.equal(actual.weights, nn.utils.parameters_to_vector(plain.parameters()))
    assert actual.losses == pytest.approx(expected, rel=1e-6)


def test_the_uninitialized_padding_of_stage_3_spoils_no_gradient():
    with world("lpcoll"):
        engine = engine_for(3)
        torch.use_deterministic_algorithms(True)  # under which torch.empty gives NaNs
        try:
            assert torch.empty(1).isnan()
            actual = run(engine, STEPS, "int8")
        finally:
            torch.use_deterministic_algorithms(False)
    assert relative_error(actual.update, on_gloo("3").update) < 3e-2


@pytest.mark.parametrize("stage", STAGES)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(stage):
    with (
        world("lpcoll"),
        mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True),
    ):
        engine = engine_for(stage, fp16={"enabled": True, "initial_scale_power": 4})
        lpcoll.deepspeed.compress(engine)
        before = weights(engine)
        loss = engine(batch(0, torch.float16)).float().square().mean()
        engine.backward(loss * (math.inf if dist.get_rank() == 1 else 1))
        engine.step()
        assert torch.equal(weights(engine), before)
        train(engine, 1)
        assert engine.skipped_steps == 1
        assert 0 < relative_error(weights(engine), before) < 1


@pytest.mark.parametrize("codec", ["int8:rounding=stochastic", "auto"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_resumes_to_the_same_bits(stage, codec, tmp_path):
    def compressed():
        engine = engine_for(stage, optimizer=adam, **BF16, **BUSY)
        lpcoll.deepspeed.compress(engine, codec)
        return engine

    with world("lpcoll"):
        directory = [tmp_path]
        dist.broadcast_object_list(directory)
        first = compressed()
        train(first, 2)
        first.save_checkpoint(directory[0], None, {"epoch": 7})
        expected = train(first, 3), weights(first)
        second = compressed()
        _, client_state = second.load_checkpoint(directory[0])
        assert client_state["epoch"] == 7
        assert "lpcoll" not in client_state
        assert train(second, 3) == expected[0]
        assert torch.equal(weights(second), expected[1])
    files = list(directory[0].rglob("*.pt"))
    assert files
    assert any(b"lpcoll" in file.read_bytes() for file in files) == (codec == "auto")


def true_figures(engine, steps):
    """Return each weight's relative error and added variance, under SGD with a rate of 1."""
    plain, size, sums = network().double(), dist.get_world_size(), {}
    shapes = {name: p.numel() for name, p in plain.named_parameters()}
    for _ in range(steps):
        before, own = master_weights(engine).double(), []
        nn.utils.vector_to_parameters(before.clone(), plain.parameters())
        for rank in range(size):
            x = batch(engine.global_steps, rank=rank).double()
            gradients = torch.autograd.grad(nn.functional.mse_loss(plain(x), x), plain.parameters())
            own.append(nn.utils.parameters_to_vector(gradients))
        train(engine, 1)
        own, result = torch.stack(own), before - master_weights(engine)
        parts = torch.stack([(result - own.mean(0)) ** 2, own.mean(0) ** 2, own.var(0) / size])
        for name, part in zip(shapes, parts.split([*shapes.values()], dim=1), strict=True):
            sums[name] = sums.get(name, 0) + part.sum(1)
    return {n: (math.sqrt(e / m), float(e / v)) for n, (e, m, v) in sums.items() if n in LARGE}


def plain_engine(setting):
    optimizer = functools.partial(torch.optim.SGD, lr=1.0)
    return engine_for(**SETTINGS[setting] | {"gradient_clipping": 0.0}, optimizer=optimizer)


@pytest.mark.parametrize(
    "setting", [each for each in SETTINGS if "accumulate" not in each and "bf16" not in each]
)
def test_the_report_has_each_parameters_true_error_and_added_variance(setting):
    with world("lpcoll"):
        engine = plain_engine(setting)
        compression = lpcoll.deepspeed.compress(engine, "int4")
        expected = true_figures(engine, 2)
        train(engine, 1)
        report = compression.report()
        assert all(theirs == report for theirs in from_all_ranks(report))
    assert [row.name for row in report] == [name for name, _ in network().named_parameters()]
    assert compression.stats().added_variance == report.added_variance
    for name, figures in expected.items():
        assert (report[name].error, report[name].added_variance) == pytest.approx(figures, rel=0.1)


@pytest.mark.parametrize("setting", ["2", "2-reduce", "3"])
def test_auto_narrows_until_it_has_spent_its_budget(setting):
    with world("lpcoll"):
        engine = plain_engine(setting)
        compression = lpcoll.deepspeed.compress(engine, "auto")
        train(engine, 7)
        for name, (_, added_variance) in true_figures(engine, 2).items():
            assert 0.008 < added_variance < 0.024
            assert compression.report()[name].bits < 5


def test_gradients_that_cannot_be_told_apart_share_a_row():
    with world("lpcoll"), mock.patch.object(_borders, "_ATTRIBUTES", ()):
        actual = run(engine_for(0), STEPS, "int8")
    (row,) = actual.report
    assert (row.name, row.values) == ("(gradients that lpcoll cannot tell apart)", VALUES)
    assert 1e-3 < row.error < 3e-2


def test_it_warns_once_of_a_gradient_that_is_destroyed():
    with world("lpcoll"):
        engine = engine_for(3)
        lpcoll.deepspeed.compress(engine, "e2m1:scale=none")
        with pytest.warns(UserWarning, match=r"destroying the gradient of 0\.weight") as caught:
            train(engine, 5)
    assert sum("lpcoll" in str(each.message) for each in caught) == 1


def test_the_stages_of_a_pipeline_compress_within_their_own_groups():
    def pipeline():
        torch.manual_seed(0)
        layers = [nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)]
        return PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")

    def update(backend, codec=None):
        with world(backend):
            engine = engine_for(1, model=pipeline, gradient_accumulation_steps=2)
            compression = codec and lpcoll.deepspeed.compress(engine, codec)
            before = weights(engine)
            for step in range(2):
                engine.train_batch(iter([(batch(step), batch(step))] * 2))
            assert not codec or compression.stats().bytes_saved > 0
            return weights(engine) - before

    expected = update("gloo")
    assert relative_error(update("lpcoll"), expected) < 1e-5
    assert 1e-3 < relative_error(update("lpcoll", "int8"), expected) < 3e-2


class Experts(nn.Module):
    """Each expert is on two ranks, which sum its gradients in a group of their own."""

    def __init__(self):
        super().__init__()
        self.experts = MoE(WIDTH, network(), num_experts=2, ep_size=2, use_rts=False)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.head(self.experts(x)[0])


def test_experts_compress_within_their_own_groups():
    def optimizer(parameters):
        everything = {"params": list(parameters), "name": "all"}
        return sgd(split_params_into_different_moe_groups_for_optimizer(everything))

    def run_on(backend, codec=None):
        with world(backend):
            return run(engine_for(2, model=Experts, optimizer=optimizer), 2, codec)

    expected = run_on("gloo").update
    assert relative_error(run_on("lpcoll").update, expected) < 1e-5
    actual = run_on("lpcoll", "int8")
    assert 1e-3 < relative_error(actual.update, expected) < 3e-2
    assert sum(1e-3 < row.error < 3e-2 for row in actual.report) == 3
    assert actual.stats.bytes_saved > 2 * 2 * VALUES  # more than all but the experts have


def test_another_engine_stays_exact():
    with world("lpcoll"):
        lpcoll.deepspeed.compress(engine_for(3), "int4")
        actual = run(engine_for(3), STEPS)
    assert relative_error(actual.update, on_gloo("3").update) < 1e-5


def test_it_warns_if_the_gradients_go_another_way():
    with world("lpcoll"):
        engine = engine_for(0)
        with mock.patch.dict(_engine._GRADIENT_METHODS, clear=True):
            lpcoll.deepspeed.compress(engine)
        with pytest.warns(UserWarning, match="compressed no gradient") as caught:
            train(engine, 2)
    assert sum("lpcoll" in str(each.message) for each in caught) == 1


def test_bad_arguments_are_refused_and_change_nothing():
    compress, expected = lpcoll.deepspeed.compress, on_gloo("2")
    with world("lpcoll"):
        engine = engine_for(2)
        with pytest.raises(TypeError, match=r"deepspeed\.initialize returns, not a Sequential"):
            compress(engine.module)
        with pytest.raises(ValueError, match="int99"):
            compress(engine, "int99")
        with pytest.raises(TypeError, match=r"lpcoll\.deepspeed\.compress\(\).*mean 'timeout'"):
            compress(engine, timout=5)
        with pytest.raises(ValueError, match="spiral"):
            compress(engine, algorithm="spiral")
        renamed = mock.patch.object(_engine, "_STEP_METHOD", "_renamed")
        with renamed, pytest.raises(RuntimeError, match="has no method _renamed"):
            compress(engine)
        assert relative_error(run(engine, STEPS).update, expected.update) < 1e-5
        compress(engine)
        with pytest.raises(ValueError, match="compressed already"):
            compress(engine)

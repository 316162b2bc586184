"""HookState's state_dict: resuming, its stored format, and states that do not fit."""

import warnings

import pytest
from harness import ROOT
from torch_models import mlp, saved_and_loaded, train
from torch_ranks import dist, flat, from_all_ranks, on_ranks, torch

from lpcoll.torch import compress

DDP = torch.nn.parallel.DistributedDataParallel
GOLDEN = ROOT / "tests/data/hook-state-v1.pt"


@pytest.mark.parametrize("codec", ["adaptive:bits=4", "int4:rounding=stochastic"])
@on_ranks(3)
def test_a_resumed_run_has_the_same_bits(codec):
    def start(**options):
        # Large enough for several calls, which start in another order after the rebuild.
        model = DDP(mlp(width=1030, layers=4), **options)
        return model, compress(model, "int8", error_feedback=True, warmup_steps=1)

    model, state = start(bucket_cap_mb=1)
    state.codec = codec
    train(model, range(3))
    weights, hook_state = saved_and_loaded([model.state_dict(), state.state_dict()])
    train(model, range(3, 5))

    resumed, resumed_state = start(bucket_cap_mb=6)
    resumed.load_state_dict(weights)
    resumed_state.load_state_dict(hook_state)
    train(resumed, range(3, 5))
    assert torch.equal(flat(resumed.parameters()), flat(model.parameters()))
    assert resumed_state.stats().steps == 5


@on_ranks(2)
def test_random_rounding_differs_from_step_to_step():
    model = DDP(mlp())
    compress(model, "int4:rounding=stochastic")
    results = []
    for _ in range(2):
        model.zero_grad()
        model(torch.ones(96)).sum().backward()
        results.append(model.module[0].weight.grad.clone())
    assert not torch.equal(*results)


@on_ranks(1)
def test_format_version_1_still_loads_and_is_still_written():
    golden = torch.load(GOLDEN)
    state = compress(DDP(mlp(width=8, layers=1)), error_feedback=True, exact_below=0)
    state.load_state_dict(golden)
    assert (state.stats().steps, str(state.codec)) == (7, "int4")

    written = state.state_dict()
    residuals = {"0.weight": torch.arange(64) / 64, "0.bias": -torch.arange(8) / 8}
    for each in (golden, written):
        torch.testing.assert_close(each.pop("residuals"), residuals, rtol=0, atol=0)
    assert written == golden


@on_ranks(2)
def test_another_ranks_residuals_are_dropped_with_a_warning():
    model = DDP(mlp())
    state = compress(model, "int4", error_feedback=True)
    train(model, range(2))
    theirs = from_all_ranks(state.state_dict())[1 - dist.get_rank()]
    with pytest.warns(UserWarning, match=r"one state_dict\(\) on each rank"):
        state.load_state_dict(theirs)
    assert state.state_dict()["residuals"] == {}
    assert state.stats().steps == 2


@on_ranks(2)
def test_a_distributed_checkpoint_keeps_residuals_under_a_key_for_each_rank(tmp_path):
    import torch.distributed.checkpoint as dcp

    model = DDP(mlp())
    state, resumed = (compress(m, "int4", error_feedback=True) for m in (model, DDP(mlp())))
    train(model, range(2))
    key = f"lpcoll-{dist.get_rank()}"
    dcp.save({key: (state.state_dict(),), "shared": state}, checkpoint_id=tmp_path)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dcp.load({"shared": resumed}, checkpoint_id=tmp_path)
    assert any(from_all_ranks(any("drops the residuals" in str(w.message) for w in caught)))

    checkpoint = {key: ()}
    dcp.load(checkpoint, checkpoint_id=tmp_path)
    resumed.load_state_dict(*checkpoint[key])
    saved, loaded = (each.state_dict()["residuals"] for each in (state, resumed))
    assert len(saved) == 3
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@on_ranks(1)
def test_a_bad_state_is_refused_and_changes_nothing():
    state = compress(DDP(mlp(width=8, layers=1)), "int8", error_feedback=True)
    before, golden = state.state_dict(), torch.load(GOLDEN)
    for bad, error, message in (
        ("hook.pt", TypeError, "must be a dict"),
        ({"0.weight": torch.zeros(8, 8)}, ValueError, "lacks version"),
        (golden | {"version": 2}, ValueError, "upgrade lpcoll"),
        (golden | {"residuals": {"0.weight": torch.zeros(9)}}, ValueError, "another model's"),
        (golden | {"residuals": {"head": torch.zeros(8)}}, ValueError, "another model's"),
        (golden | {"residuals": {"0.bias": torch.full([8], torch.inf)}}, ValueError, "damaged"),
    ):
        with pytest.raises(error, match=message):
            state.load_state_dict(bad)
        assert state.state_dict() == before

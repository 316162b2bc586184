"""Codec auto and the report under DDP, on each route, against the ranks' raw gradients."""

import json
import math
import warnings
from statistics import fmean

import pytest
from torch_ranks import (
    dist,
    from_all_ranks,
    identical_on_all_ranks,
    on_ranks,
    record_group_calls,
    torch,
    treat_gloo_as_nccl,
)

# isort: split
from synthetic_gradients import VALUES, added_variance, gradient
from torch_models import Branches, backward, mlp, saved_and_loaded

import lpcoll
from lpcoll.torch import compress
from lpcoll.torch._hooks import buckets

DDP = torch.nn.parallel.DistributedDataParallel
GROUP, DIRECT = {"transport": "process_group"}, {"algorithm": "direct"}
NOISE = {"noisy": 1.0, "steady": 1 / 16, "bias": 1.0}
slow = pytest.mark.torch_slow


class Given(torch.nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, dtype):
        super().__init__()
        for name in NOISE:
            values = torch.zeros(64 if name == "bias" else VALUES, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values))

    def forward(self, gradients):
        return sum((p * gradients[name]).sum() for name, p in self.named_parameters())


class Run:
    """A model, its state, and for each step the report, the results and their added variances."""

    def __init__(self, codec="auto", dtype=torch.float32, **options):
        self.model = DDP(Given(dtype))
        self.state = compress(self.model, codec, **options)
        self.reports, self.results, self.added = [], [], []

    def inputs(self, step, rank, scale=1.0):
        return {
            name: scale * gradient(step, rank, NOISE[name], values=len(p), seed=seed).to(p.dtype)
            for seed, (name, p) in enumerate(self.model.module.named_parameters())
        }

    def steps(self, numbers, scale=1.0):
        for step in numbers:
            inputs = [self.inputs(step, rank, scale) for rank in range(dist.get_world_size())]
            self.model.zero_grad()
            self.model(inputs[dist.get_rank()]).backward()
            means = {name: p.grad.clone() for name, p in self.model.module.named_parameters()}
            self.added.append({n: added_variance([x[n] for x in inputs], means[n]) for n in means})
            self.results.append(torch.cat([*means.values()]))
            self.reports.append(self.state.report())
        return self

    def codecs(self, name):
        return [report[name].codec for report in self.reports]


@pytest.mark.parametrize("hosts", ["abc", pytest.param("aabb", marks=slow)])
@on_ranks(None)
def test_each_parameter_keeps_its_budget_and_resumes_on_every_route(hosts):
    buckets._BATCH_VALUES = buckets._FIRST_BATCH_VALUES = VALUES
    ways = [GROUP, DIRECT]
    if hosts == "aabb":
        treat_gloo_as_nccl()
        ways.append({})
    runs = [Run(**way).steps(range(3)) for way in ways]
    for run, way in zip(runs, ways, strict=True):
        resumed = Run("int8", **way)
        resumed.state.load_state_dict(saved_and_loaded(run.state.state_dict()))
        run.steps(range(3, 10))
        assert torch.equal(resumed.steps(range(3, 10)).results[-1], run.results[-1])
        assert resumed.state.state_dict() == run.state.state_dict()
        assert torch.equal(run.results[-1], runs[0].results[-1])
        assert identical_on_all_ranks(run.results)

        report = run.reports[-1]
        assert all(theirs == report for theirs in from_all_ranks(report))
        assert report["noisy"].bits + 1 < report["steady"].bits < run.reports[0]["steady"].bits
        assert report["bias"].codec == "exact"
        assert run.state.stats().added_variance == report.added_variance
        for name in ("noisy", "steady"):
            added = [each[name] for each in run.added]
            assert 0.007 < fmean(added[-3:]) < 0.02
            assert report[name].added_variance == pytest.approx(fmean(added[:-1]), rel=0.15)


@pytest.mark.parametrize("hosts", ["abc", "aabb"])
@slow
@on_ranks(None)
def test_the_measures_take_no_call_and_change_no_bit_of_a_fixed_codec(hosts):
    local_calls = treat_gloo_as_nccl() if hosts == "aabb" else []
    group_calls = record_group_calls()

    def calls(run):
        transport = run.state._buckets._route.transport
        comm = getattr(transport, "comm", None) or transport._watch.comm
        return torch.tensor([comm.stats().calls, len(group_calls), len(local_calls)])

    for way in (GROUP, DIRECT, {"algorithm": "ring"}, {"transport": "tcp"}):
        for dtype in (torch.float32, torch.bfloat16):
            run, counts, errors = Run("int4", dtype, **way), [], []
            for _ in range(3):  # the first step has no measures to carry
                before = calls(run)
                run.steps([0])
                counts.append((calls(run) - before).tolist())
                errors.append(run.state.stats().relative_error)
            assert counts[2] == counts[0]
            assert torch.equal(run.results[2], run.results[0])
            assert errors[2] == pytest.approx(errors[0], rel=1e-9)
            assert math.isnan(run.reports[0].added_variance)
            for name in ("noisy", "steady") if dtype == torch.float32 else ("noisy",):
                measured = run.reports[2][name].added_variance
                assert measured > 0.1 if name == "steady" else measured < 0.1
            true = run.added[0]["noisy"]
            assert run.reports[2]["noisy"].added_variance == pytest.approx(true, rel=0.15)


@slow
@on_ranks(2)
def test_auto_beside_the_other_options():
    run = Run("int8", overrides={"steady": "auto:noise=0.001"}, warmup_steps=2).steps(range(10))
    assert run.codecs("noisy") == ["exact"] * 2 + ["int8"] * 8
    assert run.codecs("steady")[:3] == ["exact", "exact", "adaptive:bits=10"]
    assert 0.0003 < run.added[-1]["steady"] < 0.001

    run = Run(" AUTO ", overrides={"steady": "bf16"}, exact_below=0, error_feedback=True)
    assert run.state.codec == "auto"
    report = run.steps(range(6)).reports[-1]
    assert 0.003 < run.added[-1]["noisy"] < 0.02
    assert (report["steady"].codec, report["bias"].codec[:8]) == ("bf16", "adaptive")
    for codec, expected in (("int4", "int4"), ("exact", "exact"), ("auto", "adaptive:bits=10")):
        run.state.codec = codec
        assert run.steps(range(2)).codecs("noisy")[-2:] == [expected] * 2
    assert identical_on_all_ranks(run.results)

    # A rank that asks often decides no differently, and one rank's overflow is passed over.
    run, plain = Run(), Run().steps(range(6))
    for step in range(6):
        run.model.zero_grad()
        run.model(run.inputs(step, dist.get_rank(), 2.0**step)).backward()
        if dist.get_rank() == 0:
            run.state.stats(), run.state.report(), run.state.state_dict()
    assert run.state.report() == plain.reports[-1]
    run.steps(range(3), math.inf if dist.get_rank() else 1)
    assert run.reports[-1]["noisy"].added_variance == run.reports[0]["noisy"].added_variance


@slow
@on_ranks(2)
def test_another_ranks_state_and_a_distributed_checkpoint_keep_the_widths(tmp_path):
    import torch.distributed.checkpoint as dcp

    run = Run().steps(range(7))
    first, shared = Run(), Run()
    first.state.load_state_dict(from_all_ranks(run.state.state_dict())[0])
    dcp.save({"lpcoll": run.state}, checkpoint_id=tmp_path)
    dcp.load({"lpcoll": shared.state}, checkpoint_id=tmp_path)
    for each in (run, first, shared):
        each.steps(range(7, 10))
        assert torch.equal(each.results[-3], run.results[7])
        assert each.reports[-1]["noisy"].bits < 5

    state = run.state.state_dict()
    state["auto"] = json.dumps(json.loads(state["auto"]) | {"size": 3})
    first.state.load_state_dict(state | {"size": 3})
    assert first.steps([0]).reports[-1]["noisy"].bits == 10


@slow
@on_ranks(2)
def test_a_state_that_only_one_rank_has_loaded_is_an_error_on_all():
    state = Run().steps(range(4)).state.state_dict()
    for way in (GROUP, DIRECT):
        run = Run(**way)
        if dist.get_rank() == 0:
            run.state.load_state_dict(state)
        with pytest.raises(lpcoll.MismatchError):
            run.steps([4])


@on_ranks(2)
def test_the_warning_names_the_parameter_and_its_fix_once():
    run = Run("int8", overrides={"steady": "e4m3:scale=none"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.steps(range(6), 1e-6)
    (message,) = (str(each.message) for each in caught)
    assert "destroying the gradient of steady: its error is 100%" in message
    assert "overrides={'steady': 'auto'}" in message
    assert "noisy" not in message


@slow
@on_ranks(2)
def test_joined_ranks_accumulation_and_unused_parameters():
    torch.manual_seed(0)
    model = DDP(Branches(), find_unused_parameters=True)
    state = compress(model, "auto")
    with model.join():
        for step in range(7 + 3 * dist.get_rank()):
            model.module.use_extra = step % 3 == dist.get_rank()
            backward(model, step)
    with model.no_sync():
        backward(model, 0)
    backward(model, 1)
    report = state.report()
    assert all(theirs == report for theirs in from_all_ranks(report))
    assert state.stats().steps == 11
    assert max(report["main.weight"].bits, report["extra.weight"].bits) < 5.5
    assert "frozen.weight" not in report
    assert report.added_variance < 0.02


@on_ranks(1)
def test_one_rank_is_exact_and_a_communicator_refuses_auto():
    model, plain = DDP(mlp()), mlp()
    state = compress(model, "auto")
    for each in (model, plain):
        backward(each, 0)
    assert torch.equal(model.module[0].weight.grad, plain[0].weight.grad)
    assert state.stats().added_variance == 0
    with pytest.raises(ValueError, match="training adapters"):
        lpcoll.Communicator(codec="auto")

"""`auto`, the report and the warning under FSDP, against the ranks' own gradients in float64."""

import math
import warnings

import pytest
from torch_models import Layer, flat_sharded, saved_and_loaded, sharded
from torch_ranks import (
    dist,
    from_all_ranks,
    on_ranks,
    pose_as_two_hosts,
    record_group_calls,
    relative_error,
    torch,
    treat_gloo_as_nccl,
)

from lpcoll.torch import compress
from lpcoll.torch._hooks import local_groups, own_transport

slow = pytest.mark.torch_slow
WIDTH = 97
WEIGHTS = ["0.weight", "1.0.weight", "1.1.weight"]
WRAPPERS = {
    "fsdp": lambda **options: sharded(1, network(), **options),
    "hsdp": lambda **options: sharded(2, network(), **options),
    "replicas": lambda: sharded(4, network()),
    "fsdp1": lambda: flat_sharded("FULL_SHARD", network()),
    "hybrid": lambda: flat_sharded("HYBRID_SHARD", network()),
    "no_shard": lambda: flat_sharded("NO_SHARD", network()),
}


def network():
    """The second unit's two layers have gradients of very different sizes."""
    torch.manual_seed(0)
    first, second, third = (Layer(WIDTH, WIDTH) for _ in range(3))
    with torch.no_grad():
        third.weight.mul_(0.01)
    return torch.nn.Sequential(first, torch.nn.Sequential(second, third))


def loss(model, number, rank=None, batch=32):
    seed = 100 * number + (dist.get_rank() if rank is None else rank)
    x = torch.randn(batch, WIDTH, generator=torch.Generator().manual_seed(seed))
    return (model(x).float() - x).square().mean()


def full_gradients(model):
    if not hasattr(model, "summon_full_params"):
        return {name: p.grad.full_tensor().double() for name, p in model.named_parameters()}
    with model.summon_full_params(model, with_grads=True):
        return {name: p.grad.double() for name, p in model.named_parameters()}


def true_figures(model, steps, passes=1, before=lambda is_last: None):
    """Return each weight's relative error and added variance over some steps."""
    plain, size = network().double(), dist.get_world_size()
    plain.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in WEIGHTS}
    for step in steps:
        numbers, own = range(passes * step, passes * (step + 1)), []
        model.zero_grad()
        for number in numbers:
            before(number == numbers[-1])
            loss(model, number).backward()
        for rank in range(size):
            plain.zero_grad()
            sum(loss(plain, number, rank) for number in numbers).backward()
            own.append({name: p.grad for name, p in plain.named_parameters()})
        results = full_gradients(model)
        for name in WEIGHTS:
            x = torch.stack([each[name] for each in own])
            parts = (results[name] - x.mean(0)) ** 2, x.mean(0) ** 2, x.var(0) / size
            sums[name] += torch.stack([part.sum() for part in parts])
    return {name: (math.sqrt(e / m), float(e / v)) for name, (e, m, v) in sums.items()}


def check_report(state, expected, tolerance=0.1):
    report = state.report()
    assert all(theirs == report for theirs in from_all_ranks(report))
    assert state.stats().added_variance == report.added_variance > 0
    assert report["0.bias"][2:6] == ("exact", report["0.bias"].bits, 0, 0)
    for name, figures in expected.items():
        row = report[name]
        assert row.values == WIDTH * WIDTH
        assert (row.error, row.added_variance) == pytest.approx(figures, rel=tolerance), name


def check_fixed_codec(kind, tolerance=0.1, **options):
    model = WRAPPERS[kind]()
    state = compress(model, "int4", overrides={"1.0.weight": "int6"}, **options)
    expected = true_figures(model, range(3))
    true_figures(model, [3])  # which brings the last sums
    check_report(state, expected, tolerance)
    assert [round(state.report()[name].bits) for name in WEIGHTS] == [4, 6, 4]


@pytest.mark.parametrize(
    ("kinds", "transport"),
    [
        (("fsdp", "hsdp"), "auto"),
        pytest.param(("replicas", "fsdp1", "hybrid", "no_shard"), "auto", marks=slow),
        pytest.param(tuple(WRAPPERS), "process_group", marks=slow),
    ],
)
@on_ranks(4)
def test_all_ranks_report_the_true_errors_and_added_variances(kinds, transport):
    for kind in kinds:
        check_fixed_codec(kind, transport=transport)


@slow
@on_ranks(4)
def test_the_same_with_a_step_within_each_host():
    treat_gloo_as_nccl()
    pose_as_two_hosts()
    for kind in ("fsdp", "replicas", "fsdp1"):
        for transport in ("auto", "tcp"):
            check_fixed_codec(kind, 0.2, transport=transport)


@slow
@on_ranks(4)
def test_the_same_for_sums_accumulation_and_bfloat16():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def check(model, tolerance=0.1, **how):
        state = compress(model, "int4")
        expected = true_figures(model, range(2), **how)
        true_figures(model, [2], **how)
        check_report(state, expected, tolerance)

    for kind in ("fsdp", "hsdp"):
        model = WRAPPERS[kind]()
        for module in (model[1], model):
            module.set_force_sum_reduction_for_comms(True)
        check(model)
        model = WRAPPERS[kind]()
        check(model, passes=3, before=model.set_requires_gradient_sync)
        check(WRAPPERS[kind](mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    model = WRAPPERS["hsdp"]()
    check(model, 0.15, passes=3, before=model.set_requires_all_reduce)


@slow
@pytest.mark.parametrize("kind", ["fsdp", "hsdp", "fsdp1"])
@on_ranks(4)
def test_auto_narrows_until_it_has_spent_its_budget(kind):
    model = WRAPPERS[kind]()
    state = compress(model, "auto")
    for number in range(8):
        loss(model, number).backward()
    for name, (_, added_variance) in true_figures(model, range(8, 11)).items():
        assert 0.008 < added_variance < 0.022, name
        assert 2 < state.report()[name].bits < 5
    assert all(theirs == state.report() for theirs in from_all_ranks(state.report()))


@slow
@on_ranks(4)
def test_auto_stays_wide_where_the_ranks_hold_the_same_data():
    for kind in ("fsdp", "hsdp"):
        model, plain = WRAPPERS[kind](), network()
        compress(model, "auto")
        for number in range(6):
            model.zero_grad()
            loss(model, number, rank=0).backward()
        loss(plain, number, rank=0).backward()
        results = full_gradients(model)
        assert max(relative_error(results[n], p.grad) for n, p in plain.named_parameters()) < 2e-3


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for number in steps:
        optimizer.zero_grad()
        loss(model, number, batch=4 if number < 5 else 64).backward()
        optimizer.step()
    return [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()]


@slow
@pytest.mark.parametrize("transport", ["auto", "process_group"])
@on_ranks(4)
def test_auto_resumes_bit_for_bit(transport):
    for kind in ("fsdp", "hsdp", "hybrid"):
        options = {"weight_codec": "int8"} if kind != "hybrid" else {}
        model, resumed = WRAPPERS[kind](), WRAPPERS[kind]()
        state, resumed_state = (
            compress(each, "auto", True, transport=transport, **options)
            for each in (model, resumed)
        )
        train(model, range(2))
        with torch.no_grad():
            for ours, theirs in zip(resumed.parameters(), model.parameters(), strict=True):
                ours.copy_(theirs)
        resumed_state.load_state_dict(saved_and_loaded(state.state_dict()))
        before = state.report().bits
        assert train(resumed, range(2, 8)) == train(model, range(2, 8)), kind
        assert resumed_state.report() == state.report()
        assert state.report().bits != before


@slow
@on_ranks(4)
def test_the_measures_need_no_call_of_their_own():
    submitted, submit = [], own_transport.submit_any
    own_transport.submit_any = lambda *call: submitted.append(call[0]) or submit(*call)
    group_calls = record_group_calls()
    for transport, calls in (("auto", submitted), ("process_group", group_calls)):
        counts = []
        for codec in ("exact", "auto"):
            model = WRAPPERS["hsdp"]()
            compress(model, codec, transport=transport)
            calls.clear()
            train(model, range(3))
            counts.append(len(calls))
        assert counts[0] == counts[1] > 0


@slow
@on_ranks(4)
def test_units_that_skip_steps_or_have_other_meshes():
    from torch.distributed.fsdp import fully_shard

    grid = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    model = network()
    fully_shard(model[1][0], mesh=grid["inner"])
    for module in (model[1][1], model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (4,)))
    state, layers = compress(model, "auto"), list(model[1])
    for number in range(9):
        model[1].forward = torch.nn.Sequential(*layers[: 1 + (number % 3 > 0)]).forward
        loss(model, number).backward()
    reports = from_all_ranks(state.report())
    assert all(reports[0][name].bits < 7 for name in WEIGHTS)
    assert reports[0] == reports[1]
    assert reports[0]["1.1.weight"][:6] == reports[2]["1.1.weight"][:6]
    assert reports[0]["1.0.weight"][:6] != reports[2]["1.0.weight"][:6]


def pose_as_hosts(host_of):
    """Each group's ranks get the local groups that these labels would give them."""
    treat_gloo_as_nccl()
    divide, form = local_groups.divide, local_groups._form

    def form_by_label(group, *arguments):
        labels = [host_of[rank] for rank in dist.get_process_group_ranks(group)]
        local_groups.divide = lambda _: divide(labels)
        return form(group, *arguments)

    local_groups._form = form_by_label


@slow
@on_ranks(4)
def test_the_report_is_true_where_nccl_sums_the_replicas():
    pose_as_hosts("abab")
    for transport, sums in (("auto", False), ("tcp", True)):
        model = WRAPPERS["hsdp"]()
        for module in (model[1], model):
            module.set_force_sum_reduction_for_comms(sums)
        state = compress(model, "int4", transport=transport)
        expected = true_figures(model, range(3))
        true_figures(model, [3])
        check_report(state, expected, 0.15)


@slow
@on_ranks(4)
def test_an_overflow_is_passed_over():
    model = WRAPPERS["hsdp"]()
    state = compress(model, "auto")
    for number in range(8):
        model.zero_grad()
        overflows = (number, dist.get_rank()) == (2, 1)
        (loss(model, number) * (math.inf if overflows else 2.0 ** (4 * number))).backward()
    assert all(state.report()[name].bits < 5 for name in WEIGHTS)
    assert 0 < state.stats().added_variance < 0.02


@slow
@pytest.mark.parametrize("host_of", ["aabb", "aabc"])
@on_ranks(4)
def test_replicas_agree_where_nccl_scatters_for_all_or_some(host_of):
    pose_as_hosts(host_of)
    model = WRAPPERS["hsdp"]()
    state = compress(model, "auto")
    for number in range(8):
        loss(model, number).backward()
    assert all(0.005 < added < 0.025 for _, added in true_figures(model, range(8, 11)).values())
    assert from_all_ranks(state.report())[dist.get_rank() % 2] == state.report()


@on_ranks(2)
def test_the_report_covers_the_weights_and_warns_once_of_what_is_destroyed():
    plain = network()
    original = {name: p.detach().clone() for name, p in plain.named_parameters()}
    plain[1][1].weight.requires_grad_(False)
    model, seen = sharded(1, plain), {}
    state = compress(model, "int8", weight_codec="int4", overrides={"0.weight": "exact"})
    for name in WEIGHTS:
        model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(
            lambda layer, _, name=name: seen.update({name: layer.weight.detach().clone()})
        )
    for number in range(2):
        loss(model, number).backward()
    report = state.report()
    for name in WEIGHTS:
        error = relative_error(seen[name], original[name])
        assert report[name].weight_error == pytest.approx(error, rel=1e-3)
    assert [round(report[name].weight_bits) for name in WEIGHTS] == [32, 4, 4]
    assert "weight error" in str(report)

    model = sharded(1, network())
    compress(model, "int8", weight_codec="e5m2:scale=none")
    with torch.no_grad():
        model[1][1].weight.mul_(1e-4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(6):
            loss(model, number).backward()
    (message,) = (str(each.message) for each in caught if "destroying" in str(each.message))
    assert "the weights of 1.1.weight" in message
    assert "weight_codec" in message


@slow
@on_ranks(2)
def test_frozen_and_exact_parameters_do_not_flatter_the_totals():
    reports = []
    for weight_codec in (None, "bf16", "adaptive:tol=0.001"):
        plain = network()
        plain[1].requires_grad_(False)
        model = sharded(1, plain)
        state = compress(model, "int4", weight_codec=weight_codec)
        for number in range(3):
            loss(model, number).backward()
        reports.append(state.report())
        assert state.stats().added_variance == reports[-1].added_variance
    alone, beside_weights, unknown_bits = reports
    assert len(alone) < len(beside_weights)
    for total in ("bits", "error", "added_variance"):
        assert getattr(beside_weights, total) == pytest.approx(getattr(alone, total), rel=0.05)
    *_, weight_bits, _ = str(unknown_bits).splitlines()[-1].split()
    assert weight_bits == "-"


@slow
@on_ranks(2)
def test_a_destroyed_gradient_is_named_within_its_unit():
    for kind in ("fsdp", "fsdp1"):
        model = WRAPPERS[kind]()
        compress(model, "int8", overrides={"1.0.weight": "e4m3:scale=none"})
        with pytest.warns(UserWarning, match=r"destroying the gradient of 1\.0\.weight") as caught:
            train(model, range(6))
        assert sum("destroying" in str(each.message) for each in caught) == 1

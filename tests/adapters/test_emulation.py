import copy
import io
import runpy
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from adapter_jobs import EXAMPLES, figure

import lpcoll

torch = pytest.importorskip("torch")
nn = torch.nn

from lpcoll.torch import EmulatedRanks, Quantizer, emulate  # noqa: E402

HALF = "e5m10:scale=none"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def cast(x, dtype):
    return torch.from_numpy(x.detach().numpy().astype(dtype).astype(np.float32))


def output_and_gradients(layer, x, backward=lambda gradient: gradient):
    x = x.detach().requires_grad_()
    y = layer(x)
    gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, [x, layer.weight], backward(gradient))


def test_quantizer_rounds_each_direction_to_its_format():
    x, gradient = torch.randn(5, 7, requires_grad=True), torch.randn(5, 7)
    y = Quantizer(forward="e4m3:scale=none", backward="e5m2:scale=none")(x)
    y.backward(gradient)
    assert torch.equal(y, cast(x, ml_dtypes.float8_e4m3fn))
    assert torch.equal(x.grad, cast(gradient, ml_dtypes.float8_e5m2))


def test_quantizer_leaves_a_direction_without_a_format():
    x = torch.randn(9, requires_grad=True)
    y = Quantizer(backward="int2")(x).relu_()
    assert torch.equal(y, x.relu())
    Quantizer(forward="int2")(x).backward(y)
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("codec", ["int4:rounding=stochastic", "int4:rounding=dither:seed=5"])
def test_random_rounding_is_new_in_each_call_and_repeatable(codec):
    quantizer, x = Quantizer(codec), torch.randn(256)
    torch.manual_seed(1)
    results = torch.stack([quantizer(x) for _ in range(100)])
    assert (results.mean(0) - x).norm() < (results[0] - x).norm() / 5
    torch.manual_seed(1)
    assert torch.equal(quantizer(x), results[0])


LAYERS = [
    (partial(nn.Linear, 6, 4), (3, 2, 6)),
    (partial(nn.Linear, 6, 4, bias=False), (6,)),
    (partial(nn.Conv1d, 4, 6, 3, stride=2, padding=2, padding_mode="circular"), (4, 9)),
    (partial(nn.Conv2d, 4, 6, (3, 2), (2, 1), (1, 2), dilation=(1, 2), groups=2), (2, 4, 7, 6)),
    (partial(nn.Conv2d, 2, 3, 3, padding="same", padding_mode="reflect"), (2, 2, 5, 5)),
    (partial(nn.Conv3d, 2, 2, 2, padding=1), (2, 2, 3, 3, 3)),
]


@pytest.mark.parametrize(("make", "shape"), LAYERS)
@pytest.mark.parametrize("accumulator", [None, "e8m23:scale=none"])
def test_layers_are_pytorchs_on_rounded_operands(make, shape, accumulator):
    layer, x = make(), torch.randn(shape)
    reference = copy.deepcopy(layer)
    reference.weight.data = cast(layer.weight, ml_dtypes.float8_e4m3fn)
    emulate(layer, "e4m3:scale=none", "e5m2:scale=none", accumulator=accumulator)
    expected = output_and_gradients(
        reference, cast(x, ml_dtypes.float8_e4m3fn), partial(cast, dtype=ml_dtypes.float8_e5m2)
    )
    torch.testing.assert_close(output_and_gradients(layer, x), expected)


def half_product(a, b, kahan):
    total = excess = np.zeros((len(a), b.shape[1]), np.float16)
    for column, row in zip(a.detach().numpy().T, b.detach().numpy(), strict=True):
        term = np.outer(column, row).astype(np.float16) - excess
        before, total = total, total + term
        if kahan:
            excess = (total - before) - term
    return torch.from_numpy(total).float()


@pytest.mark.parametrize("kahan", [False, True])
def test_the_accumulator_is_numpys_float16_in_all_three_products(kahan):
    layer = emulate(nn.Linear(40, 20, bias=False), accumulator=HALF, kahan=kahan)
    x, gradient = torch.randn(30, 40, requires_grad=True), torch.randn(30, 20)
    y = layer(x)
    y.backward(gradient)
    assert torch.equal(y, half_product(x, layer.weight.T, kahan))
    assert torch.equal(x.grad, half_product(gradient, layer.weight, kahan))
    assert torch.equal(layer.weight.grad, half_product(gradient.T, x, kahan))


def test_a_narrow_sum_stalls_and_kahans_does_not():
    layer, ones = nn.Linear(64, 1, bias=False), torch.ones(64)
    nn.init.ones_(layer.weight)
    assert emulate(layer, accumulator="e5m2:scale=none")(ones) == 8
    assert emulate(layer, accumulator="e5m2:scale=none", kahan=True)(ones) == 64


@pytest.mark.parametrize("accumulator", [None, "e8m23:scale=none"])
def test_each_pass_of_refinement_gains_precision(accumulator):
    layer, x = nn.Conv1d(4, 8, 3), torch.randn(2, 4, 8)
    exact, errors = output_and_gradients(layer, x), []
    for refine in range(3):
        emulate(layer, "int4", "int4", accumulator=accumulator, refine=refine)
        results = output_and_gradients(layer, x)
        errors.append([(a - b).norm().item() for a, b in zip(results, exact, strict=True)])
    assert (np.array(errors[1:]) < np.array(errors[:-1]) / 5).all()


def test_a_model_keeps_its_state_and_its_formats_in_inference():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    keys, x = list(model.state_dict()), torch.randn(2, 3, 8)
    exact = model(x)
    with pytest.warns(match="self_attn.out_proj"):
        emulate(model, "int3")
    assert list(model.state_dict()) == keys
    assert "forward=int3" in repr(model)
    emulated = model(x)
    assert (emulated - exact).abs().max() > 0.01
    with torch.no_grad():
        torch.testing.assert_close(copy.deepcopy(model).eval()(x), emulated)


def test_layers_keep_the_dtype():
    layer = emulate(nn.Linear(4, 4, dtype=torch.bfloat16), "int8", "int8")
    y = layer(torch.ones(2, 4, dtype=torch.bfloat16))
    y.sum().backward()
    assert y.dtype == layer.weight.grad.dtype == torch.bfloat16


def test_exact_ranks_are_one_large_batch():
    model, unused, x = nn.Linear(8, 3), torch.ones(2, requires_grad=True), torch.randn(4, 5, 8)
    loss = model(x).square().mean()
    expected = torch.autograd.grad(loss, model.weight)[0]
    ranks = EmulatedRanks([*model.parameters(), unused], 4)
    for passes in (1, 2):
        torch.testing.assert_close(ranks.backward(lambda r: model(x[r]).square().mean()), loss)
        torch.testing.assert_close(model.weight.grad, passes * expected)
    assert unused.grad is None


def test_ranks_follow_the_simulators_options_and_keep_small_tensors_exact():
    large, small = torch.ones(4096, requires_grad=True), torch.ones(8, requires_grad=True)
    x = torch.randn(16, 4096)
    options = {"algorithm": "hierarchical", "hosts": 4, "accumulate": "kahan"}
    ranks = EmulatedRanks([large, small], 16, "e5m2:scale=aps", **options)
    ranks.backward(lambda rank: large @ x[rank] + small @ x[rank, :8])
    expected = lpcoll.simulate(
        [[g, g[:8]] for g in x], ["e5m2:scale=aps", "exact"], op="avg", **options
    )
    assert torch.equal(large.grad, expected[0])
    torch.testing.assert_close(small.grad, x[:, :8].mean(0))
    assert ranks.stats().algorithm == "hierarchical"


def test_ranks_resume_bit_for_bit():
    weights, x = torch.ones(4096, requires_grad=True), torch.randn(3, 4096)
    first, second = (EmulatedRanks([weights], 3, "int3:rounding=dither", True) for _ in range(2))

    def step(ranks):
        weights.grad = None
        ranks.backward(lambda rank: weights @ x[rank])
        return weights.grad

    step(first)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(step(first), step(second))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantizer(backward="int1"), "int1"),
        (lambda: emulate(nn.ReLU(), "int8"), "no Linear"),
        (lambda: emulate(nn.Linear(2, 2), kahan=True), "needs an accumulator"),
        (lambda: emulate(nn.Linear(2, 2), refine=-1), "refine"),
        (lambda: EmulatedRanks([torch.ones(2)], 0), "1 or more"),
        (lambda: EmulatedRanks([torch.ones(2)], 2, accumulate="high"), "kahan"),
    ],
)
def test_bad_arguments_are_refused_at_once(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_example(capsys):
    runpy.run_path(str(EXAMPLES / "emulation.py"))
    output = capsys.readouterr().out
    assert figure("last loss", output) < figure("first loss", output) / 2


def test_a_stored_state_of_emulated_ranks_resumes():
    from stored_states import check_sample, emulated_ranks_job

    ranks = check_sample(emulated_ranks_job, "emulated-ranks")
    with pytest.raises(ValueError, match=r"version 2.*upgrade lpcoll"):
        ranks.load_state_dict(ranks.state_dict() | {"version": 2})

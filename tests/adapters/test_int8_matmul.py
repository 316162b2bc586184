"""`int8_matmul`, against NumPy's integers and against float64."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from lpcoll.torch import int8_matmul  # noqa: E402


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def error(result, exact):
    return float((result.detach().double() - exact).norm() / exact.norm())


def test_it_is_the_integer_product_of_scaled_rows_and_columns():
    a, b = torch.randn(19, 301).double(), torch.randn(301, 5).double()
    rows, columns = np.abs(a.numpy()).max(1)[:, None] / 127, np.abs(b.numpy()).max(0) / 127
    sums = np.rint(a.numpy() / rows).astype(int) @ np.rint(b.numpy() / columns).astype(int)
    np.testing.assert_allclose(int8_matmul(a, b).numpy(), sums * rows * columns, rtol=1e-14)


@pytest.mark.parametrize("refine", [0, 2])
def test_every_product_suits_cuda(monkeypatch, refine):
    int8_matmul(torch.ones(1), torch.ones(1))  # the first call also probes the processor
    calls, multiply = [], torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: calls.append((a, b)) or multiply(a, b))
    int8_matmul(torch.randn(3, 1).T, torch.randn(3, 5), refine)
    assert len(calls) == (refine + 1) ** 2
    for a, b in calls:
        assert (a.dtype, b.dtype) == (torch.int8, torch.int8)
        assert len(a) > 16
        assert (len(b) % 8, b.shape[1] % 8) == (0, 0)
        assert (a.stride(1), b.stride(0)) == (1, 1)


def test_each_pass_gains_eight_bits_up_to_the_dtypes_precision():
    a, b = torch.randn(40, 500, dtype=torch.float64), torch.randn(500, 30, dtype=torch.float64)
    errors = np.array([error(int8_matmul(a, b, refine), a @ b) for refine in range(6)])
    assert errors[0] < 0.012
    assert np.all(errors[:-1] / errors[1:] > 230)
    a, b = a.float(), b.float()
    assert error(int8_matmul(a, b, 3), a.double() @ b.double()) < 3e-7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_operands_are_rounded_once(dtype):
    a, b = (20 * torch.randn(shape).to(dtype) for shape in [(9, 700), (700, 9)])
    assert torch.equal(int8_matmul(a, b, 1), int8_matmul(a.float(), b.float(), 1).to(dtype))
    assert int8_matmul(a, b.float()).dtype == torch.float32
    with torch.autocast("cpu"):
        assert int8_matmul(a, b).dtype == dtype


def test_the_largest_codes_neither_saturate_nor_overflow_a_long_sum():
    a = torch.tensor([[1.0], [-1.0]]).expand(2, 150_001)  # 127² times this exceeds int32
    assert torch.allclose(int8_matmul(a, a.T), 150_001 * torch.tensor([[1.0, -1], [-1, 1]]))


@pytest.mark.parametrize(("of_a", "of_b"), [(5e37, 1e-30), (1e-30, 5e37), (1e-18, 1e-18)])
def test_accuracy_does_not_depend_on_magnitude(of_a, of_b):
    a, b = torch.randn(8, 200) * of_a, torch.randn(200, 8) * of_b
    assert error(int8_matmul(a, b, 1), a.double() @ b.double()) < 1e-4


def test_large_values_that_meet_zeros_give_zero():
    assert int8_matmul(torch.tensor([1e30, 0]), torch.tensor([0, 1e30])) == 0


@pytest.mark.parametrize("refine", [0, 1])
def test_zeros_and_non_finite_values_keep_to_their_row_or_column(refine):
    a, b = torch.randn(6, 50), torch.randn(50, 7)
    expected = int8_matmul(a, b, refine)
    a[0], b[:, 0], a[1, 3], a[2, 4], b[5, 6] = 0, 0, torch.inf, torch.nan, -torch.inf
    expected[0], expected[:, 0], expected[1:3], expected[:, 6] = 0, 0, torch.nan, torch.nan
    torch.testing.assert_close(int8_matmul(a, b, refine), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        *[((7,), (7,)), ((7,), (7, 3)), ((4, 7), (7,)), ((7,), (2, 7, 3)), ((2, 4, 7), (7,))],
        *[((2, 4, 7), (7, 3)), ((4, 7), (2, 7, 3)), ((2, 1, 4, 7), (3, 7, 5)), ((1, 1), (1, 1))],
        *[((0, 7), (7, 3)), ((4, 0), (0, 3)), ((4, 7), (7, 0)), ((0, 4, 7), (0, 7, 3))],
    ],
)
def test_shapes_and_gradients_are_those_of_matmul(of_a, of_b):
    operands = [torch.randn(shape, requires_grad=True) for shape in (of_a, of_b)]
    results = int8_matmul(*operands, refine=2), torch.matmul(*operands)
    gradient = torch.randn_like(results[1])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, operands, gradient) for y in results))


def test_gradients_are_integer_products_too():
    a, b, gradient = torch.randn(3, 20, 20).unbind()
    int8_matmul(a.requires_grad_(), b.requires_grad_()).backward(gradient)
    assert torch.equal(a.grad, int8_matmul(gradient, b.T))
    assert torch.equal(b.grad, int8_matmul(a.T, gradient))


def test_bad_arguments():
    x = torch.ones(2, 2)
    for arguments, kind, reason in [
        ((x.numpy(), x), TypeError, "a must be a tensor of .* not ndarray"),
        ((x, x.to(torch.int8)), TypeError, "quantizes itself, not torch.int8"),
        ((x, x.cfloat()), TypeError, "not torch.complex64"),
        ((x, x.to_sparse()), TypeError, "b must be dense"),
        ((x, x, 1.0), TypeError, "refine must be an integer"),
        ((x, x, -1), ValueError, "from 0 to 7"),
        ((x, x, 8), ValueError, "from 0 to 7"),
        ((x, x.to("meta")), ValueError, "on one device"),
        ((x, torch.ones(3, 2)), ValueError, r"shapes \(2, 2\) and \(3, 2\) cannot"),
        ((x, torch.tensor(1.0)), ValueError, "cannot be multiplied"),
        ((torch.ones(2, 2, 2), torch.ones(3, 2, 2)), ValueError, "that broadcast"),
    ]:
        with pytest.raises(kind, match=reason):
            int8_matmul(*arguments)

"""`int8_matmul` on a real GPU. The test also runs on the CPU, which keeps it in order."""

import pytest

torch = pytest.importorskip("torch")

from lpcoll.torch import int8_matmul  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs PyTorch with a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("sizes", [(1, 3, 1), (17, 100, 9), (256, 512, 128), (2, 140_000, 2)])
def test_products_and_gradients_of_any_size(device, sizes):
    (m, k, n), generator = sizes, torch.Generator().manual_seed(0)
    # Positive values, so that no sum cancels.
    a, b, gradient = (torch.rand(shape, generator=generator) for shape in [(m, k), (k, n), (m, n)])
    exact = [x.double() @ y.double() for x, y in [(a, b), (gradient, b.T), (a.T, gradient)]]
    operands = [x.to(device).requires_grad_() for x in (a, b)]
    for refine, most in enumerate([1e-2, 4e-5, 1e-6]):
        product = int8_matmul(*operands, refine)
        gradients = torch.autograd.grad(product, operands, gradient.to(device))
        for result, expected in zip([product.detach(), *gradients], exact, strict=True):
            assert result.device == operands[0].device
            assert (result.cpu() - expected).norm() < most * expected.norm()

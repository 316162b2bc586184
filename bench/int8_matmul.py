"""The error and the time of `lpcoll.torch.int8_matmul`, beside float32's."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import scenario
import torch

from lpcoll.torch import int8_matmul

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
PRODUCTS: dict[str, Product] = {
    "float32": torch.matmul,
    **{f"`refine={k}`": functools.partial(int8_matmul, refine=k) for k in range(3)},
}
ERROR_SIZE, ROUNDS = 1024, 3


def error(product: Product, a: torch.Tensor, b: torch.Tensor) -> str:
    """Return the relative error against float64."""
    exact = a.double() @ b.double()
    return f"{(product(a, b) - exact).norm() / exact.norm():.1e}"


def seconds(product: Product, a: torch.Tensor, b: torch.Tensor) -> float:
    """Return the median time, after one call to warm up."""
    times = []
    for _ in range(ROUNDS + 1):
        start = time.perf_counter()
        product(a, b)[0, 0].item()  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, on one thread, or cuda")
    parser.add_argument("--sizes", type=int, nargs="+", default=[512, 2048], help="of the matrices")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    shape = (2, ERROR_SIZE, ERROR_SIZE)
    samples = [torch.randn(shape), torch.distributions.StudentT(3).sample(shape)]
    lines = [
        [name, *(error(product, *x.to(options.device)) for x in samples)]
        for name, product in PRODUCTS.items()
    ]
    for size in options.sizes:
        a, b = torch.randn(2, size, size, device=options.device)
        times = [seconds(product, a, b) for product in PRODUCTS.values()]
        for line, taken in zip(lines, times, strict=True):
            line.append(f"{1e3 * taken:.1f} ms ({taken / times[0]:.2f})")
    times_of = [f"Time, n = {size}" for size in options.sizes]
    print(scenario.markdown(["Product", "Error, Gaussian", "Error, heavy tails", *times_of], lines))
    print(
        f"\nSquare matrices of n rows, on `{options.device}` with one thread. Times include "
        f"quantizing both operands; in brackets, over float32's. Errors are for n = {ERROR_SIZE}, "
        "and heavy tails are Student's t with 3 degrees of freedom."
    )


if __name__ == "__main__":
    main()

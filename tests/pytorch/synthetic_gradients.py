"""Gradients with a known signal and noise, and what a reduction did to them, from float64."""

import functools

import torch

VALUES = 8192


@functools.lru_cache(maxsize=512)
def _normal(values, *key):
    return torch.randn(values, generator=torch.Generator().manual_seed(hash(key) % 2**32))


def gradient(step, rank, noise=1.0, signal=0.3, values=VALUES, seed=0):
    """All ranks share the signal. Runs of values differ in size, as a real gradient's do."""

    sizes = 0.5 ** (torch.arange(values) // 256 % 4)
    return sizes * (
        signal * _normal(values, seed, step) + noise * _normal(values, seed, step, rank)
    )


def added_variance(inputs, mean):
    """The squared error of `mean`, over s²/P."""
    inputs = torch.stack([x.flatten() for x in inputs]).double()
    error = (mean.flatten() - inputs.mean(0)).square().sum()
    return float(error / (inputs.var(0).sum() / len(inputs)))


def relative_error(inputs, mean):
    exact = torch.stack([x.flatten() for x in inputs]).double().mean(0)
    return float((mean.flatten() - exact).norm() / exact.norm())

"""`topk` drops most of a gradient by design, which is worth a warning only if that is lost."""

import warnings

import pytest
from torch_ranks import torch

import lpcoll.torch


def train(error_feedback):
    torch.manual_seed(0)
    weight = torch.zeros(8192, requires_grad=True)
    ranks = lpcoll.torch.EmulatedRanks(
        [("weight", weight)], 2, "topk", error_feedback=error_feedback
    )
    for _ in range(5):
        weight.grad = None
        ranks.backward(lambda rank: weight @ torch.randn(8192))
    assert 128 < weight.grad.count_nonzero() <= 256


def test_without_error_feedback_the_warning_asks_for_it():
    with pytest.warns(UserWarning, match="gradient of weight.*pass error_feedback=True"):
        train(False)


def test_with_it_there_is_none():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(True)

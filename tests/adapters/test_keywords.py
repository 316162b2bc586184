"""A misspelt keyword names what the user called, before anything connects."""

import re

import pytest
from torch_models import mlp
from torch_ranks import dist, on_ranks, torch

import lpcoll.torch


def refused(called, keyword, advice):
    message = f"{called} got an unexpected keyword argument '{keyword}'; {advice}"
    return pytest.raises(TypeError, match=re.escape(message))


@pytest.mark.parametrize(
    ("name", "keyword", "advice"),
    [
        ("compress", "warmup_step", "did you mean 'warmup_steps'?"),
        ("compress", "error_feedbak", "did you mean 'error_feedback'?"),
        ("compress", "TIMEOUT", "did you mean 'timeout'?"),
        ("compress", "mpi_comm", "it takes model, codec, error_feedback, weight_codec, overrides"),
        ("HookState", "override", "did you mean 'overrides'?"),
        ("HookState", "transprot", "did you mean 'transport'?"),
        ("Averager", "outer_optimiser", "did you mean 'outer_optimizer'?"),
        ("Compression", "weights_codec", "did you mean 'weight_codec'?"),
    ],
)
def test_adapters(name, keyword, advice):
    with refused(f"lpcoll.torch.{name}()", keyword, advice):
        getattr(lpcoll.torch, name)(mlp(), **{keyword: 1})


@on_ranks(1)
def test_process_groups():
    called = "pg_options of init_process_group() or new_group()"
    with refused(called, "codex", "did you mean 'codec'?"):
        dist.new_group(backend="lpcoll", pg_options={"codex": "int8"})
    dist.new_group(backend="lpcoll", pg_options={"codec": "int8", "generation": 1}).barrier().wait()
    with refused("lpcoll.torch.Averager()", "mpi_comm", "it takes"):
        lpcoll.torch.Averager([torch.ones(1)], process_group=dist.group.WORLD, mpi_comm=None)

"""With a key, an adapter either encrypts or refuses."""

import pickle

import pytest
from torch_models import mlp
from torch_ranks import dist, on_ranks, torch

import lpcoll.torch

KEY = "correct horse battery staple"


def test_a_key_keeps_gradients_from_nccl(monkeypatch):
    from lpcoll.torch._hooks.connect import _OWN, _way

    monkeypatch.delenv("LPCOLL_KEY", raising=False)
    assert _way({}, is_nccl=True) != _OWN
    assert _way({"key": KEY}, is_nccl=True) == _OWN
    monkeypatch.setenv("LPCOLL_KEY", KEY)
    assert _way({}, is_nccl=True) == _OWN


def test_a_callback_refuses_a_key():
    with pytest.raises(ValueError, match="set LPCOLL_KEY instead"):
        lpcoll.torch.Compression(key=KEY)


@on_ranks(2)
def test_hooks_and_groups():
    with pytest.raises(ValueError, match="set LPCOLL_KEY instead"):
        dist.new_group(backend="lpcoll", pg_options={"key": KEY})
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    with pytest.raises(ValueError, match="cannot be encrypted"):
        lpcoll.torch.compress(model, key=KEY, transport="process_group")
    with pytest.raises(lpcoll.MismatchError, match="disagree on the key"):
        lpcoll.torch.compress(model, key=f"{KEY} {dist.get_rank()}")
    state = lpcoll.torch.compress(model, key=KEY)
    assert KEY.encode() not in pickle.dumps(state) + repr(state).encode()

"""Stored pickles still load and work, and new ones name only public paths."""

import pickle
import sys

import pytest
from adapter_jobs import output_of
from harness import run
from torch_ranks import on_ranks, torch

# isort: split

import stored_states
from stored_states import STATES, assert_same, digest, private_paths

import lpcoll
import lpcoll.torch


@pytest.fixture(params=["stored", "stored, and pickled again"])
def objects(request):
    loaded = torch.load(STATES / "whole-objects.pt", weights_only=False)
    return loaded if request.param == "stored" else pickle.loads(pickle.dumps(loaded))


def test_emulated_layers_compute_as_new_ones(objects):
    loaded, new = objects["layers"], stored_states.emulated_layers()
    new.load_state_dict(loaded.state_dict())
    assert repr(loaded) == repr(new)
    shapes = [(2, 3), (2, 3, 2), (2, 3, 2, 2), (2, 3, 2, 2, 2), (9,)]
    for old_layer, new_layer, shape in zip(loaded, new, shapes, strict=True):
        assert [*old_layer._forward_pre_hooks.values()] == [*new_layer._forward_pre_hooks.values()]
        x = torch.randn(shape, requires_grad=True)
        outputs = old_layer(x), new_layer(x)
        assert torch.equal(*outputs)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs))


def test_emulated_ranks_continue(objects):
    ranks, stored = objects["ranks"], torch.load(STATES / "emulated-ranks-v1-rank0.pt")
    assert_same(ranks.state_dict(), stored["state"])
    assert digest([stored_states.step_emulated_ranks(ranks, n) for n in (2, 3)]) == stored["next"]


def test_values_functions_and_classes_are_the_same(objects):
    new = stored_states.whole_objects()
    assert objects["values"] == new["values"]
    assert len(objects["public"]) == 25
    assert set(objects["public"]) <= set(new["public"])
    x = torch.randn(9)
    assert torch.equal(objects["rounding"].apply(x, "int4", None), lpcoll.quantize(x, "int4"))


@on_ranks(2)
def test_a_trainers_compression_still_attaches_with_its_options():
    compression = torch.load(STATES / "whole-objects.pt", weights_only=False)["compression"]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    compression._attach(model, None)
    model(stored_states.gradient(8, 0)).sum().backward()
    state = compression.state.state_dict()
    assert state["codec"] == stored_states.HOOK_OPTIONS["codec"]
    assert sorted(state["residuals"]) == ["bias", "weight"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot open a later release's DDP")
@on_ranks(1)
def test_a_whole_ddp_model_keeps_its_hooks_state():
    stored = torch.load(STATES / "whole-ddp-model.pt", weights_only=False)
    new = stored_states.whole_ddp_model()
    ((hook, state),) = stored["model"]._comm_hooks
    assert hook is lpcoll.torch.hook
    for each in (state, stored["state"]):
        assert_same(new["state"].state_dict(), each)
    lpcoll.torch.compress(stored["model"], **stored_states.HOOK_OPTIONS).load_state_dict(state)
    assert private_paths(new) == set()


def test_a_program_need_not_import_lpcoll_first():
    program = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['layers'])"
    output = output_of(run(sys.executable, "-c", program, STATES / "whole-objects.pt"))
    assert "EmulatedConv3d" in output


def test_new_pickles_name_only_public_paths(objects):
    assert private_paths(objects.pop("rounding"))  # which no user can reach
    assert private_paths([objects, stored_states.whole_objects()]) == set()

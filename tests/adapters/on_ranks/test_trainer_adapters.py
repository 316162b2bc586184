import os

import accelerate
import pytest
import torch
import torch.distributed as dist
import trainer_runs
import transformers
from stored_states import HOOK_OPTIONS, STATES, assert_same, digest, private_paths
from torch import nn
from torch_ranks import identical_on_all_ranks, let_nccl_share_a_gpu, pose_as_two_hosts
from trainer_runs import ON_GPU, FixedGradients, Network

import lpcoll.accelerate
import lpcoll.lightning
import lpcoll.transformers

if ON_GPU:
    os.environ.update(GROUP_RANK=os.environ["RANK"], LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    let_nccl_share_a_gpu(os.environ["RANK"])
    pose_as_two_hosts()
dist.init_process_group("nccl" if ON_GPU else "gloo")
lpcoll.lightning._GATHERED_AT_ONCE = 10_000  # so that the residuals take several rounds
LOSSY = {"codec": "int4", "error_feedback": True}


@pytest.fixture(params=["accelerate", "trainer", "lightning"])
def framework(request):
    return request.param


@pytest.fixture
def train(framework, tmp_path_factory):
    with_framework = getattr(trainer_runs, f"with_{framework}")

    def run(options, resume_from=None, model=Network):
        directory = [tmp_path_factory.mktemp("run")]
        dist.broadcast_object_list(directory)
        model, compression, checkpoint = with_framework(model(), directory[0], options, resume_from)
        dist.barrier()
        return nn.utils.parameters_to_vector(model.parameters()).detach(), compression, checkpoint

    return run


def test_exact_changes_nothing(train):
    assert torch.equal(train({"codec": "exact"})[0], train(None)[0])


def test_bytes_are_saved_and_ranks_stay_identical(train):
    weights, compression, _ = train(LOSSY)
    stats = compression.stats()
    assert stats.steps == 4
    assert stats.bytes_saved > 4 * stats.bytes_sent > 0
    assert identical_on_all_ranks([weights])


def test_resuming_restores_every_ranks_residuals(train):
    uninterrupted, _, checkpoint = train(LOSSY)
    resumed, compression, _ = train(LOSSY, checkpoint)
    assert torch.equal(resumed, uninterrupted)
    assert compression.stats().steps == 4
    with pytest.warns(match="residuals are dropped"):
        assert not torch.equal(train({"codec": "int4"}, checkpoint)[0], uninterrupted)


def test_auto_narrows_reports_and_resumes(train):
    uninterrupted, compression, checkpoint = train({"codec": "auto"})
    assert compression.report()["layers.0.weight"].bits < 8
    assert 0 < compression.stats().added_variance < 0.02
    assert torch.equal(train({"codec": "auto"}, checkpoint)[0], uninterrupted)


def test_the_process_group_has_the_bits_and_checkpoints_of_direct(train):
    expected, _, checkpoint = train(LOSSY | {"algorithm": "direct"})
    for resume_from in (None, checkpoint):
        weights, compression, _ = train(LOSSY | {"transport": "process_group"}, resume_from)
        assert torch.equal(weights, expected)
        assert compression.stats().bytes_saved > 4 * compression.stats().bytes_sent > 0


def test_the_scripts_codec_wins_over_the_checkpoints(train):
    checkpoint = train(LOSSY)[2]
    assert str(train(LOSSY | {"codec": "int8"}, checkpoint)[1].state.codec) == "int8"


def test_checkpoints_load_with_and_without_lpcoll(train):
    with pytest.warns(match="no state of lpcoll's"):
        assert train(LOSSY, train(None)[2])[1].stats().steps == 2
    assert train(None, train(LOSSY)[2])[0].isfinite().all()


def test_a_stored_checkpoint_resumes(train, framework):
    stored = torch.load(STATES / f"{framework}-v1.pt")
    checkpoint = train(HOOK_OPTIONS, model=FixedGradients)[2]
    written = trainer_runs.read_lpcolls_part(checkpoint)
    assert {state["version"] for state in written.values()} == {1}
    # Lightning's sample has no version of its own, which means 1.
    assert_same(written, {key: {"version": 1} | state for key, state in stored["states"].items()})

    trainer_runs.replace_lpcolls_part(checkpoint, stored["states"])
    weights, compression, _ = train(HOOK_OPTIONS, checkpoint, FixedGradients)
    assert (digest([weights]), compression.stats().steps) == (stored["weights"], 4)

    newer = {key: state | {"version": 2} for key, state in written.items()}
    trainer_runs.replace_lpcolls_part(checkpoint, newer)
    with pytest.raises(ValueError, match=r"version 2.*upgrade lpcoll"):
        train(HOOK_OPTIONS, checkpoint, FixedGradients)


def test_a_pickled_callback_keeps_its_options():
    loaded = torch.load(STATES / "whole-callback.pt", weights_only=False)
    assert type(loaded) is lpcoll.lightning.Compress
    assert vars(loaded) == vars(lpcoll.lightning.Compress(**HOOK_OPTIONS))
    assert private_paths(loaded) == set()


@pytest.mark.parametrize(
    ("called", "arguments"),
    [
        (lpcoll.accelerate.compress, [None, None]),
        (lpcoll.transformers.compress, [None]),
        (lpcoll.lightning.Compress, []),
    ],
)
def test_a_misspelt_keyword_names_what_was_called(called, arguments):
    name = f"{called.__module__}.{called.__name__}"
    with pytest.raises(TypeError, match=rf"^{name}\(\) .*'warmup_step'.*mean 'warmup_steps'"):
        called(*arguments, warmup_step=1)


def test_mistakes_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="prepare"):
        lpcoll.accelerate.compress(accelerate.Accelerator(cpu=True), Network())
    with pytest.raises(TypeError, match="Trainer"):
        lpcoll.transformers.compress(Network())
    with pytest.raises(ValueError, match="int1"):
        lpcoll.lightning.Compress("int1")
    trainer = transformers.Trainer(
        Network(), transformers.TrainingArguments(tmp_path, use_cpu=True)
    )
    lpcoll.transformers.compress(trainer)
    with pytest.raises(ValueError, match="already"):
        lpcoll.transformers.compress(trainer)

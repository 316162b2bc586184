"""Each `with_*` function trains for four steps, and writes a checkpoint after the second."""

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lpcoll.accelerate
import lpcoll.lightning
import lpcoll.transformers

dist.init_process_group("gloo")
LOSSY = {"codec": "int4", "error_feedback": True}
SAMPLES = torch.randn(8, 96, generator=torch.Generator().manual_seed(0))  # two steps an epoch


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def with_accelerate(directory, options, resume_from=None):
    accelerator, model = accelerate.Accelerator(cpu=True), Network()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(SAMPLES, 2)
    )
    compression = options and lpcoll.accelerate.compress(accelerator, model, **options)

    def epoch():
        for x in loader:
            optimizer.zero_grad()
            accelerator.backward(model(x)["loss"])
            optimizer.step()

    if resume_from:
        accelerator.load_state(resume_from)
    else:
        epoch()
        accelerator.save_state(directory)
    epoch()
    return model, compression, directory


def with_trainer(directory, options, resume_from=None):
    arguments = transformers.TrainingArguments(
        directory, per_device_train_batch_size=2, max_steps=4, save_steps=2, use_cpu=True
    )
    trainer = transformers.Trainer(Network(), arguments, train_dataset=[{"x": x} for x in SAMPLES])
    compression = options and lpcoll.transformers.compress(trainer, **options)
    trainer.train(resume_from and str(resume_from))
    return trainer.model, compression, directory / "checkpoint-2"


class LightningNetwork(Network, lightning.LightningModule):
    def training_step(self, x):
        return self(x)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(directory, options, resume_from=None):
    lpcoll.lightning._GATHERED_AT_ONCE = 10_000  # so that the residuals take several rounds
    compression = options and lpcoll.lightning.Compress(**options)
    callbacks = [ModelCheckpoint(directory, "{step}", save_top_k=-1), *filter(None, [compression])]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        callbacks=callbacks,
    )
    model = LightningNetwork()
    trainer.fit(model, DataLoader(SAMPLES, 2), ckpt_path=resume_from, weights_only=True)
    return model, compression, directory / "step=2.ckpt"


@pytest.fixture(params=[with_accelerate, with_trainer, with_lightning])
def train(request, tmp_path_factory):
    def run(options, resume_from=None):
        directory = [tmp_path_factory.mktemp("run")]
        dist.broadcast_object_list(directory)
        model, compression, checkpoint = request.param(directory[0], options, resume_from)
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
    first_ranks = weights.clone()
    dist.broadcast(first_ranks, 0)
    assert torch.equal(weights, first_ranks)


def test_resuming_restores_every_ranks_residuals(train):
    uninterrupted, _, checkpoint = train(LOSSY)
    resumed, compression, _ = train(LOSSY, checkpoint)
    assert torch.equal(resumed, uninterrupted)
    assert compression.stats().steps == 4
    with pytest.warns(match="residuals are dropped"):
        assert not torch.equal(train({"codec": "int4"}, checkpoint)[0], uninterrupted)


def test_the_scripts_codec_wins_over_the_checkpoints(train):
    checkpoint = train(LOSSY)[2]
    assert str(train(LOSSY | {"codec": "int8"}, checkpoint)[1].state.codec) == "int8"


def test_checkpoints_load_with_and_without_lpcoll(train):
    with pytest.warns(match="no state of lpcoll's"):
        assert train(LOSSY, train(None)[2])[1].stats().steps == 2
    assert train(None, train(LOSSY)[2])[0].isfinite().all()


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

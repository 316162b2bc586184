"""Each `with_*` function trains for four steps, and writes a checkpoint after the second.

It returns the model, what lpcoll's adapter gave, and the checkpoint's path. The release that wrote
tests/data/states can run this too.
"""

import os

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from stored_states import SMALL, gradient
from torch import nn
from torch.utils.data import DataLoader

import lpcoll.accelerate
import lpcoll.lightning
import lpcoll.transformers

ON_GPU = os.environ.get("TRAIN_ON") == "cuda"  # as two nodes, each with GPU 0
SAMPLES = torch.randn(8, 96, generator=torch.Generator().manual_seed(0))  # two steps an epoch


class Module(lightning.LightningModule):
    """Only Lightning needs its base class."""

    def training_step(self, x):
        return self(x)["loss"]


class Network(Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class FixedGradients(Module):
    """It trains to the same bits on every processor."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(SMALL))

    def forward(self, x):
        return {"loss": self.weights @ gradient(SMALL, dist.get_rank())}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def with_accelerate(model, directory, options, resume_from=None):
    accelerator = accelerate.Accelerator(cpu=not ON_GPU)
    model, optimizer, loader = accelerator.prepare(
        model, model.configure_optimizers(), DataLoader(SAMPLES, 2)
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


def with_trainer(model, directory, options, resume_from=None):
    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=2,
        max_steps=4,
        save_steps=2,
        use_cpu=not ON_GPU,
        lr_scheduler_type="constant",
        max_grad_norm=0,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"x": x} for x in SAMPLES],
        optimizers=(model.configure_optimizers(), None),
    )
    compression = options and lpcoll.transformers.compress(trainer, **options)
    trainer.train(resume_from and str(resume_from))
    return trainer.model, compression, directory / "checkpoint-2"


def with_lightning(model, directory, options, resume_from=None):
    compression = options and lpcoll.lightning.Compress(**options)
    callbacks = [ModelCheckpoint(directory, "{step}", save_top_k=-1), *filter(None, [compression])]
    trainer = lightning.Trainer(
        accelerator="cuda" if ON_GPU else "cpu",
        devices=1 if ON_GPU else 2,
        num_nodes=2 if ON_GPU else 1,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        callbacks=callbacks,
    )
    trainer.fit(model, DataLoader(SAMPLES, 2), ckpt_path=resume_from, weights_only=True)
    return model, compression, directory / "step=2.ckpt"


def read_lpcolls_part(checkpoint):
    """Return lpcoll's states in a checkpoint, by the name of their file or callback."""
    if checkpoint.is_dir():
        return {path.name: torch.load(path) for path in sorted(checkpoint.glob("lpcoll*"))}
    return {"Compress": torch.load(checkpoint)["callbacks"]["Compress"]}


def replace_lpcolls_part(checkpoint, states):
    """Put such states in the place of a checkpoint's own. Collective."""
    dist.barrier()
    if dist.get_rank() == 0 and checkpoint.is_dir():
        for name, state in states.items():
            torch.save(state, checkpoint / name)
    elif dist.get_rank() == 0:
        whole = torch.load(checkpoint)
        torch.save(whole | {"callbacks": whole["callbacks"] | states}, checkpoint)
    dist.barrier()

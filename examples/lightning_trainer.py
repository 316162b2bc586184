"""Lightning with compressed gradients: torchrun --nproc-per-node 2 lightning_trainer.py"""

import os

import lightning
import torch

import lpcoll.lightning


class Identity(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(128, 128)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return (self.layer(x) - x).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


compression = lpcoll.lightning.Compress(codec="adaptive:bits=8")
trainer = lightning.Trainer(
    callbacks=[compression],
    accelerator="cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_epochs=1,
    barebones=True,
)
trainer.fit(Identity(), torch.utils.data.DataLoader(torch.randn(512, 128), batch_size=16))
trainer.print("bytes saved", compression.stats().bytes_saved)

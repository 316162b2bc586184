"""Accelerate with compressed gradients: torchrun --nproc-per-node 2 accelerate_loop.py"""

import torch
from accelerate import Accelerator

import lpcoll.accelerate

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(128, 128)
loader = torch.utils.data.DataLoader(torch.randn(512, 128), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
compression = lpcoll.accelerate.compress(accelerator, model, codec="adaptive:bits=8")

for x in loader:
    optimizer.zero_grad()
    accelerator.backward((model(x) - x).square().mean())
    optimizer.step()

accelerator.print("bytes saved", compression.stats().bytes_saved)
accelerator.end_training()

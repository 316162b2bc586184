"""Train with DistributedDataParallel and 4-bit gradients.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import lpcoll.torch

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128))
model = nn.parallel.DistributedDataParallel(model)

state = lpcoll.torch.compress(model, codec="adaptive:bits=4", error_feedback=True)  # the one line

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
torch.manual_seed(dist.get_rank())
for step in range(61):
    batch = torch.randn(64, 128)
    loss = nn.functional.mse_loss(model(batch), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4g}")

if dist.get_rank() == 0:
    stats = state.stats()
    print(f"sent {stats.bytes_sent / 1e6:.1f} MB, saved {stats.bytes_saved / 1e6:.1f} MB")
dist.destroy_process_group()

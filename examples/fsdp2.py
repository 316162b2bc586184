"""Train with FSDP2 on the lpcoll backend, with 8-bit gradients and bfloat16 weights on the wire.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lpcoll.torch

dist.init_process_group("lpcoll")  # Gloo would do as well
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)  # each rank keeps its shard of the same initial weights
model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128))
for unit in (model[0], model[2], model):
    fully_shard(unit, mesh=mesh)

state = lpcoll.torch.compress(model, codec="adaptive:bits=8", weight_codec="bf16")  # the one line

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

"""A DDP script with no lpcoll in it. The variable compresses its gradients.

LPCOLL_COMPRESS=adaptive:bits=8 torchrun --nproc-per-node 2 examples/unedited.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128))
model = nn.parallel.DistributedDataParallel(model)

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

dist.destroy_process_group()

"""Train with DeepSpeed's ZeRO on the lpcoll backend, with 8-bit gradients.

torchrun --nproc-per-node 2 examples/deepspeed_zero.py
"""

import deepspeed
import torch
from torch import nn

import lpcoll.deepspeed

deepspeed.init_distributed("lpcoll")  # Gloo would do as well
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
config = {"train_micro_batch_size_per_gpu": 64, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

compression = lpcoll.deepspeed.compress(engine, codec="adaptive:bits=8")  # the one line

torch.manual_seed(engine.global_rank)
for step in range(61):
    batch = torch.randn(64, 128, device=engine.device)
    loss = nn.functional.mse_loss(engine(batch), batch)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4g}")

if engine.global_rank == 0:
    print("bytes saved", compression.stats().bytes_saved)
torch.distributed.destroy_process_group()

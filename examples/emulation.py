"""Training in 8-bit floats on 16 emulated ranks, in one process: python emulation.py"""

import torch
from torch import nn

import lpcoll.torch

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 128),
    nn.Tanh(),
    nn.Linear(128, 64),
    lpcoll.torch.Quantizer(forward="bf16", backward="bf16"),
)
lpcoll.torch.emulate(model, forward="e4m3", backward="e5m2")
ranks = lpcoll.torch.EmulatedRanks(model.parameters(), 16, "e5m2:scale=aps", algorithm="ring")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
data = torch.randn(16, 8, 64)


def loss_of(rank: int) -> torch.Tensor:
    return (model(data[rank]) - data[rank]).square().mean()


losses = []
for _ in range(15):
    optimizer.zero_grad()
    losses.append(ranks.backward(loss_of))
    optimizer.step()

print(f"first loss {losses[0]:.3f}, last loss {losses[-1]:.3f}")
print(f"estimated error of the last all-reduce {ranks.stats().relative_error:.3f}")

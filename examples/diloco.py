"""DiLoCo, with 4-bit differences every tenth step: mpirun -n 2 python diloco.py, or torchrun."""

from functools import partial

import torch

import lpcoll.torch

comm = lpcoll.Communicator()
torch.manual_seed(comm.rank)
model = torch.nn.Linear(128, 128)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
averager = lpcoll.torch.Averager(
    model.parameters(),
    codec="adaptive:bits=4",
    # Leave this out for local SGD.
    outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
)

losses = []
for _ in range(4):
    for _ in range(10):
        x = torch.randn(32, 128)
        loss = (model(x) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    averager.average()

if comm.rank == 0:
    bits = averager.stats().bits_per_value
    print(f"first loss {losses[0]:.3f}, last loss {losses[-1]:.3f}, bits per value {bits:.1f}")

"""Horovod with compressed gradients: mpirun -n 2 python horovod_optimizer.py"""

import horovod.torch as hvd
import torch

import lpcoll.horovod

hvd.init()
torch.manual_seed(hvd.rank())
model = torch.nn.Linear(128, 128)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

optimizer = lpcoll.horovod.DistributedOptimizer(
    torch.optim.Adam(model.parameters(), lr=0.01),
    named_parameters=model.named_parameters(),
    codec="adaptive:bits=8",
)

losses = []
for _ in range(40):
    x = torch.randn(32, 128)
    loss = (model(x) - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(lpcoll.horovod.allreduce(loss.detach()))

if hvd.rank() == 0:
    bits = optimizer.communicator.stats().bits_per_value
    print(f"first loss {losses[0]:.3f}, last loss {losses[-1]:.3f}, bits per value {bits:.1f}")

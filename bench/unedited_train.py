"""An ordinary DDP script, for unedited_ddp.py. It prints the seconds of each step as JSON."""

import json
import sys
import time

import torch
import torch.distributed as dist

WIDTH, LAYERS, BATCH = 1024, 8, 16  # 32 MiB of float32 gradients

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

torch.manual_seed(dist.get_rank())
seconds = torch.zeros(int(sys.argv[1]))
for step in range(len(seconds)):
    dist.barrier()
    start = time.perf_counter()
    batch = torch.randn(BATCH, WIDTH)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    seconds[step] = time.perf_counter() - start

dist.all_reduce(seconds, dist.ReduceOp.MAX)  # a step takes as long as its slowest rank
if dist.get_rank() == 0:
    weights = sum(each.detach().double().sum().item() for each in model.parameters())
    print(json.dumps({"seconds": seconds.tolist(), "weights": weights}))
# Gloo's threads end only with the group's last reference. One that frees a tensor while Python
# exits aborts the process.
del model
dist.destroy_process_group()

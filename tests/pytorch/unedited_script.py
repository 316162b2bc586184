"""A script that knows nothing of lpcoll: unedited_script.py LAUNCH MODEL FOLDER

LAUNCH is torchrun, or the start method by which it makes two ranks itself.
"""

import copy
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def train(kind, folder):
    model = torch.nn.Linear(96, 96)
    if kind == "ddp" or (kind == "not on rank 0" and dist.get_rank() > 0):
        group = None if kind == "ddp" else dist.new_group([1, 2], use_local_synchronization=True)
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # None of these other processes may report: a fork, a fresh worker, and a plain child.
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    for method in ("fork", "spawn") if is_first and sys.argv[1] == "torchrun" else ("fork", "fork"):
        for x in DataLoader(torch.ones(8, 96), 4, num_workers=1, multiprocessing_context=method):
            model(x).square().mean().backward()
            optimizer.step()
    if is_first and sys.argv[1] == "torchrun":
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
    if is_first and kind == "ddp":
        saved = {"whole": model, "copy": copy.deepcopy(model), "state": model.state_dict()}
        torch.save(saved, f"{folder}/checkpoint.pt")


def rank_main(rank, size, kind, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    train(kind, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    launch, kind, folder = sys.argv[1:]
    if launch == "torchrun":
        dist.init_process_group("gloo")
        train(kind, folder)
        dist.barrier()
        dist.destroy_process_group()
    elif launch == "alone":
        train(kind, folder)
    else:
        size = 3 if kind == "not on rank 0" else 2
        arguments = (size, kind, folder)
        torch.multiprocessing.start_processes(rank_main, arguments, size, start_method=launch)

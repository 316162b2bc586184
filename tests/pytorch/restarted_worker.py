"""A worker for torchrun: restarted_worker.py FOLDER CRASH...

In its n-th life, the last rank crashes as the n-th CRASH says. After those, all ranks finish.
"""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import lpcoll
import lpcoll.torch
from lpcoll._bootstrap import rendezvous

TIMEOUT = 60
folder, crashes = Path(sys.argv[1]), sys.argv[2:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
life = len(list(folder.glob(f"life-*-{rank}")))
(folder / f"life-{life}-{rank}").touch()
crash = crashes[life] if life < len(crashes) else None
is_victim = rank == size - 1


def crash_once_rank_0_waits():
    waiting, await_answer = folder / f"waiting-{life}", rendezvous._StoreAllgather._await_answer
    rendezvous._StoreAllgather._await_answer = lambda *a: (waiting.touch(), await_answer(*a))
    if is_victim:
        while not waiting.exists():
            time.sleep(0.01)
        time.sleep(0.1)
        os._exit(1)


if crash == "before-set-up":
    crash_once_rank_0_waits()
comms = [lpcoll.Communicator(timeout=TIMEOUT)]
if crash == "before-the-backend":
    crash_once_rank_0_waits()
dist.init_process_group("lpcoll", timeout=timedelta(seconds=TIMEOUT))
if crash == "during-set-up" and is_victim:
    rendezvous._StoreAllgather._result = lambda *_: os._exit(1)
group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
comms.append(lpcoll.Communicator(timeout=TIMEOUT))

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
lpcoll.torch.compress(model)
model(torch.tensor([2.0 * rank])).backward()
results = [comm.allreduce(1) for comm in comms] + [model.module.weight.grad.item() + 1]
dist.barrier()

if crash and is_victim:
    if crash == "with-its-node":
        os.kill(os.getppid(), signal.SIGKILL)
    os._exit(1)
if crash == "with-its-node":
    dist.barrier()  # which fails: only that tells this agent
if crash:
    signal.pause()  # so that only the victim's agent counts a restart
print(f"finished {results} after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts", flush=True)
dist.destroy_process_group()

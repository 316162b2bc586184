"""Trace a DDP job that has a late rank and a slow link, and print the summary."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import scenario

HOSTS, LATE_RANK, SLOW_RANK = 4, 1, 3
STEPS, DELAY = 12, 0.15


def train() -> None:
    """Be a rank."""
    import torch
    import torch.distributed as dist

    import lpcoll.torch

    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=HOSTS)
    layers = [torch.nn.Linear(512, 512) for _ in range(6)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    lpcoll.torch.compress(model, codec="int8")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if rank == SLOW_RANK:
        scenario.shape_own_link(150)
    dist.barrier()
    for _ in range(STEPS):
        time.sleep(DELAY * (rank == LATE_RANK))
        optimizer.zero_grad()
        model(torch.randn(64, 512)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


def main() -> None:
    """Run the job, and explain its trace."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        train()
        return
    with tempfile.TemporaryDirectory() as folder:
        rank = ["env", f"LPCOLL_TRACE={folder}", sys.executable, __file__, "--serve"]
        subprocess.run(
            [*scenario.netlab(HOSTS, "1gbit"), *rank],
            env=os.environ | scenario.OPEN_MPI_ANYWHERE,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            check=True,
        )
        plot = ["--plot", flags.plot] if flags.plot else []
        command = [sys.executable, "-m", "lpcoll.trace", folder, *plot]
        summary = subprocess.check_output(command, text=True).split("\n\nWrote ")[0]
    print(f"```text\n{summary}\n```")


if __name__ == "__main__":
    main()

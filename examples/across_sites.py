"""Three sites train one model with SparseLoCo. One leaves, and another joins.

    python across_sites.py                             # all of that, on this host
    python across_sites.py --site 1 --at first:29400   # one of the three, on a host of its own
    python across_sites.py --join second:29500         # a later one, at any member's address

Give every site the same secret in LPCOLL_KEY.
"""

import argparse
import os
import secrets
import socket
import subprocess
import sys
import time
from functools import partial

import torch

import lpcoll.torch

SITES, STEPS_IN_A_ROUND = 3, 10


def train(flags: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)  # with equal first weights, none have to travel
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    held_out = torch.randn(256, 64)
    torch.seed()  # each site has its own data

    def loss_on(x: torch.Tensor) -> torch.Tensor:
        return (model(x) - x.sin()).square().mean()

    # Connect last: from here on, the others wait no longer than the timeout.
    options = {"timeout": 60, "ports": flags.port}
    if flags.join:
        comm = lpcoll.Communicator.join(flags.join, **options)
    else:
        comm = lpcoll.Communicator.from_address(flags.at, flags.site, SITES, **options)
    averager = lpcoll.torch.Averager(
        model.parameters(),
        codec="topk:density=0.0156:bits=2:decay=0.95",
        outer_optimizer=partial(torch.optim.SGD, lr=1.0),
        communicator=comm,
        elastic=True,
        fragments=2,
    )
    name = "newcomer" if flags.join else f"site {flags.site}"
    first_loss, members = loss_on(held_out).item(), 0

    while averager.rounds < flags.rounds:
        if averager.communicator.size != members:
            members = averager.communicator.size
            print(f"{name}: round {averager.rounds}, {members} members", flush=True)
        if averager.rounds == flags.leave_at:
            averager.close()
            print(f"{name}: left", flush=True)
            return
        averager.start()  # a fragment travels during these steps
        for _ in range(STEPS_IN_A_ROUND):
            optimizer.zero_grad()
            loss_on(torch.randn(64, 64)).backward()
            optimizer.step()
            time.sleep(flags.step_seconds)
        averager.finish()

    if averager.rounds == flags.rounds:  # or else the last round itself admitted this site
        averager.average()  # all sites end with the same weights
    averager.close()
    total = sum(p.double().sum().item() for p in model.parameters())
    losses = f"first loss {first_loss:.4f}, last loss {loss_on(held_out).item():.4f}"
    print(f"{name}: {losses}, sum of weights {total!r}", flush=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def play_all_sites() -> None:
    """Site 0 leaves after five rounds. A newcomer joins at site 1 as soon as it is ready."""
    os.environ.setdefault("LPCOLL_KEY", secrets.token_hex(32))
    at, port = f"127.0.0.1:{free_port()}", free_port()
    each = [
        f"--site 0 --at {at} --leave-at 5",
        f"--site 1 --at {at} --port {port}",
        f"--site 2 --at {at}",
        f"--join 127.0.0.1:{port}",
    ]
    sites = [subprocess.Popen([sys.executable, __file__, *flags.split()]) for flags in each]
    sys.exit(any([site.wait() for site in sites]))  # noqa: C419


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--site", type=int, choices=range(SITES), help="of the first three")
    parser.add_argument("--at", help="where those meet: the host of site 0, and a port")
    parser.add_argument("--port", type=int, help="on which this site listens, also for newcomers")
    parser.add_argument("--join", nargs="+", help="the host and --port of one or more members")
    parser.add_argument("--leave-at", type=int, help="the round before which this site leaves")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--step-seconds", type=float, default=0.01, help="as for a larger model")
    flags = parser.parse_args()
    if (flags.site is None) != (flags.at is None):
        parser.error("--site and --at go together")
    train(flags) if flags.join or flags.at else play_all_sites()

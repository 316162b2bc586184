"""An elastic averager's training while ranks are killed at random, and new ones join.

Each host runs one member at a time, and starts a newcomer once that is dead. Members log a SHA-256
of their weights and outer momentum after every round, and the verdict comes from those logs alone.
It exits with status 1 if they differ, or if the loss has stopped falling. Emulated hosts need root
and Open MPI; with `--rate loopback`, the hosts are processes on this one.
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import scenario
import torch

import lpcoll.torch
from lpcoll.bench._flags import launched_rank, word

STEPS = 5  # in a round
WINDOWS = 5  # of rounds, over which the loss is averaged
FORK = multiprocessing.get_context("fork")


class Store:
    """Files in a folder that all hosts see."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def set(self, key: str, value: bytes) -> None:
        """Write a value whole."""
        draft = self._folder / f"draft{os.getpid()}"
        draft.write_bytes(value)
        draft.replace(self._folder / key.replace("/", "-"))

    def get(self, key: str) -> bytes | None:
        """Return a value, or None."""
        path = self._folder / key.replace("/", "-")
        return path.read_bytes() if path.exists() else None


def plan_kills(flags: argparse.Namespace) -> dict[int, tuple[int, float]]:
    """Return, by round, the rank to kill and the fraction of a round after which."""
    rng, gap = random.Random(flags.seed), flags.rounds // flags.kills
    return {
        gap * kill + 1 + rng.randrange(gap // 2): (
            rng.randrange(flags.hosts - 1) if kill % 5 else 0,
            1.2 * rng.random(),
        )
        for kill in range(flags.kills)
    }


def connect(flags: argparse.Namespace, host: int, life: int) -> lpcoll.Communicator:
    """Found the job, or join it at the other hosts' addresses."""
    store = Store(flags.folder)
    options: dict[str, Any] = {"timeout": 60, "transport": "tcp", "key": store.get("key")}
    if life == 0:
        comm = lpcoll.Communicator.from_store(store, host, flags.hosts, **options)
    else:
        known = [store.get(f"address{other}") for other in range(flags.hosts) if other != host]
        comm = lpcoll.Communicator.join([each.decode() for each in known if each], **options)
    store.set(f"address{host}", comm.address.encode())
    return comm


def member(flags: argparse.Namespace, host: int, life: int, supervisor: Connection) -> None:
    """Learn a fixed random network's outputs, until the last round or a kill."""

    def network() -> torch.nn.Module:
        return torch.nn.Sequential(
            torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64)
        )

    def loss_on(x: torch.Tensor) -> torch.Tensor:
        return (model(x) - teacher(3 * x).detach()).square().mean()

    torch.manual_seed(flags.seed)
    teacher, held_out = network(), torch.randn(256, 64)
    torch.manual_seed(flags.seed + 1 + host + flags.hosts * life)  # its weights, and its data
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    averager = lpcoll.torch.Averager(
        model.parameters(),
        flags.codec,
        outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        communicator=connect(flags, host, life),
        elastic=True,
    )
    kills, seconds = plan_kills(flags), 0.0
    with (flags.folder / f"log{host}-{life}").open("w", buffering=1) as log:
        while True:
            state, comm = averager.state_dict(), averager.communicator
            momenta = (x["momentum_buffer"] for x in state["outer_optimizer"]["state"].values())
            tensors = itertools.chain(model.parameters(), state["weights"], momenta)
            digest = hashlib.sha256(b"".join(x.detach().numpy().tobytes() for x in tensors))
            entry = [averager.rounds, digest.hexdigest(), loss_on(held_out).item()]
            log.write(json.dumps([*entry, comm.rank, comm.size]) + "\n")
            if averager.rounds >= flags.rounds:
                break
            rank, fraction = kills.get(averager.rounds, (None, 0))
            began = time.perf_counter()
            if rank == comm.rank:
                supervisor.send((rank, fraction * seconds))
            for _ in range(STEPS):
                optimizer.zero_grad()
                loss_on(torch.randn(64, 64)).backward()
                optimizer.step()
            time.sleep(flags.pause)
            averager.average()
            seconds = time.perf_counter() - began
    averager.close()
    Store(flags.folder).set("done", b"1")


def supervise(flags: argparse.Namespace, host: int) -> None:
    """Kill this host's member when its time has come, and start the next."""
    store = Store(flags.folder)
    for life in itertools.count():
        reader, writer = FORK.Pipe(duplex=False)
        process = FORK.Process(target=member, args=(flags, host, life, writer))
        process.start()
        log = flags.folder / f"log{host}-{life}"
        while process.is_alive() and not reader.poll(0.05):
            if store.get("done") and not log.exists():  # too late to be admitted
                process.kill()
                return
        if not reader.poll():
            sys.exit(process.exitcode)
        rank, delay = reader.recv()
        time.sleep(delay)
        process.kill()
        process.join()
        store.set(f"kill{host}-{life}", str(rank).encode())


def run_hosts(flags: argparse.Namespace) -> bool:
    """Return whether every member that was not killed ended well."""
    Store(flags.folder).set("key", secrets.token_hex(32).encode())
    if flags.rate != "loopback":
        again = [sys.executable, *sys.argv, "--folder", str(flags.folder)]
        return subprocess.call([*scenario.netlab(flags.hosts, flags.rate), *again]) == 0
    hosts = [FORK.Process(target=supervise, args=(flags, host)) for host in range(flags.hosts)]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join()
    return not any(host.exitcode for host in hosts)


def judge(flags: argparse.Namespace) -> bool:
    """Print what the logs show, and return whether all is well."""
    rounds, logs = defaultdict(list), [*flags.folder.glob("log*")]
    for log in logs:
        for line in log.read_text().splitlines():
            number, digest, loss, _, size = json.loads(line)
            rounds[number].append((digest, loss, size))
    rows, losses, all_identical = [], [], 0
    edges = [1 + flags.rounds * window // WINDOWS for window in range(WINDOWS + 1)]
    for first, end in itertools.pairwise(edges):
        window = [rounds[number] for number in range(first, end)]
        # A round that only one member has logged would prove nothing.
        identical = sum(len(each) > 1 and len({e[0] for e in each}) == 1 for each in window)
        all_identical += identical
        losses.append(statistics.mean(each[0][1] for each in window))
        sizes = [entry[2] for each in window for entry in each]
        members = f"{min(sizes)} to {max(sizes)}"
        rows.append([f"{first} to {end - 1}", members, identical, f"{losses[-1]:.5f}"])
    killed = [int(path.read_text()) for path in flags.folder.glob("kill*")]
    where = f"emulated hosts at {scenario.link_in_words(flags.rate)}"
    note = (
        f"{flags.hosts} {'processes on loopback' if flags.rate == 'loopback' else where}, with a "
        f"key and `{flags.codec}`: {len(killed)} kills, {killed.count(0)} of them of rank 0, and "
        f"{len(logs) - flags.hosts} joins. All members held identical weights and momentum after "
        f"{all_identical} of {flags.rounds} rounds."
    )
    titles = ["Rounds", "Members", "Identical after", "Mean held-out loss"]
    print(scenario.markdown(titles, rows), note, scenario.measured_on([]), sep="\n\n")
    return all_identical == flags.rounds and all(a > b for a, b in itertools.pairwise(losses))


def main() -> None:
    """Be a host, or start the hosts and judge their logs."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", type=word, default="200mbit:10ms", help="or loopback")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--codec", default="adaptive:bits=4")
    parser.add_argument("--pause", type=float, default=0.05, help="seconds added to each round")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.hosts < 4 or not 1 <= flags.kills <= flags.rounds // 8:
        parser.error("give at least 4 hosts, a kill, and 8 rounds for each kill")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # its first use imports much, which newcomers then inherit
    if flags.folder:
        supervise(flags, launched_rank())
        return
    with tempfile.TemporaryDirectory() as folder:
        flags.folder = Path(folder)
        if not run_hosts(flags):
            sys.exit("a member failed")
        sys.exit(not judge(flags))


if __name__ == "__main__":
    main()

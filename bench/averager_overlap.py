"""The share of their time in which ranks compute, with rounds that block and rounds that overlap.

Started alone, it runs on emulated hosts, which need root and Open MPI; under torchrun, on that
job's ranks. A step is a wait of fixed length and a random update, as if an accelerator computed
it, so the ranks do not compete for cores. All time within the averager's methods counts as lost.
"""

import argparse
import os
import secrets
import time

import scenario
import torch_job

from lpcoll.bench._flags import word

TENSORS, FRAGMENTS = 16, 4
STEP_SECONDS = 0.1
TOPK = "topk:density=0.0156:bits=2:decay=0.95"


def measure(flags: argparse.Namespace, codec: str, fragments: int) -> tuple[float, float]:
    """Return this rank's share of time spent computing, and its bytes for all of the model.

    With no `fragments`, the rounds block.
    """
    from functools import partial

    import torch
    import torch.distributed as dist

    import lpcoll.torch

    weights = [torch.zeros(flags.values // TENSORS) for _ in range(TENSORS)]
    updates = [0.01 * torch.randn_like(tensor) for tensor in weights]
    store = dist.PrefixStore(f"{codec}{fragments}", dist.distributed_c10d._get_default_store())
    link = None if flags.rate == "none" or not flags.as_rank else flags.rate
    comm = lpcoll.Communicator.from_store(store, dist.get_rank(), dist.get_world_size(), link=link)
    averager = lpcoll.torch.Averager(
        weights,
        codec,
        outer_optimizer=partial(torch.optim.SGD, lr=0.7),
        communicator=comm,
        elastic=True,
        fragments=fragments or 1,
    )
    call, every = (
        (averager.start, flags.steps // fragments) if fragments else (averager.average, flags.steps)
    )
    for _ in range(fragments or 1):  # warm-up, which leaves a fragment in flight
        call()
    began = time.perf_counter()
    lost = 0.0
    for step in range(1, flags.passes * flags.steps + 1):
        step_began = time.perf_counter()
        weights[step % TENSORS] += updates[step % TENSORS]
        time.sleep(max(0, step_began + STEP_SECONDS - time.perf_counter()))
        if step % every == 0:
            before = time.perf_counter()
            call()
            lost += time.perf_counter() - before
    share = 1 - lost / (time.perf_counter() - began)
    averager.close()
    return share, averager.stats().bytes_sent * (fragments or 1)


def run_rank(flags: argparse.Namespace) -> None:
    """Measure each case, and print the table on rank 0."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    where = torch_job.init_process_group(flags, "gloo")
    key = [secrets.token_hex(32)]
    dist.broadcast_object_list(key)
    os.environ.setdefault("LPCOLL_KEY", key[0])
    rows = []
    for codec in "adaptive:bits=4", TOPK:
        for fragments in 0, FRAGMENTS:
            share, sent = measure(flags, codec, fragments)
            least = torch.tensor(share)
            dist.all_reduce(least, dist.ReduceOp.MIN)
            method = f"`start()`, {fragments} fragments" if fragments else "`average()`"
            rows.append([f"`{codec}`", method, f"{sent / 1e6:.2f}", f"{least:.1%}"])
    if dist.get_rank() == 0:
        titles = ["Codec", "Rounds", "Sent by a rank (MB)", "Computing, on the worst rank"]
        note = (
            f"{where}, elastic and with a key. Each of {flags.values / 1e6:.1f} million parameters "
            f"is averaged every {flags.steps * STEP_SECONDS:g} s, {flags.passes} times. Steps are "
            "timed waits, as for an accelerator."
        )
        print(scenario.markdown(titles, rows, labels=2), note, scenario.measured_on([]), sep="\n\n")


def main() -> None:
    """Be a rank, or start the ranks."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--rate", type=word, default="50mbit:100ms", help="to emulate")
    parser.add_argument("--values", type=int, default=8 << 20, help="of the model")
    parser.add_argument("--steps", type=int, default=80, help="in which all of it is averaged once")
    parser.add_argument("--passes", type=int, default=3, help="how often")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.steps < FRAGMENTS or flags.values < TENSORS or flags.passes < 1:
        parser.error(f"give at least {FRAGMENTS} steps, {TENSORS} values and one pass")
    torch_job.run(flags, run_rank)


if __name__ == "__main__":
    main()

"""WeightSync beside Gloo's broadcast, after real AdamW steps of a language model.

Rank 0 trains in float32, and the others hold bfloat16. It needs PyTorch and transformers, and
downloads the model. Started alone, it runs on emulated hosts, which need root and Open MPI; under
torchrun, on that job's ranks. Gloo gets the weights rounded and in one buffer, outside its time,
and what it delivers is the reference for each worker's bits.
"""

import argparse
import ctypes
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import scenario
import torch_job

from lpcoll.bench._flags import Parser, UsageError, whole_number, word
from lpcoll.bench._timing import quartiles

TOKENS = 16  # of a step's one passage
GLOO_RUNS = 4
PAUSE_EVERY = 10  # steps, at which the workers fetch, and then apply one at a time
MB = 1e6

Samples = dict[str, list[float]]


def resident(field: str) -> int:
    """Return this process's VmRSS or VmHWM, in bytes."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def reset_peak() -> int:
    """Give freed memory back, so that its reuse counts too. Return the resident bytes."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def make_step(model: Any, flags: argparse.Namespace) -> Callable[[], None]:
    """Return one step on a passage of the language reference that ships with Python."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.folder)
    text = " ".join(" ".join(topics.values()).split())
    passages = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, TOKENS, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr, fused=True)
    torch.manual_seed(0)

    def step() -> None:
        tokens = passages[torch.randint(len(passages), (1,))]
        optimizer.zero_grad(set_to_none=False)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Return what a collective call does, and the seconds of its slowest rank."""
    results = []
    ((seconds,),) = torch_job.take_turns([lambda: results.append(call())], 0, 1)
    return results[0], seconds


def compare_with_gloo(model: Any) -> float:
    """Return the seconds of Gloo's broadcast. Exit if this rank holds other bits."""
    import torch
    import torch.distributed as dist

    mine = torch.cat([x.detach().bfloat16().flatten() for x in model.parameters()])
    roots = mine if dist.get_rank() == 0 else torch.zeros_like(mine)
    _, seconds = timed(lambda: dist.broadcast(roots, 0))
    if not torch.equal(mine.view(torch.int16), roots.view(torch.int16)):
        sys.exit(f"rank {dist.get_rank()} does not have the trainer's bits")
    return seconds


def pause(sync: Any, *, verify: bool) -> float:
    """Return the seconds of this rank's `apply`, during which the others wait."""
    import torch.distributed as dist

    if dist.get_rank() == 0:
        sync.broadcast()
    else:
        sync.fetch()
        while not sync.ready():
            time.sleep(0.01)
    seconds = 0.0
    for worker in range(1, dist.get_world_size()):
        dist.barrier()
        if worker == dist.get_rank():
            start = time.perf_counter()
            sync.apply(verify=verify)
            seconds = time.perf_counter() - start
    dist.barrier()
    return seconds


def measure(model: Any, flags: argparse.Namespace) -> Samples:
    """Train, and return this rank's measurements."""
    import torch.distributed as dist

    import lpcoll.torch

    step = make_step(model, flags) if dist.get_rank() == 0 else lambda: None
    store = dist.distributed_c10d._get_default_store()
    comm = lpcoll.Communicator.from_store(store, dist.get_rank(), dist.get_world_size())
    sync = lpcoll.torch.WeightSync(model, comm)
    samples: Samples = defaultdict(list)

    def broadcast(case: str) -> None:
        before = reset_peak()
        result, seconds = timed(sync.broadcast)
        samples[f"{case} memory"].append(resident("VmHWM") - before)
        samples[f"{case} bytes"].append(result.bytes_sent)
        samples[case].append(seconds)

    at_first = reset_peak()
    broadcast("full")
    compared = {flags.steps * (run + 1) // GLOO_RUNS for run in range(GLOO_RUNS)}
    for number in range(1, flags.steps + 1):
        step()
        if number % PAUSE_EVERY in (2, 3):
            verify = number % PAUSE_EVERY == 2
            samples["pause" if verify else "unverified pause"].append(pause(sync, verify=verify))
        else:
            broadcast("difference")
        if number in compared:
            samples["gloo"].append(compare_with_gloo(model))
    samples["kept"].append(reset_peak() - at_first)
    return samples


def report(everyones: list[Samples], values: int, steps: int) -> str:
    """Return the table, and the sentences on memory, pauses and bits."""
    root, *workers = everyones

    def of_workers(key: str) -> list[float]:
        return [max(each) for each in zip(*(worker[key] for worker in workers), strict=True)]

    def row(name: str, case: str, size: float, memory: str) -> list[str]:
        q1, median, q3 = quartiles(root[case])
        times = f"{median * 1e3:.0f}", f"{q1 * 1e3:.0f} to {q3 * 1e3:.0f}"
        return [
            name,
            *times,
            f"{quartiles(root['gloo'])[1] / median:.1f}",
            f"{size / MB:.2f}",
            memory,
        ]

    rows = [row("Gloo's broadcast", "gloo", 2 * values, "")]
    for name, case in ("a difference", "difference"), ("a full copy", "full"):
        size, memory = map(statistics.median, (root[f"{case} bytes"], of_workers(f"{case} memory")))
        rows.append(row(f"`WeightSync`, {name}", case, size, f"{memory / MB:.2f}"))
    titles = ["Method", "Time (ms)", "Quartiles (ms)", "Speed vs Gloo", "Size (MB)"]
    table = scenario.markdown([*titles, "A worker's extra memory (MB)"], rows)
    sizes = root["difference bytes"]
    beyond = max(
        peak - size for peak, size in zip(of_workers("difference memory"), sizes, strict=True)
    )
    pauses = [statistics.median(of_workers(key)) * 1e3 for key in ("pause", "unverified pause")]
    return (
        f"{table}\n\nAfter {steps} steps, every worker had the trainer's bits. The differences had "
        f"{min(sizes) / MB:.2f} to {max(sizes) / MB:.2f} MB. A worker's peak of resident memory "
        f"exceeded one by at most {beyond / MB:.2f} MB, and over the whole run it grew by "
        f"{of_workers('kept')[0] / MB:.0f} MB, links and code included. After a `fetch`, `apply` "
        f"took {pauses[0]:.0f} ms, or {pauses[1]:.0f} ms with `verify=False`."
    )


def run_rank(flags: argparse.Namespace) -> None:
    """Be the trainer or a worker. The trainer prints."""
    import torch
    import torch.distributed as dist
    import transformers

    setting = torch_job.init_process_group(flags, "gloo")
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.folder, dtype=torch.float32)
    if dist.get_rank():  # a new worker, which needs a full copy first
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter, dtype=torch.bfloat16)
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, measure(model, flags))
    if dist.get_rank() == 0:
        values = model.num_parameters()
        summary = (
            f"{flags.model}, {values / 1e6:.0f} million parameters, at a rate of {flags.lr:g} on "
            f"{TOKENS} tokens a step. {setting}, of which one trains; medians. "
            f"{scenario.measured_on([f'torch {version(torch.__name__)}'])}"
        )
        print(report(everyones, values, flags.steps), summary, sep="\n\n")
    dist.destroy_process_group()


def main() -> None:
    """Read the flags, and run."""
    parser = Parser("python bench/sync_step.py", __doc__)
    add = parser.add_argument
    add("--hosts", type=whole_number(2), default=4)
    add("--rate", type=word, default="1gbit", help="as tc spells it (%(default)s)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(%(default)s)")
    add("--lr", type=float, default=1e-6, help="AdamW's rate (%(default)s)")
    add("--steps", type=whole_number(4), default=100)
    add("--folder", help=argparse.SUPPRESS)
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    try:
        flags = parser.parse_args()
    except UsageError as error:
        parser.exit(2, f"{error}\n")
    if not flags.folder:  # the emulated hosts cannot reach the hub
        flags.folder = download(flags.model)
        sys.argv += ["--folder", flags.folder]
    torch_job.run(flags, run_rank)


def download(model: str) -> str:
    """Return the folder of a model, which may be one already."""
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "tokenizer*", "merges.txt", "vocab.json", "model*.safetensors*"]
    return model if Path(model).is_dir() else str(snapshot_download(model, allow_patterns=patterns))


if __name__ == "__main__":
    main()

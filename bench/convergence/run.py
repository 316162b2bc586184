"""Trains each task with each way of averaging gradients, and records how the runs end.

    python bench/convergence/run.py results.jsonl

A result is appended after every run, and runs that the file already holds are skipped. Several
processes may share the file, if each has its own --tasks or --seeds.
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import emulated
import torch
import under_ddp
from tasks import TASKS

# Rows of a task, its seeds and its settings. From scratch, seeds 0 to 2 served to tune auto.
PLAN = (
    (
        "scratch",
        (3, 4, 5),
        (
            *("exact", "auto", "int12", "adaptive:bits=8", "int8"),
            *("adaptive:bits=4", "adaptive:bits=3", "adaptive:bits=2", "adaptive:tol=0.3"),
            *("int4", "nvfp4", "mxfp4", "e4m3:scale=aps", "e4m3:scale=none"),
            "adaptive:bits=2" + emulated.FEEDBACK,
            *(f"exact, {share} of the batch" for share in ("7/8", "3/4", "1/2")),
        ),
    ),
    ("scratch", (3,), [s + under_ddp.SUFFIX for s in ("auto", "PyTorch bf16", "PyTorch PowerSGD")]),
    (
        "fine-tuning",
        (0, 1),
        (
            *("exact", "auto", "int12", "adaptive:bits=4", "adaptive:bits=2", "nvfp4"),
            "exact, 1/2 of the batch",
        ),
    ),
    ("large-batch", (0,), ("exact", "auto", "adaptive:bits=4")),
    ("many-ranks", (0,), ("exact", "auto", "adaptive:bits=4")),
)


def chosen_runs(arguments: argparse.Namespace) -> Iterator[tuple[str, str, int]]:
    for task, seeds, settings in PLAN:
        if task in arguments.tasks:
            for seed in arguments.seeds or seeds:
                yield from ((task, setting, seed) for setting in arguments.settings or settings)


def processor_seconds() -> float:
    return sum(os.times()[:4])  # with that of child processes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("results", type=Path, help="a file of JSON lines, created or continued")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--settings", nargs="+", help="codecs, or other settings in the forms that PLAN has")
    add("--seeds", nargs="+", type=int, help="instead of those in PLAN")
    add("--steps", type=int, help="instead of the task's own; use another file")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    arguments.results.touch()
    for name, setting, seed in chosen_runs(arguments):
        done = map(json.loads, arguments.results.read_text().splitlines())
        if any((r["task"], r["setting"], r["seed"]) == (name, setting, seed) for r in done):
            continue
        start, task = processor_seconds(), TASKS[name]()
        steps = arguments.steps or task.steps
        if setting.endswith(under_ddp.SUFFIX):
            result = under_ddp.train(name, steps, setting, seed)
        else:
            result = emulated.train(replace(task, steps=steps), setting, seed)
        result["seconds"] = round(processor_seconds() - start, 1)
        print(f"{name}, {setting}, seed {seed}: loss {result['loss']:.4f}", flush=True)
        with arguments.results.open("a") as file:
            file.write(json.dumps({"task": name, "setting": setting, "seed": seed} | result) + "\n")


if __name__ == "__main__":
    main()

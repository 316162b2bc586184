"""Tunes dense DiLoCo and SparseLoCo on the study's transformer, and compares both with DDP.

    python bench/convergence/local_steps.py results.jsonl

A result is appended after every run, and runs that the file already holds are skipped. So with
local_steps.jsonl it only prints the tables. It fails if SparseLoCo misses a target.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import report
import torch
from averaged import Outer, train
from tasks import scratch

DENSE, SPARSE = "exact", "topk:density=0.0156:bits=2:decay=0.95"
TUNING_SEED, SEEDS = 0, (3, 4, 5)
# Outer rates and momenta, by interval and codec. They were added by hand, around the best.
CANDIDATES = {
    5: {
        DENSE: (
            *((1, 0), (2, 0), (0.7, 0.5), (0.85, 0.5), (1, 0.5), (2, 0.5)),
            *((0.4, 0.75), (1, 0.75), (0.2, 0.9)),
        ),
        SPARSE: ((2, 0), (3, 0), (4, 0), (5, 0), (7, 0), (2.5, 0.5)),
    },
    15: {
        DENSE: ((0.85, 0.5), (1, 0.5), (1.5, 0.5), (0.7, 0.9)),
        SPARSE: ((1, 0), (1.5, 0), (3, 0), (4.5, 0), (6, 0)),
    },
}
TARGET_INTERVAL = 5
TOLERANCE = 0.02  # of dense DiLoCo's loss
MOST_BITS = 0.18

Run = dict[str, Any]


class Study:
    """Runs, which are made when they are first asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()
        self.runs: list[Run] = [*map(json.loads, path.read_text().splitlines())]

    def run(self, outer: Outer, seed: int) -> Run:
        key = outer._asdict() | {"seed": seed}
        for run in self.runs:
            if key.items() <= run.items():
                return run
        start = time.process_time()
        run = key | train(scratch(), outer, seed)
        run["seconds"] = round(time.process_time() - start, 1)
        print(f"{outer}, seed {seed}: loss {run['loss']:.4f}", file=sys.stderr)
        with self._path.open("a") as file:
            file.write(json.dumps(run) + "\n")
        self.runs.append(run)
        return run

    def tuning(self, interval: int, codec: str) -> dict[Outer, float]:
        """Return each candidate's loss."""
        outers = (Outer(codec, interval, *each) for each in CANDIDATES[interval][codec])
        return {outer: self.run(outer, TUNING_SEED)["loss"] for outer in outers}

    def tuned(self, interval: int, codec: str) -> list[Run]:
        """Return the best candidate's runs, on seeds that had no part in choosing it."""
        losses = self.tuning(interval, codec)
        return [self.run(min(losses, key=losses.__getitem__), seed) for seed in SEEDS]


def changes(runs: list[Run], baselines: list[Run]) -> list[float]:
    return [run["loss"] / base["loss"] - 1 for run, base in zip(runs, baselines, strict=True)]


def name_of(codec: str) -> str:
    return "DiLoCo" if codec == DENSE else "SparseLoCo"


def result_rows(study: Study) -> Iterator[list[str]]:
    exact = report.read(Path(__file__).with_name("results.jsonl"))["scratch"]["exact"]
    ddp = [run for run in exact if run["seed"] in SEEDS]
    yield ["DDP", "1", "", "32", "", f"{report.average(ddp, 'loss'):.4f}", "", "", ""]
    for interval in CANDIDATES:
        dense = study.tuned(interval, DENSE)
        for codec in (DENSE, SPARSE):
            runs = study.tuned(interval, codec)
            by_seed = changes(runs, dense)
            against = [f"{mean(by_seed):+.2%}", ", ".join(f"{100 * c:+.2f}" for c in by_seed)]
            yield [
                *(name_of(codec), str(interval), f"{runs[0]['rate']:g}, {runs[0]['momentum']:g}"),
                *(f"{report.average(runs, key):.3g}" for key in ("bits", "sent_bits")),
                f"{report.average(runs, 'loss'):.4f}",
                f"{mean(changes(runs, ddp)):+.1%}",
                *(["", ""] if codec == DENSE else against),
            ]


def tuning_rows(study: Study) -> Iterator[list[str]]:
    for interval, codecs in CANDIDATES.items():
        for codec in codecs:
            losses = study.tuning(interval, codec).items()
            cells = (f"{outer.rate:g}, {outer.momentum:g}: {loss:.3f}" for outer, loss in losses)
            yield [name_of(codec), str(interval), "; ".join(cells)]


def missed_targets(study: Study) -> Iterator[str]:
    dense, sparse = (study.tuned(TARGET_INTERVAL, codec) for codec in (DENSE, SPARSE))
    if not (change := mean(changes(sparse, dense))) <= TOLERANCE:
        yield f"SparseLoCo's loss is {change:.2%} above DiLoCo's"
    if not (bits := report.average(sparse, "bits")) <= MOST_BITS:
        yield f"SparseLoCo takes {bits:.3f} bits a parameter"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="a file of JSON lines, created or continued")
    study = Study(parser.parse_args().results)
    torch.set_num_threads(1)
    report.print_table(
        "With tuned outer steps",
        "| Method | Steps a round | Outer rate, momentum | Bits | Bits sent | Loss | Against DDP "
        "| Against DiLoCo | By seed, % |",
        "|---|--:|---|--:|--:|--:|--:|--:|---|",
        [*result_rows(study)],
    )
    report.print_table(
        f"The tuning, on seed {TUNING_SEED}",
        "| Method | Steps a round | Outer rate, momentum: loss |",
        "|---|--:|---|",
        tuning_rows(study),
    )
    minutes = sum(run["seconds"] for run in study.runs) / 60
    print(f"These {len(study.runs)} runs took {minutes:.0f} minutes of processor time.")
    if missed := [*missed_targets(study)]:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()

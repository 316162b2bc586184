"""What the check runs, and the ratios that it takes from each stage's results."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import ROOT, packages
from .machine import Machine, Need
from .schedule import Figure, Stage, StageError

KERNEL_GOALS = {"int8": 0.70, "adaptive:bits=8": 0.40}  # of a copy within the device
ALLREDUCE_GOAL = 0.50  # of a pinned copy
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")

_CODECS = ",".join(KERNEL_GOALS)
_ONE_HOST = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Plan:
    """Stages that run `python`, write into `folder`, and time arrays of `size` bytes."""

    machine: Machine
    python: Path
    folder: Path
    wheels: Path
    size: int

    def stages(self) -> list[Stage]:
        """Return them in order. Their shares are seconds, if the whole takes the default time."""
        nccl_ranks = min(len(self.machine.gpus), 2)  # NCCL refuses two ranks on one GPU
        return [
            self._build(),
            self._tests(),
            *map(self._sanitizer, SANITIZER_TOOLS),
            self._kernels(),
            self._allreduce(),
            self._against_nccl(nccl_ranks),
            self._ddp("gloo", 2),
            self._ddp("nccl", nccl_ranks),
        ]

    def _build(self) -> Stage:
        offline = ["--no-index", "--no-build-isolation", "--no-deps", "--verbose"]
        settings = [f"build-dir={self.folder / 'cmake'}", "cmake.define.LPCOLL_CUDA=ON"]
        install = [*packages.pip_install(self.python), *offline]
        commands = [
            *packages.install_commands(self.python, self.wheels),
            [*install, *(f"--config-settings={setting}" for setting in settings), str(ROOT)],
            self._module("lpcoll.info"),
        ]
        needs = Need.GPU, Need.NVCC, Need.COMPILER, Need.HEADERS, Need.PACKAGES
        variables = {"CMAKE_BUILD_PARALLEL_LEVEL": str(_cores())}
        return Stage("build", 130, commands, needs, variables, essential=True)

    def _tests(self) -> Stage:
        def read(output: str) -> list[Figure]:
            if not re.search(r"PASSED \S+\[\S*\b(cupy|torch|cuda)\b", output):
                raise StageError("every test of CuPy and of PyTorch for CUDA was skipped")
            return []

        workers = min(max(_cores() // 4, 1), 4)  # a test has up to four ranks
        plugins = "-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"
        limits = f"--numprocesses={workers}", "--timeout=90"
        chosen = "tests/cuda", "-m", "real_gpu and not mpirun"
        command = self._module("pytest", *plugins, *limits, "-v", "--tb=short", *chosen)
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return Stage("tests", 140, [command], variables=variables, read=read)

    def _sanitizer(self, tool: str) -> Stage:
        # lpcoll checks the driver's answers itself, and expects some calls to fail.
        quiet = ["--report-api-errors=no"] if tool == "memcheck" else []
        options = f"--tool={tool}", "--error-exitcode=1", *quiet
        command = self.machine.sanitizer, *options, *self._module(f"{__package__}.sanitized")
        return Stage(tool, 30 if tool == "racecheck" else 12, [command], [Need.SANITIZER])

    def _kernels(self) -> Stage:
        results = self.folder / "kernels.json"

        def read(output: str) -> list[Figure]:
            return [
                Figure(
                    f"{row['codec']}, the kernel's {row['kernel']} against a copy in the device",
                    row["of_copy"],
                    KERNEL_GOALS[row["codec"]],
                )
                for row in _rows(results)
                if row["kernel"] != "copy"
            ]

        flags = f"--codec={_CODECS}", f"--size={self.size}", f"--json={results}"
        return Stage("kernels", 12, [self._module("lpcoll.bench", "kernels", *flags)], read=read)

    def _allreduce(self) -> Stage:
        results = self.folder / "allreduce.json"
        sharing = 2 if len(self.machine.gpus) == 1 else 1  # the ranks that use one PCIe link

        def read(output: str) -> list[Figure]:
            pinned = min(json.loads(output).values())
            return [
                Figure(
                    f"{row['codec']}, an all-reduce's compressed bytes against a pinned copy"
                    + " (both ranks', which share the GPU)" * (sharing > 1),
                    sharing * row["bytes_sent"] / row["seconds"] / pinned,
                    ALLREDUCE_GOAL,
                )
                for row in _rows(results)
            ]

        commands = [
            self._benchmark(2, self.size, results, "--algorithm=direct"),
            self._module(f"{__package__}.driver", f"--pinned-copy={self.size // 4}"),
        ]
        return Stage("allreduce", 34, commands, [Need.TORCH], _ONE_HOST, read)

    def _against_nccl(self, ranks: int) -> Stage:
        results = self.folder / "nccl.json"
        command = self._benchmark(ranks, self.size // 4, results, "--compare=nccl,nccl-bf16")
        return Stage("nccl", 22, [command], [Need.TORCH_FOR_CUDA], _ONE_HOST)

    def _ddp(self, backend: str, ranks: int) -> Stage:
        results = self.folder / f"ddp-{backend}.json"

        def read(output: str) -> list[Figure]:
            plain, *others = _rows(results)
            return [
                Figure(
                    f"{row['codec']} over {row['transport']}, the time of a DDP step against one "
                    f"with no hook ({backend}, a group of {ranks})",
                    row["seconds"] / plain["seconds"],
                )
                for row in others
                if row["transport"]
            ]

        flags = "--device=cuda", f"--backend={backend}", "--transport=shm", f"--codecs={_CODECS}"
        command = [
            *self._torchrun(ranks),
            "bench/ddp_step.py",
            *flags,
            "--steps=7",
            f"--json={results}",
        ]
        return Stage(f"ddp-{backend}", 24, [command], [Need.TORCH_FOR_CUDA], _ONE_HOST, read)

    def _benchmark(self, ranks: int, size: int, results: Path, *more: str) -> list[str]:
        sizes = f"--minbytes={size}", f"--maxbytes={size}", "--iters=3", "--warmup-iters=1"
        flags = "--device=cuda", f"--codec={_CODECS}", *sizes, f"--json={results}", *more
        return [*self._torchrun(ranks), "-m", "lpcoll.bench", *flags]

    def _torchrun(self, ranks: int) -> list[str]:
        # Not --standalone, which needs the host's name to resolve.
        loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return self._module("torch.distributed.run", f"--nproc-per-node={ranks}", *loopback)

    def _module(self, *arguments: str) -> list[str]:
        return [str(self.python), "-u", "-m", *arguments]


def _rows(path: Path) -> Sequence[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads(path.read_text())["rows"]
    return rows


def _cores() -> int:
    return len(os.sched_getaffinity(0))

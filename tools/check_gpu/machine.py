"""What this machine has, for the report, and what it lacks."""

import enum
import json
import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from . import packages, process

_PROBE_SECONDS = 30
_IMPORT_SECONDS = 90  # for PyTorch's first, from a slow disk
_TORCH_PROBE = """
import torch
assert torch.cuda.is_available(), f"torch {torch.__version__} cannot use the GPU"
print(f"for CUDA {torch.version.cuda}, NCCL", ".".join(map(str, torch.cuda.nccl.version())))
"""


class Need(enum.Enum):
    """What a stage cannot run without."""

    GPU = "a GPU"
    NVCC = "nvcc"
    COMPILER = "a C compiler"
    HEADERS = "Python's headers"
    PACKAGES = "Python packages"
    SANITIZER = "compute-sanitizer"
    TORCH = "PyTorch"
    TORCH_FOR_CUDA = "PyTorch for CUDA"


@dataclass
class Machine:
    """`missing` says, for each need that is not met, why and what to do."""

    gpus: list[str] = field(default_factory=list)
    sanitizer: str = "compute-sanitizer"
    facts: dict[str, str] = field(default_factory=dict)
    missing: dict[Need, str] = field(default_factory=dict)


def inspect(wheels: Path) -> Machine:
    """Look at this machine, in a few seconds. Probes are processes, because a driver may hang."""
    machine = Machine()
    machine.facts["lpcoll"] = _ask("git", "describe", "--always", "--dirty") or "not a git checkout"
    machine.facts["Host"] = f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores"
    _find_gpus(machine)
    _find_tools(machine)
    _find_packages(machine, wheels)
    return machine


def _find_gpus(machine: Machine) -> None:
    status, output = process.run([sys.executable, "-m", f"{__package__}.driver"], _PROBE_SECONDS)
    if status == 0:
        found = json.loads(_last_line(output))
        machine.gpus = found["gpus"]
        # Ranks cannot share a GPU whose compute mode is exclusive.
        release = _ask(
            "nvidia-smi", "--query-gpu=driver_version,compute_mode", "--format=csv,noheader"
        )
        machine.facts["GPUs"] = "; ".join(machine.gpus)
        machine.facts["Driver"] = f"{release or 'unknown release'}, for CUDA {found['cuda']}"
    if not machine.gpus:
        reason = {0: "it lists none", None: "it hangs"}.get(status) or _last_line(output)
        machine.missing[Need.GPU] = (
            f"NVIDIA's driver gives no GPU ({reason}). `make test-cuda` checks what can be checked "
            "without one"
        )


def _find_tools(machine: Machine) -> None:
    # In the order of the build's own search.
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    path = os.pathsep.join(
        [*(f"{home}/bin" for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
    )
    for need in (Need.NVCC, Need.SANITIZER):
        if tool := shutil.which(need.value, path=path):
            lines = process.run([tool, "--version"], _PROBE_SECONDS).output.splitlines()
            release = next((line for line in lines if "release" in line), "unknown release")
            machine.facts[need.value] = f"{tool}: {release}"
            if need is Need.SANITIZER:
                machine.sanitizer = tool
        else:
            machine.missing[need] = (
                "it is part of the CUDA toolkit; set CUDA_HOME, or add it to PATH"
            )

    compiler = os.environ.get("CC", "").split() or ["cc"]
    status, output = process.run([*compiler, "--version"], _PROBE_SECONDS)
    if status == 0:
        machine.facts["C compiler"] = output.partition("\n")[0]
    else:
        machine.missing[Need.COMPILER] = f"{compiler[0]} does not run; install gcc, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        machine.missing[Need.HEADERS] = "install them; on Debian and Ubuntu, python3-dev"


def _find_packages(machine: Machine, wheels: Path) -> None:
    machine.facts["Python"] = f"{sys.executable}: {platform.python_version()}"
    names = [*map(packages.name_of, packages.REQUIREMENTS)]
    machine.facts["Packages"] = ", ".join(_installed(names)) or "none that the check uses"
    cupy = _installed(["cupy", "cupy-cuda12x", "cupy-cuda13x"])
    machine.facts["CuPy"] = ", ".join(cupy) or "not installed, so its tests are skipped"
    if advice := packages.advice(wheels):
        machine.missing[Need.PACKAGES] = advice

    if not (torch := packages.version_of("torch")):
        advice = f"{sys.executable} has none; set PYTHON to one that has it"
        machine.missing[Need.TORCH] = machine.missing[Need.TORCH_FOR_CUDA] = advice
        return
    machine.facts["PyTorch"] = torch
    if machine.gpus:
        status, output = process.run([sys.executable, "-c", _TORCH_PROBE], _IMPORT_SECONDS)
        if status == 0:
            machine.facts["PyTorch"] += f", {_last_line(output)}"
        else:
            reason = "its import hangs" if status is None else _last_line(output)
            machine.missing[Need.TORCH_FOR_CUDA] = reason.removeprefix("AssertionError: ")


def _installed(names: list[str]) -> list[str]:
    return [f"{name} {version}" for name in names if (version := packages.version_of(name))]


def _ask(*command: str) -> str | None:
    status, output = process.run(command, _PROBE_SECONDS)
    return _last_line(output) if status == 0 else None


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]

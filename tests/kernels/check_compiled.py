"""Check what nvcc made of the CUDA kernels: `check_compiled.py FOLDER`, the build's `cuda`."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

KERNELS = ["lp_run_jobs", "lp_copy_strided"]
ARCHITECTURES = ["sm_80", "sm_90", "sm_100", "sm_120"]

# The assembler may fuse an addition and a multiplication unless they name their rounding.
INEXACT = re.compile(
    r"\b(?:fma\.\S+|mad\.\S*f\d\d|(?:add|sub|mul)\.f\d\d|\w+\S*\.(?:ftz|approx|full)\b\S*)"
)
FUSED_EVERYWHERE = re.compile(r"fma\.rn\.f32 .*// on purpose")  # fused_multiply_add in lanes.h


def faults_in_report(report: str, architectures: list[str]) -> Iterator[str]:
    for kernel in KERNELS:
        for architecture in architectures:
            if f"entry function '{kernel}' for '{architecture}'" not in report:
                yield f"{kernel} was not compiled for {architecture}"
    functions = re.findall(r"Function properties for (\S+)\s+(.*)", report)
    if len(functions) < len(KERNELS) * len(architectures):
        yield "the assembler did not report on every function"
    for name, usage in functions:
        if usage != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads":
            yield f"{name} uses local memory: {usage}"
    yield from (line for line in report.splitlines() if "warning" in line)


def faults_in_ptx(ptx: str) -> Iterator[str]:
    if "mul.rn.f32" not in ptx:
        yield "the PTX has no arithmetic to check"
    for instruction in sorted(set(INEXACT.findall(FUSED_EVERYWHERE.sub("", ptx)))):
        yield f"{instruction} need not round as a processor does"


def faults_in_portable_ptx(nvcc: str, path: Path) -> Iterator[str]:
    """The assembler refuses whatever is newer than the version that PTX claims."""
    if "\n.version 7.0\n" not in path.read_text():
        yield "the PTX for older drivers does not claim version 7.0"
    command = [nvcc, "--cubin", "-arch=sm_80", "-o", path.with_suffix(".cubin"), path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        yield f"older drivers cannot assemble their PTX:\n{done.stderr}"


def nvcc_of(build: Path) -> str:
    cache = (build / "CMakeCache.txt").read_text()
    return re.findall(r"^LPCOLL_NVCC:\w+=(.*)", cache, re.MULTILINE)[0]


def main(folder: Path) -> None:
    log = folder / "kernels.fatbin.log"
    if not log.exists():
        sys.exit("the kernels were not compiled: install nvcc, and leave LPCOLL_CUDA unset")
    if (folder / "kernels.fatbin").stat().st_size == 0:
        sys.exit(f"nvcc failed:\n{log.read_text()}")
    nvcc = nvcc_of(folder.parent)
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    architectures = [name for name in ARCHITECTURES if name in known]
    faults = [
        *faults_in_report(log.read_text(), architectures),
        *faults_in_ptx((folder / "kernels.ptx").read_text()),
        *faults_in_portable_ptx(nvcc, folder / "portable.ptx"),
    ]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(KERNELS)} kernels for {', '.join(architectures)}: no spills, IEEE arithmetic")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

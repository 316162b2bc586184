"""Check what nvcc made of the CUDA kernels: `check_compiled.py FOLDER`, the build's `cuda`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

KERNELS = ["lp_run_jobs", "lp_copy_strided"]
ARCHITECTURES = ["sm_80", "sm_90"]

# The assembler may fuse an addition and a multiplication unless they name their rounding.
INEXACT = re.compile(
    r"\b(?:fma\.\S+|mad\.\S*f\d\d|(?:add|sub|mul)\.f\d\d|\w+\S*\.(?:ftz|approx|full)\b\S*)"
)


def faults_in_report(report: str) -> Iterator[str]:
    for kernel in KERNELS:
        for architecture in ARCHITECTURES:
            if f"entry function '{kernel}' for '{architecture}'" not in report:
                yield f"{kernel} was not compiled for {architecture}"
    functions = re.findall(r"Function properties for (\S+)\s+(.*)", report)
    if len(functions) < len(KERNELS) * len(ARCHITECTURES):
        yield "the assembler did not report on every function"
    for name, usage in functions:
        if usage != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads":
            yield f"{name} uses local memory: {usage}"
    yield from (line for line in report.splitlines() if "warning" in line)


def faults_in_ptx(ptx: str) -> Iterator[str]:
    if "mul.rn.f32" not in ptx:
        yield "the PTX has no arithmetic to check"
    for instruction in sorted(set(INEXACT.findall(ptx))):
        yield f"{instruction} need not round as a processor does"


def main(folder: Path) -> None:
    log = folder / "kernels.fatbin.log"
    if not log.exists():
        sys.exit("the kernels were not compiled: install nvcc, and leave LPCOLL_CUDA unset")
    if (folder / "kernels.fatbin").stat().st_size == 0:
        sys.exit(f"nvcc failed:\n{log.read_text()}")
    ptx = (folder / "kernels.ptx").read_text()
    faults = [*faults_in_report(log.read_text()), *faults_in_ptx(ptx)]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(KERNELS)} kernels for {' and '.join(ARCHITECTURES)}: no spills, IEEE arithmetic")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Runs a command, alone or under mpirun, and leaves no process behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness.constants import DEADLINE, PATH, ROOT


def run(*argv, env=None, timeout=DEADLINE, cwd=None):
    """Like `subprocess.run` with text captured, but a timeout ends the command's children too."""
    process = subprocess.Popen(
        [str(word) for word in argv],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException as error:
        # A launcher passes SIGTERM on to its ranks, which may be in other process groups.
        output = ()
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=10)
                break
        if isinstance(error, subprocess.TimeoutExpired):
            pytest.fail(f"{argv} was still running after {timeout:g} s:\n" + "\n".join(output))
        raise
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


# Open MPI 4 and 5, as root and with more ranks than cores. Other MPIs ignore these.
_PERMISSIONS = ROOT / "tools/open-mpi-anywhere.env"
OPEN_MPI_ANYWHERE = {
    **dict(line.split("=") for line in _PERMISSIONS.read_text().split()),
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",  # the others take a second to find that there is no fabric
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or each failed run takes two seconds more
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def mpirun(size, *argv, env=None, **options):
    """`run` a command on `size` ranks. An mpirun beside this Python, as PyPI's is, comes first."""
    launcher = shutil.which("mpirun", path=PATH)
    assert launcher, "there is no mpirun; install an MPI, or `pip install mpich`"
    env = {**OPEN_MPI_ANYWHERE, "PATH": PATH, "OMP_NUM_THREADS": "1", **(env or {})}
    return run(launcher, "-n", size, *argv, env=env, **options)


def torchrun(size, *argv, env=None, **options):
    """The same under torchrun, on loopback: a machine with a GPU need have no MPI."""
    pytest.importorskip("torch")
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *loopback
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **(env or {})}
    return run(*launcher, "--no-python", "--", *argv, env=env, **options)

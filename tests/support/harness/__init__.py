"""Runs ranks in real processes: forked, under a launcher, and on hosts made of namespaces."""

from harness.commands import OPEN_MPI_ANYWHERE, mpirun, run, torchrun
from harness.constants import DEADLINE, IMPORTABLE, PATH, ROOT
from harness.hosts import Host, Lab, require_host_names, require_nftables, take_host_name
from harness.ranks import run_ranks
from harness.store import DirectoryStore

__all__ = [
    "DEADLINE",
    "IMPORTABLE",
    "OPEN_MPI_ANYWHERE",
    "PATH",
    "ROOT",
    "DirectoryStore",
    "Host",
    "Lab",
    "mpirun",
    "require_host_names",
    "require_nftables",
    "run",
    "run_ranks",
    "take_host_name",
    "torchrun",
]

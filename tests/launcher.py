"""Run whole programs, as a user would from a shell."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or each failed run takes two seconds more
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def run(*command, ranks=None, cwd=ROOT, env=None, status=0):
    """Run a command, under mpirun if `ranks` is given, and insist on its exit status."""
    launcher = ["mpirun", "-n", ranks] if ranks else []
    words = [str(word) for word in (*launcher, *command)]
    environment = ENVIRONMENT | (env or {})
    done = subprocess.run(
        words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done

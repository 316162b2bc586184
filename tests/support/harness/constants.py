"""Where things are, and how long a test waits."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]

# A deadline only ends a test that has already failed, so it allows for a very busy machine.
DEADLINE = 180.0

# The environment in which a program can import the modules of this folder.
IMPORTABLE = {"PYTHONPATH": str(ROOT / "tests/support")}


# As in a shell with this Python's environment active. PyPI's mpirun is there.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

"""Checks lpcoll's other variables as a rank starts. The first backward pass may be hours away."""

import contextlib
import os
import sys
from typing import Any

from lpcoll._bootstrap.rendezvous import ALONE
from lpcoll._communicator import Communicator
from lpcoll._errors import Error

# A rank that is alone checks these only if they are arguments.
_NETWORK = {
    "interface": "LPCOLL_INTERFACE",
    "advertise": "LPCOLL_ADVERTISE",
    "ports": "LPCOLL_PORTS",
}


def check_variables() -> None:
    """End the process for a bad value. A script might catch an error, and train on alone."""
    _create("")
    for keyword, variable in _NETWORK.items():
        if value := os.environ.get(variable, "").strip():
            _create(f"{variable}: ", **dict.fromkeys(_NETWORK, "") | {keyword: value})


def _create(prefix: str, **options: Any) -> None:
    try:
        with contextlib.suppress(Error):  # such as a port that is taken for now
            Communicator(ALONE, **options).close()
    except ValueError as error:
        sys.exit(f"lpcoll: {prefix}{error}")

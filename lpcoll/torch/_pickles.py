"""The private paths that old pickles name. New ones name only public paths."""

import sys

from lpcoll.torch._common import residuals
from lpcoll.torch._emulation import arithmetic, layers, quantizer
from lpcoll.torch._hooks import compress, ddp

_OLD_MODULES = {
    "lpcoll.torch._arithmetic": arithmetic,  # Arithmetic, and autograd functions
    "lpcoll.torch._compress": compress,
    "lpcoll.torch._ddp": ddp,  # hook, in a whole DDP model
    "lpcoll.torch._layers": layers,  # emulate, its layers, and _prevent_fusion
    "lpcoll.torch._quantizer": quantizer,  # an autograd function
    "lpcoll.torch._residuals": residuals,  # Residuals, in EmulatedRanks
}


def alias_old_modules() -> None:
    """Let pickle import them: it imports their package first, and then looks in `sys.modules`."""
    sys.modules.update(_OLD_MODULES)

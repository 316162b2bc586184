"""lpcoll in PyTorch: quantized gradients for DDP and FSDP2, and a process group backend."""

import _lpcoll_torch
from lpcoll.torch._averager import Averager
from lpcoll.torch._compress import compress
from lpcoll.torch._ddp import hook
from lpcoll.torch._layers import emulate
from lpcoll.torch._quantizer import Quantizer
from lpcoll.torch._ranks import EmulatedRanks
from lpcoll.torch._state import HookState
from lpcoll.torch._tally import HookStats

__all__ = [
    "Averager",
    "EmulatedRanks",
    "HookState",
    "HookStats",
    "Quantizer",
    "compress",
    "emulate",
    "hook",
]

_lpcoll_torch.register()  # in case torch was told not to load backends by itself

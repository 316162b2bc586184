"""lpcoll in PyTorch: quantized gradients for DDP and FSDP2, and a process group backend."""

import _lpcoll_torch
from lpcoll.torch._averager import Averager
from lpcoll.torch._emulation.layers import emulate
from lpcoll.torch._emulation.quantizer import Quantizer
from lpcoll.torch._emulation.ranks import EmulatedRanks
from lpcoll.torch._hooks.compress import compress
from lpcoll.torch._hooks.counters import HookStats
from lpcoll.torch._hooks.ddp import hook
from lpcoll.torch._hooks.state import HookState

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

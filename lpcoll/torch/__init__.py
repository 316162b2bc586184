"""lpcoll in PyTorch: quantized gradients for DDP and FSDP2, and a process group backend."""

from lpcoll.torch._compress import compress
from lpcoll.torch._ddp import hook
from lpcoll.torch._state import HookState
from lpcoll.torch._tally import HookStats

__all__ = [
    "HookState",
    "HookStats",
    "compress",
    "hook",
]

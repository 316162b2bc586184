"""lpcoll in PyTorch: quantized gradients for DDP and FSDP, a process group backend, weight sync."""

from _lpcoll_torch.registry import register_backend as _register_backend
from lpcoll._precision.report import Report, ReportRow
from lpcoll.torch import _pickles
from lpcoll.torch._averager import Averager
from lpcoll.torch._backend.process_group import create_group as _create_group
from lpcoll.torch._common.stats import StepStats
from lpcoll.torch._emulation.int8 import int8_matmul
from lpcoll.torch._emulation.layers import (
    EmulatedConv1d,
    EmulatedConv2d,
    EmulatedConv3d,
    EmulatedLinear,
    emulate,
)
from lpcoll.torch._emulation.quantizer import Quantizer
from lpcoll.torch._emulation.ranks import EmulatedRanks
from lpcoll.torch._hooks.compress import compress
from lpcoll.torch._hooks.counters import HookStats
from lpcoll.torch._hooks.ddp import hook
from lpcoll.torch._hooks.state import HookState
from lpcoll.torch._sync.result import SyncResult
from lpcoll.torch._sync.weight_sync import WeightSync
from lpcoll.torch._trainers import Compression

__all__ = [
    "Averager",
    "Compression",
    "EmulatedConv1d",
    "EmulatedConv2d",
    "EmulatedConv3d",
    "EmulatedLinear",
    "EmulatedRanks",
    "HookState",
    "HookStats",
    "Quantizer",
    "Report",
    "ReportRow",
    "StepStats",
    "SyncResult",
    "WeightSync",
    "compress",
    "emulate",
    "hook",
    "int8_matmul",
]

for _name in __all__:  # pickles and messages then name the public path
    globals()[_name].__module__ = __name__

_pickles.alias_old_modules()
_register_backend(_create_group)  # in case torch was told not to load backends by itself

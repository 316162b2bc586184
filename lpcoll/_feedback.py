"""Error feedback: what one call rounds away is added to the next."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from _lpcoll import lib
from numpy.typing import NDArray

from lpcoll._arrays import views
from lpcoll._arrays.cuda import memory
from lpcoll._arrays.cuda.array import DeviceArray, empty
from lpcoll._arrays.cuda.device_op import DeviceOp

Residual = NDArray[np.float32] | DeviceArray

_FORMAT_VERSION = 1
_DAMAGED = "the state is damaged: its residuals must be finite float32 arrays"


class ErrorFeedback:
    """This rank's rounding errors for one array, or one list of arrays, from call to call.

    Pass the same object as `feedback=` each time. It holds one float32 per value, starts at zero,
    and is cleared by a call that fails. Like the arrays, leave it alone while a call uses it. Its
    memory follows the arrays to a GPU, and back.
    """

    def __init__(self) -> None:
        self._residuals: list[Residual] = []

    @classmethod
    def _around(cls, memory: Any) -> "ErrorFeedback":
        """Return one for a single array, whose residual is the caller's flat float32 `memory`.

        The caller may change that between calls. `scale` and `load_state_dict` part from it.
        """
        array = views.writable_view(memory, "a residual")
        if array.dtype != lib.LPCOLL_FLOAT32 or array.footprint().ndim != 1 or not array.is_dense:
            raise ValueError("a residual must be a flat, contiguous array of float32")
        feedback = cls()
        feedback._residuals = [array if isinstance(array, DeviceArray) else array.values]
        return feedback

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state: a format version, and a flat NumPy array for each array."""
        copies = [_host_copy(residual) for residual in self._residuals]
        return {"version": _FORMAT_VERSION, "residuals": copies}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_residuals": [_on_host(r) for r in self._residuals]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state.

        Args:
            state: from `state_dict`, of this or an earlier release. Its residuals may have been
                turned into tensors.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}")
        if "version" not in state or "residuals" not in state:
            raise ValueError("state must come from state_dict(), with 'version' and 'residuals'")
        if state["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"the state has format version {state['version']!r}, and this release reads "
                f"version {_FORMAT_VERSION}; upgrade lpcoll"
            )
        try:
            self._residuals = [_read_residual(residual) for residual in state["residuals"]]
        except TypeError:
            raise ValueError(_DAMAGED) from None

    def scale(self, factor: float) -> None:
        """Multiply the residuals, as when a loss scale changes. Those that overflow become zero.

        Args:
            factor: a finite number.
        """
        if not isinstance(factor, numbers.Real):
            raise TypeError(f"factor must be a number, not {type(factor).__name__}")
        if not math.isfinite(factor):
            raise ValueError(f"factor must be finite, not {factor}")
        # In copies, so that an interrupt leaves all of them as they were.
        residuals = [_host_copy(residual) for residual in self._residuals]
        with np.errstate(over="ignore", invalid="ignore"):
            for residual in residuals:
                residual *= factor
                residual[~np.isfinite(residual)] = 0
        self._residuals = [*residuals]

    def _residuals_for(self, counts: Sequence[int], device_op: DeviceOp | None) -> list[Residual]:
        """Return residuals where the call's arrays are, to be kept if the call is accepted."""
        if not self._residuals:
            return [_zeros(count, device_op) for count in counts]
        held = [residual.size for residual in self._residuals]
        if held != list(counts):
            raise ValueError(
                f"this ErrorFeedback holds residuals for arrays of {held} values, not "
                f"{list(counts)}; use one ErrorFeedback for each array, or list of arrays"
            )
        return [_on_gpu(r, device_op) if device_op else _on_host(r) for r in self._residuals]


def _zeros(count: int, device_op: DeviceOp | None) -> Residual:
    if device_op is None:
        return np.zeros(count, np.float32)
    residual = empty([count], lib.LPCOLL_FLOAT32, device_op.device)
    device_op.clear(residual)
    return residual


def _on_host(residual: Residual) -> NDArray[np.float32]:
    return residual if isinstance(residual, np.ndarray) else memory.download(residual)


def _host_copy(residual: Residual) -> NDArray[np.float32]:
    return residual.copy() if isinstance(residual, np.ndarray) else memory.download(residual)


def _on_gpu(residual: Residual, device_op: DeviceOp) -> DeviceArray:
    if isinstance(residual, DeviceArray) and residual.device == device_op.device:
        return residual
    moved = empty([residual.size], lib.LPCOLL_FLOAT32, device_op.device)
    device_op.upload(moved, _on_host(residual))
    return moved


def _read_residual(stored: Any) -> Residual:
    array = views.on_host(stored)
    if array.dtype != lib.LPCOLL_FLOAT32 or not np.isfinite(array.values).all():
        raise ValueError(_DAMAGED)
    return np.array(array.values, np.float32).reshape(-1)

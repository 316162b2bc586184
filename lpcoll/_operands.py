"""Turns a caller's arrays into the core's, and the core's results back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arrays import views as _arrays
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.cuda.device_op import Visit
from lpcoll._arrays.views import AnyArray, Array
from lpcoll._codec import Codec, codec_text
from lpcoll._feedback import ErrorFeedback, Residual

Codecs = str | Codec | Sequence[str | Codec | None] | None
Feedback = ErrorFeedback | Sequence[ErrorFeedback | None] | None

OPS: dict[str, int] = {
    name: getattr(lib, f"LPCOLL_{name.upper()}") for name in ("sum", "avg", "min", "max", "prod")
}

_SCALARS = (bool, int, float, complex, np.generic)
_VALUES_PER_ELEMENT = {
    code: 2 if "complex" in name else 1
    for name, code in _arrays.DTYPES.items()
    if "float" in name or "complex" in name
}


def op_code(op: str) -> int:
    """Return the core's code for an op's name."""
    if not isinstance(op, str):
        raise TypeError(f"op must be one of the strings {', '.join(OPS)}, not {type(op).__name__}")
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; use {', '.join(OPS)}")
    return OPS[op]


def is_list(x: object) -> bool:
    """Whether `x` means several arrays."""
    return isinstance(x, list | tuple)


def one_each(what: str, value: Any, count: int) -> Sequence[Any]:
    """Return a list argument as it is, and any other once for each array."""
    if not is_list(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{what} has {len(value)} entries for {count} arrays; give one for each")
    entries: Sequence[Any] = value
    return entries


def check_pair(source: AnyArray, target: AnyArray, count: int) -> None:
    """Refuse an `out` that does not hold `count` elements of the input's dtype."""
    if target.dtype != source.dtype:
        names = _arrays.DTYPE_NAMES
        raise TypeError(f"out is {names[target.dtype]}; it must be {names[source.dtype]}, like x")
    if target.size != count:
        raise ValueError(f"out has {target.size} elements; it must have {count}")


class Operands:
    """The `lpcoll_array`s of one call, with all the memory that they point to."""

    def __init__(self, count: int, returned: Any = None) -> None:
        self.count = count
        self._returned = returned
        self.arrays = ffi.new("lpcoll_array[]", count)
        self.visit: Visit | None = None  # if the arrays are on a GPU
        self._uses_host = False
        self._filled = 0
        self._alive: list[object] = []
        self._staged: list[tuple[Array, Array]] = []
        self._new_residuals: list[tuple[ErrorFeedback, list[Residual]]] = []

    def _visit_for(self, array: DeviceArray) -> Visit:
        self.visit = self.visit or Visit(array.device)
        self.visit.follow(array)
        return self.visit

    def copy(self, source: AnyArray) -> AnyArray:
        """Return a dense copy for the core to read."""
        if isinstance(source, DeviceArray):
            return self._visit_for(source).gather(source)
        copy = source.empty_like()
        copy.values[...] = source.values
        return copy

    def dense(self, source: AnyArray) -> AnyArray:
        """Return the array if the core can read it as it lies, or else a copy."""
        return source if source.is_dense else self.copy(source)

    def stage(self, target: AnyArray, dense: AnyArray | None = None) -> AnyArray:
        """Return a dense array for the core to write, whose elements end up in `target`.

        That is `dense`, if one is given that is in the same memory.
        """
        if target.is_dense:
            return target
        if isinstance(target, DeviceArray):
            dense = dense if isinstance(dense, DeviceArray) else target.empty_like()
            self._visit_for(target).scatter(target, dense)
        else:
            dense = dense if isinstance(dense, Array) else target.empty_like()
            self._staged.append((target, dense))
        return dense

    def add(
        self,
        source: AnyArray | None,
        target: AnyArray | None,
        codec: str | Codec | None,
        count: int | None = None,
    ) -> None:
        """Describe the next array. `source` and `target` are dense; this rank may lack one."""
        name = ffi.NULL if codec is None else ffi.new("char[]", codec_text(codec))
        self._alive.append((source, target, name))
        for array in (source, target):
            if isinstance(array, DeviceArray):
                self._visit_for(array)
            elif array and array.values.size:
                self._uses_host = True
        if self.visit and self._uses_host:
            raise ValueError(
                f"some arrays are on the host, and some on GPU {self.visit.device}; those of one "
                "call must be in one place, so move them or make a call for each place"
            )
        either = source or target
        assert either is not None
        self.arrays[self._filled] = {
            "input": source.pointer() if source else ffi.NULL,
            "output": target.pointer() if target else ffi.NULL,
            "count": either.size if count is None else count,
            "dtype": either.dtype,
            "codec": name,
        }
        self._filled += 1

    def add_feedback(self, feedback: Feedback, first: int, count: int, slices: int = 1) -> None:
        """Give residuals to `count` arrays from the `first`, whose inputs have so many slices."""
        if isinstance(feedback, list | tuple):
            for index, each in enumerate(one_each("feedback", feedback, count)):
                self.add_feedback(each, first + index, 1, slices)
            return
        if feedback is None:
            return
        if not isinstance(feedback, ErrorFeedback):
            raise TypeError(
                f"feedback must be an lpcoll.ErrorFeedback, not {type(feedback).__name__}"
            )
        if any(feedback is used for used, _ in self._new_residuals):
            raise ValueError("one ErrorFeedback is given for two arrays; give each its own")
        arrays = [self.arrays[index] for index in range(first, first + count)]
        floats = [array for array in arrays if array.dtype in _VALUES_PER_ELEMENT]
        if arrays and not floats:
            raise ValueError("error feedback needs floats; leave it out for other arrays")
        residuals = feedback._residuals_for(
            [slices * array.count * _VALUES_PER_ELEMENT[array.dtype] for array in floats],
            self.visit,
        )
        for array, residual in zip(floats, residuals, strict=True):
            array.residual = (
                residual.pointer()
                if isinstance(residual, DeviceArray)
                else ffi.from_buffer("float[]", residual)
            )
        self._new_residuals.append((feedback, residuals))

    def seal(self) -> Any:
        """Return the core's visit for arrays on a GPU, or NULL. It marks the caller's streams."""
        return self.visit.seal() if self.visit else ffi.NULL

    def accept(self) -> None:
        """Note that the core has taken the call, so the residuals now belong to these arrays."""
        for feedback, residuals in self._new_residuals:
            feedback._residuals = residuals

    def result(self) -> Any:
        """Return what the call returns, once the core has finished it."""
        for target, dense in self._staged:
            target.assign(dense)
        return self._returned


class WholeArrays(Operands):
    """The operands of a collective without slices: an array, a list of arrays, or a scalar.

    A rank that gets no result has `receives` false, and its arrays are only read.
    """

    def __init__(
        self, x: Any, out: Any, op: str, codec: Codecs, feedback: Feedback, receives: bool = True
    ) -> None:
        self._scalar = x if isinstance(x, _SCALARS) and out is None else None
        if isinstance(x, _SCALARS):
            x = _scalar_array(x, op)
        if out is not None and is_list(out) != is_list(x):
            raise TypeError("out must be a list of arrays if x is one, and one array if x is one")
        inputs = x if is_list(x) else [x]
        if any(isinstance(each, _SCALARS) for each in inputs):
            raise TypeError("a list means several arrays; for several numbers, pass np.array(x)")
        if is_list(out) and any(each is None for each in out):
            raise TypeError("out has None for an array; give that array itself to reduce in place")

        super().__init__(len(inputs), x if out is None else out)
        outputs = one_each("out", out, self.count)
        codecs = one_each("codec", codec, self.count)
        if receives:
            targets = [self._add_pair(*each) for each in zip(inputs, outputs, codecs, strict=True)]
            if self._staged or self.visit:
                _check_strided_outputs(targets)
        else:
            for each, each_codec in zip(inputs, codecs, strict=True):
                self.add(self.dense(_arrays.anywhere(each)), None, each_codec)
        self.add_feedback(feedback, 0, self.count)

    def _add_pair(self, x: Any, out: Any, codec: str | Codec | None) -> AnyArray:
        if out is None:
            source = target = _arrays.writable_view(x, "x", "pass a writable copy, or out=")
        else:
            source, target = _arrays.anywhere(x), _arrays.writable_view(out)
            check_pair(source, target, source.size)
            _check_strided_overlap(source, target)
        dense = self.dense(source)
        self.add(dense, self.stage(target, None if dense is source else dense), codec)
        return target

    def result(self) -> Any:
        returned = super().result()
        if self._scalar is None:
            return returned
        return returned[()] if isinstance(self._scalar, np.generic) else returned.item()


def _scalar_array(x: Any, op: str) -> Any:
    """Return a scalar as an array of the type in which Python's own arithmetic would reduce it."""
    if isinstance(x, np.generic) or not isinstance(x, int):
        return np.array(x)
    if op == "avg":
        return np.array(float(x))
    if isinstance(x, bool) and op != "sum":
        return np.array(x)
    if not -(2**63) <= x < 2**63:
        raise ValueError(f"{x} does not fit into int64; pass a float")
    return np.array(x, np.int64)


def _check_strided_outputs(targets: list[AnyArray]) -> None:
    for staged in (target for target in targets if not target.is_dense):
        others = (target for target in targets if target is not staged)
        if any(np.shares_memory(staged.footprint(), other.footprint()) for other in others):
            raise ValueError("the arrays overlap: each output must be apart from all the others")


def _check_strided_overlap(source: AnyArray, target: AnyArray) -> None:
    """The core checks dense arrays, but sees only copies of the others."""
    if source.is_dense and target.is_dense:
        return
    a, b = source.footprint(), target.footprint()
    same = a.ctypes.data == b.ctypes.data and (a.shape, a.strides) == (b.shape, b.strides)
    if not same and np.shares_memory(a, b):
        raise ValueError("out overlaps x; it must be either x itself or apart from it")

"""Turns a caller's arrays into the core's, and the core's results back."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arguments import is_list, one_each
from lpcoll._arrays import overlap, views
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.cuda.device_op import DeviceOp
from lpcoll._arrays.dtypes import DTYPE_NAMES, DTYPES, FLOAT8
from lpcoll._arrays.host import HostArray
from lpcoll._arrays.several import Several, is_several
from lpcoll._arrays.views import AnyArray
from lpcoll._atomic import Step
from lpcoll._codec import Codec, codec_text
from lpcoll._feedback import ErrorFeedback

Codecs = str | Codec | Sequence[str | Codec | None] | None
KeyedCodecs = Codecs | Mapping[Any, str | Codec | None]
Feedback = ErrorFeedback | Sequence[ErrorFeedback | None] | None

_SCALARS = (bool, int, float, complex, np.generic)
_VALUES_PER_ELEMENT = {
    code: 2 if "complex" in name else 1
    for name, code in DTYPES.items()
    if ("float" in name or "complex" in name) and name not in FLOAT8
}


def check_pair(source: AnyArray, target: AnyArray, count: int, what: str = "out") -> None:
    """Refuse an `out` that does not hold `count` elements of the input's dtype."""
    if target.dtype != source.dtype:
        given, wanted = DTYPE_NAMES[target.dtype], DTYPE_NAMES[source.dtype]
        raise TypeError(f"{what} is {given}; it must be {wanted}, like x")
    if target.size != count:
        raise ValueError(f"{what} has {target.size} elements; it must have {count}")


class Operands:
    """The `lpcoll_array`s of one call, with all the memory that they point to.

    Attributes:
        device_op: if the arrays are on a GPU.
        alive: whatever must last as long as the call.
        adoptions: once the core has taken the call, these give each ErrorFeedback its residuals.
        deliveries: once the call has succeeded, these copy results into strided host arrays.
        scalar_result: gives the result, if that is a scalar, a recv's sender, or the list of what
            an iterator gave.
        uses_host: whether any array with elements is on the host.
        has_copies: whether the core gets a copy in place of any array.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrays = ffi.new("lpcoll_array[]", count)
        self.device_op: DeviceOp | None = None
        self.alive: list[object] = []
        self.adoptions: list[Step] = []
        self.deliveries: list[Step] = []
        self.scalar_result: Callable[[], Any] | None = None
        self.uses_host = False
        self.has_copies = False
        self._filled = 0
        self._feedback_ids: set[int] = set()

    def _device_op_for(self, array: DeviceArray) -> DeviceOp:
        self.device_op = self.device_op or DeviceOp(array.device)
        self.device_op.follow(array)
        return self.device_op

    def copy(self, source: AnyArray) -> AnyArray:
        """Return a dense copy for the core to read."""
        self.has_copies = True
        if isinstance(source, DeviceArray):
            return self._device_op_for(source).gather(source)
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
        self.has_copies = True
        if isinstance(target, DeviceArray):
            dense = dense if isinstance(dense, DeviceArray) else target.empty_like()
            self._device_op_for(target).scatter(target, dense)
        else:
            dense = dense if isinstance(dense, HostArray) else target.empty_like()
            # Through a view of its own, which the caller cannot reshape or make read-only.
            values, result = target.values.view(), dense.values.reshape(target.values.shape)
            self.deliveries.append(partial(operator.setitem, values, ..., result))
        return dense

    def add(
        self,
        source: AnyArray | None,
        target: AnyArray | None,
        codec: str | Codec | None,
        count: int | None = None,
    ) -> None:
        """Describe the next array. `source` and `target` are dense; this rank may lack one."""
        self._hold(source, target)
        either = source or target
        assert either is not None
        self._describe(
            source.pointer() if source else ffi.NULL,
            target.pointer() if target else ffi.NULL,
            either.size if count is None else count,
            either.dtype,
            codec,
        )

    def _describe(
        self, source: Any, target: Any, count: int, dtype: int, codec: str | Codec | None
    ) -> None:
        name = ffi.NULL if codec is None else ffi.new("char[]", codec_text(codec))
        self.alive.append(name)
        self.arrays[self._filled] = source, target, count, dtype, name
        self._filled += 1

    def _hold(self, source: AnyArray | None, target: AnyArray | None) -> None:
        self.alive.append((source, target))
        for array in (source, target):
            if isinstance(array, DeviceArray):
                self._device_op_for(array)
            elif array and array.values.size:
                self.uses_host = True
        if self.device_op and self.uses_host:
            raise ValueError(
                f"some arrays are on the host, and some on GPU {self.device_op.device}; those of "
                "one call must be in one place, so move them or make a call for each place"
            )

    def add_feedback(self, feedback: Feedback, first: int, count: int, slices: int = 1) -> None:
        """Give residuals to `count` arrays from the `first`, whose inputs have so many slices."""
        if feedback is None:
            return
        if isinstance(feedback, list | tuple):
            for index, each in enumerate(one_each("feedback", feedback, count)):
                self.add_feedback(each, first + index, 1, slices)
            return
        if not isinstance(feedback, ErrorFeedback):
            raise TypeError(
                f"feedback must be an lpcoll.ErrorFeedback, not {type(feedback).__name__}"
            )
        if id(feedback) in self._feedback_ids:
            raise ValueError("one ErrorFeedback is given for two arrays; give each its own")
        self._feedback_ids.add(id(feedback))
        arrays = [self.arrays[index] for index in range(first, first + count)]
        floats = [array for array in arrays if array.dtype in _VALUES_PER_ELEMENT]
        if arrays and not floats:
            raise ValueError(
                "error feedback needs floats of 16 bits or more; leave it out for other arrays"
            )
        residuals = feedback._residuals_for(
            [slices * array.count * _VALUES_PER_ELEMENT[array.dtype] for array in floats],
            self.device_op,
        )
        for array, residual in zip(floats, residuals, strict=True):
            array.residual = (
                residual.pointer()
                if isinstance(residual, DeviceArray)
                else ffi.from_buffer("float[]", residual)
            )
        self.adoptions.append(partial(operator.setitem, vars(feedback), "_residuals", residuals))


class WholeArrays(Operands):
    """The operands of a collective without slices: an array, a list of arrays, or a scalar.

    `op` is None for a broadcast. A rank that gets no result has `receives` false, and its
    arrays are only read.
    """

    def __init__(
        self,
        x: Any,
        out: Any,
        op: int | None,
        codec: Codecs,
        feedback: Feedback,
        receives: bool = True,
    ) -> None:
        scalar = x if isinstance(x, _SCALARS) else None
        if scalar is not None:
            x = _scalar_array(scalar, op)
        if out is not None and is_list(out) != is_list(x):
            raise TypeError("out must be a list of arrays if x is one, and one array if x is one")
        inputs = x if is_list(x) else [x]
        if inputs is x:
            _refuse_numbers(inputs)
        if inputs is x and out is not None and any(each is None for each in out):
            raise TypeError("out has None for an array; give that array itself to reduce in place")

        super().__init__(len(inputs))
        if scalar is not None and out is None:
            is_numpy = isinstance(scalar, np.generic)
            self.scalar_result = partial(operator.getitem, x, ()) if is_numpy else x.item
        self._advice = "pass a writable copy" if op is None else "pass a writable copy, or out="
        outputs = one_each("out", out, self.count)
        codecs = one_each("codec", codec, self.count)
        if receives:
            targets = [self._add_pair(*each) for each in zip(inputs, outputs, codecs, strict=True)]
            _check_strided_outputs(targets)
        else:
            for each, each_codec in zip(inputs, codecs, strict=True):
                self.add(self.dense(views.anywhere(each)), None, each_codec)
        self.add_feedback(feedback, 0, self.count)

    def _add_pair(self, x: Any, out: Any, codec: str | Codec | None) -> AnyArray:
        if out is None:
            source = target = views.writable_view(x, "x", self._advice)
        else:
            source, target = views.anywhere(x), views.writable_view(out)
            check_pair(source, target, source.size)
            _check_strided_overlap(source, target)
        dense = self.dense(source)
        copy = None if dense is source else dense
        self.add(dense, dense if source is target is dense else self.stage(target, copy), codec)
        return target


class BroadcastArrays(Operands):
    """The operands of a broadcast of several arrays, or of one that has a base.

    Ranks match arrays by key, if there are keys. An array that comes again, as a tied weight does,
    is left out.

    Attributes:
        bases: the address of each array's base, or NULL.
        digest: of the keys and the ties, on which the ranks must agree.
    """

    def __init__(self, x: Any, codec: KeyedCodecs, base: Any) -> None:
        is_one = not is_several(x)
        if base is not None and is_several(base) == is_one:
            raise TypeError("base must be several arrays if x is, and one array if x is one")
        given = Several([x], None) if is_one else Several.read("x", x)
        if not is_one and given.keys is None:
            _refuse_numbers(given.entries)
        codecs = given.match("codec", codec)
        if base is not None:  # an array that has none must not get a lossy default either
            codecs = ["lossless" if each is None else each for each in codecs]
        bases = given.entries if base is x else given.match("base", base)

        super().__init__(len(given.entries))
        self.bases = ffi.new("const void *[]", self.count)
        places: dict[object, int] = {}
        repeats, targets = [], []
        for place, index in enumerate(given.shared_order()):
            try:
                target = views.writable_view(given.entries[index], "x", "pass a writable copy")
                first = places.setdefault(_identity(target), place) if target.size else place
                if first == place:
                    self._add_array(target, codecs[index], bases[index])
                    targets.append(target)
                else:
                    repeats.append((place, first))
            except (TypeError, ValueError) as error:
                if not is_one:
                    error.args = (f"{error} (at x{given.label(index)})",)
                raise
        _check_strided_outputs(targets)
        self.count, self.digest = len(targets), given.digest(repeats)
        if isinstance(x, Iterator):
            self.scalar_result = partial(list, given.entries)

    def _add_array(self, target: AnyArray, codec: str | Codec | None, base: Any) -> None:
        dense = self.dense(target)
        if base is not None:
            earlier = views.anywhere(base)
            check_pair(target, earlier, target.size, "base")
            earlier = dense if _identity(earlier) == _identity(target) else self.dense(earlier)
            self._hold(earlier, None)
            self.bases[self._filled] = earlier.pointer()
        self.add(dense, self.stage(target, dense), codec)


def _identity(array: AnyArray) -> tuple[object, ...]:
    """Return what is equal for arrays that have the same elements in the same order."""
    values = array.footprint()
    layout = values.size if values.flags.c_contiguous else (values.shape, values.strides)
    return type(array), values.ctypes.data, array.dtype, values.dtype, layout


class Packed(NamedTuple):
    """Several arrays, as the `x` of one reduce-scatter or all-gather.

    The side that has all slices is a buffer with a row for each rank. A row holds that rank's
    slice of each array in turn, and the other side is one such row. Each array has its own codec,
    residual and measures.

    Attributes:
        buffer: dense, as is the call's `out`.
        widths: the elements of the arrays' slices: by array, or by rank and array.
        rider: a small array that a communicator's reduce-scatter all-reduces in place on the way.
    """

    buffer: Any
    widths: NDArray[np.int64]
    rider: Any = None


class PackedArrays(Operands):
    """The operands of a reduce-scatter or, unless it `scatters`, an all-gather of `Packed` arrays.

    Attributes:
        slices: the address of each slice, by array and rank.
        counts: their elements, or NULL if each array's are the same for all ranks.
    """

    def __init__(
        self,
        x: Packed,
        out: Any,
        codec: Codecs,
        feedback: Feedback,
        place: tuple[int, int],
        scatters: bool,
    ) -> None:
        (rank, size), count = place, x.widths.shape[-1]
        super().__init__(count + (x.rider is not None))
        source, target = views.anywhere(x.buffer), views.writable_view(out)
        rows, row = (source, target) if scatters else (target, source)
        widths = np.broadcast_to(x.widths, (size, count))
        check_pair(source, target, source.size // size if scatters else source.size * size)
        if not (source.is_dense and target.is_dense):
            raise ValueError("packed arrays must be contiguous and aligned")
        if not count or widths.min() < 0 or (widths.sum(axis=1) != row.size).any():
            raise ValueError(f"the widths of packed arrays must fill each row of {row.size}")
        self._hold(source, target)

        itemsize = source.footprint().itemsize
        offsets = (widths.cumsum(axis=1) - widths) * itemsize
        starts = _address(rows) + np.arange(size) * row.size * itemsize + offsets.T
        self.slices = ffi.from_buffer("void *[]", starts.astype(np.uintp, "C"))
        self.counts = ffi.NULL
        if x.widths.ndim > 1:
            self.counts = ffi.from_buffer("uint64_t[]", widths.T.astype(np.uint64, "C"))

        own, totals = (_address(row) + offsets[rank]).tolist(), widths.sum(axis=0).tolist()
        for address, total, each in zip(own, totals, one_each("codec", codec, count), strict=True):
            pointer = ffi.cast("void *", address)
            self._describe(pointer, pointer, total, source.dtype, each)
        self.add_feedback(feedback, 0, count)
        for index in range(count):  # the residuals are for all slices, and a count is for one
            self.arrays[index].count //= size
        if x.rider is not None:
            rider = views.writable_view(x.rider)
            self.add(rider, rider, "exact")


def _address(array: AnyArray) -> int:
    return int(ffi.cast("uintptr_t", array.pointer()))


def _scalar_array(x: Any, op: int | None) -> Any:
    """Return a scalar as an array of the type in which Python's own arithmetic would reduce it."""
    if isinstance(x, np.generic) or not isinstance(x, int):
        return np.array(x)
    if op == lib.LPCOLL_AVG:
        return np.array(float(x))
    if isinstance(x, bool) and op != lib.LPCOLL_SUM:
        return np.array(x)
    if not -(2**63) <= x < 2**63:
        raise ValueError(f"{x} does not fit into int64; pass a float")
    return np.array(x, np.int64)


def _refuse_numbers(entries: Sequence[Any]) -> None:
    if any(isinstance(each, _SCALARS) for each in entries):
        raise TypeError("a list means several arrays; for several numbers, pass np.array(x)")


def _check_strided_outputs(targets: list[AnyArray]) -> None:
    if len(targets) < 2 or all(target.is_dense for target in targets):
        return
    if overlap.any_overlap(target.footprint() for target in targets):
        raise ValueError("the arrays overlap: each output must be apart from all the others")


def _check_strided_overlap(source: AnyArray, target: AnyArray) -> None:
    if source.is_dense and target.is_dense:
        return
    if overlap.overlaps_in_part(source.footprint(), target.footprint()):
        raise ValueError("out overlaps x; it must be either x itself or apart from it")

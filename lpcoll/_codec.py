"""Codecs, and their use without a network."""

import functools
import io
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arrays import views
from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.cuda.quantize import quantize_on_gpu
from lpcoll._arrays.dtypes import DTYPE_NAMES, numpy_dtype
from lpcoll._arrays.host import HostArray
from lpcoll._errors import check

_NAME_BYTES = 256
_KINDS: dict[type, str] = {
    numbers.Real: "a number",
    numbers.Integral: "an integer",
    str: "a string",
}


@dataclass(frozen=True, init=False, repr=False)
class Codec:
    """A checked, immutable codec: `Codec("adaptive", bits=4.5)` or `Codec("adaptive:bits=4.5")`.

    The keywords are the options of a codec string. `str()` gives the canonical string, and
    codecs with the same one are equal.
    """

    __module__ = "lpcoll"

    _text: str

    def __init__(
        self,
        name: "str | Codec",
        *,
        bits: float | None = None,
        tol: float | None = None,
        block: int | None = None,
        scale: str | None = None,
        rounding: str | None = None,
        seed: int | None = None,
        refine: int | None = None,
        atol: float | None = None,
        result_bits: float | None = None,
        density: float | None = None,
        decay: float | None = None,
    ) -> None:
        options = (
            _option("bits", bits, numbers.Real),
            _option("tol", tol, numbers.Real),
            _option("atol", atol, numbers.Real),
            _option("result_bits", result_bits, numbers.Real),
            _option("density", density, numbers.Real),
            _option("decay", decay, numbers.Real),
            _option("block", block, numbers.Integral),
            _option("scale", scale, str),
            _option("rounding", rounding, str),
            _option("seed", seed, numbers.Integral),
            _option("refine", refine, numbers.Integral),
        )
        text = codec_text(name) + codec_text("".join(options))
        object.__setattr__(self, "_text", _canonical(text))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Codec({self._text!r})"

    def __reduce__(self) -> tuple[type["Codec"], tuple[str]]:
        return Codec, (self._text,)


class Traits(NamedTuple):
    """What the core says of a codec. Nothing in Python looks into a codec string."""

    lossless: bool
    bounds_error: bool  # of each call, as tol= and atol= do
    has_prepass: bool  # the ranks agree on a number first, as under scale=aps
    is_random: bool
    significant_bits: int  # b, if Gaussian values lose less than 4 / 2^b; 0 if not known
    more_result_bits: float = 0  # for the result of a reduction than for its inputs
    sparsifies: bool = False  # it drops most values, as topk does


@functools.lru_cache(maxsize=256)
def traits(codec: str | Codec) -> Traits:
    """Ask the core what is true of a codec."""
    answer = ffi.new("struct lp_codec_traits *")
    check(lib.lp_codec_describe(codec_text(codec), answer))
    return Traits(*(getattr(answer, field) for field in Traits._fields))


def reseeded(codec: Codec, mask: int) -> Codec:
    """Return `codec` with its seed XORed with `mask`."""
    return Codec(_canonical(codec_text(codec), mask))


def _canonical(text: bytes, seed_mask: int = 0) -> str:
    name = ffi.new("char[]", _NAME_BYTES)
    check(lib.lp_codec_canonical(text, seed_mask, name, _NAME_BYTES))
    return str(ffi.string(name).decode())


def _option(key: str, value: Any, kind: type) -> str:
    """Return a keyword as its part of a codec string."""
    if value is None:
        return ""
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{key} must be {_KINDS[kind]}, not {type(value).__name__}")
    return f":{key}={value}"


def codec_text(codec: str | Codec) -> bytes:
    """Return a codec as the core takes it. The core checks what it says."""
    if isinstance(codec, Codec):
        codec = str(codec)
    elif not isinstance(codec, str):
        raise TypeError(
            f"a codec is a string such as 'int8' or an lpcoll.Codec, not {type(codec).__name__}"
        )
    # The core would take a NUL for the end of the string, and accept what came before it.
    return codec.replace("\0", "\\0").encode(errors="backslashreplace")


def quantize(x: Any, codec: str | Codec) -> Any:
    """Return a new array of the kind, shape and dtype of `x`: `x` after one encode and decode."""
    text = codec_text(codec)
    source = views.anywhere(x)
    result = views.new_like(x)
    target = views.anywhere(result)
    if isinstance(source, DeviceArray):
        if isinstance(target, DeviceArray) and quantize_on_gpu(source, target, text):
            return result
        source = views.on_host(source)
    source = source.dense()
    dense = views.dense_on_host(target)
    check(lib.lpcoll_quantize(source.pointer(), dense.pointer(), dense.size, dense.dtype, text))
    views.deliver(target, dense)
    return result


def encode(x: Any, codec: str | Codec, *, base: Any = None) -> bytes:
    """Return `x`, in C order, as a versioned payload that names its codec, dtype and count.

    Args:
        x: The array.
        codec: A codec string or a `Codec`.
        base: Earlier values of `x`, of its dtype and count. The payload then holds only the
            difference, and `decode` needs the same base. The codec must be `lossless`.
    """
    text = codec_text(codec)
    source = views.on_host(x).dense()
    earlier = _base_pointer(base, source, "x")
    size = ffi.new("size_t *")
    check(lib.lpcoll_encode_bound(source.size, source.dtype, text, size))
    payload = io.BytesIO(bytes(size[0]))  # it gives its bytes up with no copy
    with payload.getbuffer() as view, ffi.from_buffer(view) as room:
        lib.lp_prefer_huge_pages(room, len(room))
        check(
            lib.lpcoll_encode_ex(
                source.pointer(), earlier, source.size, source.dtype, text, room, len(room), size
            )
        )
    payload.truncate(size[0])
    return payload.getvalue()


def decode(payload: bytes | bytearray | memoryview, out: Any = None, *, base: Any = None) -> Any:
    """Return the values of a payload from `encode`: as a flat NumPy array, or in `out`.

    Args:
        payload: What `encode` returned.
        out: An array of any shape, with the payload's dtype and count. It may be `base`, to which
            the difference is then applied in place.
        base: The values that `encode` had as its base. A lossless payload that had none ignores it.

    Raises:
        ValueError: The payload is truncated or corrupt, or its base is wrong or missing. `out` is
            left as it was.
    """
    try:
        data = ffi.from_buffer(payload)
    except (TypeError, ValueError, BufferError):
        raise TypeError(
            f"a payload is contiguous bytes from lpcoll.encode, not {type(payload).__name__}"
        ) from None
    what = "the payload" if out is None else "out"
    if out is None:
        count, dtype = ffi.new("uint64_t *"), ffi.new("lpcoll_dtype *")
        check(lib.lpcoll_payload_info(data, len(data), count, dtype))
        out = np.empty(count[0], numpy_dtype(dtype[0]))
    target = views.writable_view(out)
    dense = views.dense_on_host(target)
    earlier = _base_pointer(base, dense, what)
    check(lib.lpcoll_decode_ex(data, len(data), earlier, dense.pointer(), dense.size, dense.dtype))
    views.deliver(target, dense)
    return out


def fingerprint(x: Any) -> int:
    """Return the 64-bit hash by which a payload knows its base: of the bytes of `x`, in C order."""
    source = views.on_host(x).dense()
    return int(lib.lp_fingerprint(source.pointer(), source.values.nbytes))


def _base_pointer(base: Any, array: HostArray, what: str) -> Any:
    """Return the address of the base of `array`, which keeps it alive, or NULL for None."""
    if base is None:
        return ffi.NULL
    earlier = views.on_host(base)
    if (earlier.size, earlier.dtype) != (array.size, array.dtype):
        raise ValueError(
            f"base has {earlier.size} elements of {DTYPE_NAMES[earlier.dtype]}, but {what} has "
            f"{array.size} of {DTYPE_NAMES[array.dtype]}"
        )
    return earlier.dense().pointer()

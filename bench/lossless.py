"""The size and speed of `lossless` on real bf16 tensors, beside zstd at level 1, on one core.

    python bench/lossless.py tensors   # weights and gradients
    python bench/lossless.py steps     # the difference that one AdamW step makes

A speed is the array's bytes over the least CPU time of several runs, from memory to memory that is
already mapped. lpcoll's times are those of its C functions, with checksums and the check of the
base. Needs `pip install torch transformers zstandard`; the first run downloads the models.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import real_tensors
import zstandard
from _lpcoll import ffi, lib

REPEATS = 5
PIECE = 1 << 17  # values that the baseline XORs at a time, which then lie in the cache


def seconds(work: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> float:
    """Return the least CPU time of `work`."""
    times = []
    for _ in range(REPEATS):
        prepare()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(
    encode: Callable[[], int],
    decode: Callable[[], None],
    x: np.ndarray,
    base: np.ndarray | None,
    out: np.ndarray,
) -> np.ndarray:
    """Return bits a value, and GB/s to encode and to decode. A difference is applied in place."""
    bits = 8 * encode() / x.size
    times = seconds(encode), seconds(decode, lambda: np.copyto(out, 0 if base is None else base))
    if not np.array_equal(out, x):
        raise SystemExit("the decoded values differ")
    return np.array([bits, *(x.nbytes / t / 1e9 for t in times)])


def with_lpcoll(x: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
    """Measure lpcoll_encode_ex and lpcoll_decode_ex."""
    size, described = ffi.new("size_t *"), (x.size, lib.LPCOLL_BFLOAT16)
    lib.lpcoll_encode_bound(*described, b"lossless", size)
    out = np.empty_like(x)
    source, target, payload = map(ffi.from_buffer, (x, out, np.empty(size[0], np.uint8)))
    earlier = ffi.NULL if base is None else ffi.from_buffer(base)

    def encode() -> int:
        lib.lpcoll_encode_ex(source, earlier, *described, b"lossless", payload, len(payload), size)
        return int(size[0])

    def decode() -> None:
        lib.lpcoll_decode_ex(payload, size[0], target, target, *described)

    return measure(encode, decode, x, base, out)


def with_zstd(x: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
    """Measure one zstd stream, with no checksum, of the values or of their XOR with the base."""
    out, piece = np.empty_like(x), np.empty(PIECE, x.dtype)
    parts = [slice(start, min(start + PIECE, x.size)) for start in range(0, x.size, PIECE)]
    chunks: list[bytes] = []

    def encode() -> int:
        stream = zstandard.ZstdCompressor(level=1).compressobj()
        chunks.clear()
        for part in parts:
            room = piece[: part.stop - part.start]
            values = x[part] if base is None else np.bitwise_xor(x[part], base[part], out=room)
            chunks.append(stream.compress(values.data))
        chunks.append(stream.flush())
        return sum(map(len, chunks))

    encode()
    payload = b"".join(chunks)

    def decode() -> None:
        stream = zstandard.ZstdDecompressor().stream_reader(payload)
        for part in parts:
            room = out[part] if base is None else piece[: part.stop - part.start]
            stream.readinto(room.data)
            if base is not None:
                out[part] ^= room

    return measure(encode, decode, x, base, out)


def print_row(*cells: str) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    """Print the first two rows of one."""
    print_row(*cells)
    print("|---" * len(cells) + "|")


def tensors(models: list[str]) -> None:
    """Print the table for whole tensors."""
    print_header(
        *("bf16", "Bits a value", "zstd's", "Encode, GB/s", "Decode, GB/s", "memcpy"),
        *("Shares of memcpy", "zstd's encode, decode"),
    )
    for model in models:
        for part in ("weights", "gradients"):
            x = real_tensors.load(model, part)
            copy = np.empty_like(x)
            memcpy = x.nbytes / seconds(partial(np.copyto, copy, x)) / 1e9
            ours, theirs = with_lpcoll(x), with_zstd(x)
            print_row(
                *(f"{model} {part}", f"{ours[0]:.2f}", f"{theirs[0]:.2f}"),
                *(f"{ours[1]:.1f}", f"{ours[2]:.1f}", f"{memcpy:.1f}"),
                f"{ours[1] / memcpy:.2f}, {ours[2] / memcpy:.2f}",
                f"{theirs[1]:.1f}, {theirs[2]:.1f}",
            )


def steps(models: list[str]) -> None:
    """Print the table for differences."""
    print_header(
        *("Model", "Rate", "Changed", "Bits a value", "XOR and zstd", "Ratio"),
        *("Encode, GB/s", "Times zstd's", "Apply, GB/s", "Times zstd's"),
    )
    for model in models:
        for rate in real_tensors.RATES:
            base, x = (real_tensors.load(model, f"{when}-{rate}") for when in ("before", "after"))
            ours, theirs = with_lpcoll(x, base), with_zstd(x, base)
            ratio = ours / theirs
            print_row(
                *(model, rate, f"{np.count_nonzero(x != base) / x.size:.2%}"),
                *(f"{ours[0]:.3g}", f"{theirs[0]:.3g}", f"{ratio[0]:.2f}"),
                *(f"{ours[1]:.1f}", f"{ratio[1]:.1f}", f"{ours[2]:.1f}", f"{ratio[2]:.1f}"),
            )


def main() -> None:
    """Print one of the tables."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tables = {"tensors": tensors, "steps": steps}
    parser.add_argument("table", choices=tables)
    parser.add_argument("--model", choices=real_tensors.MODELS, help="only this one")
    flags = parser.parse_args()
    tables[flags.table]([flags.model] if flags.model else list(real_tensors.MODELS))


if __name__ == "__main__":
    main()

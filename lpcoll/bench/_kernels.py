"""The `kernels` command: the codecs' CUDA kernels beside a copy within the device."""

from dataclasses import dataclass

import lpcoll
from lpcoll._arrays.cuda.timing import time_kernels
from lpcoll.bench import _memory, _output
from lpcoll.bench._flags import (
    Parser,
    UsageError,
    format_size,
    parse_size,
    whole_number,
)


@dataclass(frozen=True)
class Row:
    """One kernel of one codec. The fields are the keys of the JSON file."""

    bytes: int
    codec: str
    kernel: str
    seconds: float
    throughput: float
    of_copy: float


def main(arguments: list[str]) -> int:
    """Time the kernels, and return the exit status."""
    flags = _parser().parse_args(arguments)
    if not flags.size:
        raise UsageError("--size 0 leaves nothing to time: give a size such as 256M")
    _output.check_destinations(flags.json, None, [])
    count = _memory.count_gpus("timing the kernels")
    if flags.gpu >= count:
        raise UsageError(f"--gpu {flags.gpu}: this process sees GPUs 0 to {count - 1}")
    name = _memory.GpuMemory(flags.gpu).name
    rows = [
        row for codec in flags.codec for row in _measure(codec, flags.size, flags.gpu, flags.iters)
    ]

    size = format_size(flags.size)
    print(f"# lpcoll {lpcoll.__version__}. CUDA kernels on {name}, {size} of float32")
    print("# Throughput: the bytes of the float32 array over the time, whatever the kernel writes.")
    table = _output.Table(
        [
            ("codec", f"<{max(map(len, flags.codec))}"),
            ("kernel", "<10"),
            ("time (us)", ">11"),
            ("throughput (GB/s)", ">0"),
            ("vs copy", ">0"),
        ]
    )
    for row in rows:
        figures = f"{row.seconds * 1e6:.1f}", f"{row.throughput / 1e9:.3f}", f"{row.of_copy:.2f}x"
        table.print([row.codec, row.kernel, *figures])
    if flags.json:
        _output.save_json(flags.json, {"gpus": [name]}, rows)
    return 0


def _measure(codec: str, size: int, gpu: int, iterations: int) -> list[Row]:
    try:
        times = time_kernels(codec, size // 4, gpu, iterations)
    except (ValueError, MemoryError) as error:
        raise UsageError(str(error)) from None
    return [
        Row(size, codec, kernel, seconds, size / seconds, times["copy"] / seconds)
        for kernel, seconds in times.items()
    ]


def _parser() -> Parser:
    parser = Parser(
        "python -m lpcoll.bench kernels",
        "Time the CUDA kernels that encode, decode and sum, and decode, beside a copy within the "
        "device. It needs no launcher.",
    )
    add = parser.add_argument
    parser.add_codec_flag("int8,int4,e4m3,adaptive:bits=4", "codecs that have kernels")
    add("--size", type=parse_size, default="256M", help="of the float32 array (%(default)s)")
    add(
        "-n",
        "--iters",
        type=whole_number(1),
        default=20,
        metavar="N",
        help="timed iterations (%(default)s)",
    )
    add("--gpu", type=whole_number(0), default=0, metavar="N", help="which GPU (%(default)s)")
    add("--json", metavar="FILE", help="save the rows as JSON")
    return parser

"""The kernels' own speed, for the benchmark."""

import numpy as np
from _lpcoll import ffi, lib

from lpcoll._arguments import c_string
from lpcoll._arrays.cuda.device_op import lone_options
from lpcoll._arrays.cuda.memory import empty, upload
from lpcoll._errors import check

_TRIALS = ("copy", "encode", "decode_sum", "decode")


def time_kernels(codec: str, count: int, device: int = 0, repeats: int = 20) -> dict[str, float]:
    """Return the mean seconds of a copy within the GPU, and of each kernel, on Gaussian float32."""
    values, spare = (empty([count], lib.LPCOLL_FLOAT32, device) for _ in range(2))
    upload(values, np.random.default_rng(0).standard_normal(count, np.float32))
    seconds = ffi.new("double[]", len(_TRIALS))
    arrays = values.pointer(), spare.pointer(), count
    check(
        lib.lp_cuda_time_kernels(
            device, lone_options(), c_string("codec", codec), *arrays, repeats, seconds
        )
    )
    return dict(zip(_TRIALS, seconds, strict=True))

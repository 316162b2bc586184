"""`lpcoll.quantize` on the kernels."""

from _lpcoll import ffi, lib

from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.cuda.device_op import DeviceOp, lone_options
from lpcoll._errors import check


def quantize_on_gpu(source: DeviceArray, target: DeviceArray, codec: bytes) -> bool:
    """Fill a dense `target`, or return False if that is left to the CPU."""
    device_op = DeviceOp(source.device)
    device_op.follow(source)
    device_op.follow(target)
    if not source.is_dense:
        source = device_op.gather(source, target)
    done = ffi.new("bool *")
    arrays = source.pointer(), target.pointer(), source.size, source.dtype
    check(lib.lp_cuda_quantize(device_op.seal(), lone_options(), *arrays, codec, done))
    return bool(done[0])

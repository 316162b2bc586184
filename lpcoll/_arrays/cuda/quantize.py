"""`lpcoll.quantize` on the kernels."""

from _lpcoll import ffi, lib

from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.cuda.device_op import Visit, lone_options
from lpcoll._handle import check


def quantize_on_gpu(source: DeviceArray, target: DeviceArray, codec: bytes) -> bool:
    """Fill a dense `target`, or return False if that is left to the CPU."""
    visit = Visit(source.device)
    visit.follow(source)
    visit.follow(target)
    if not source.is_dense:
        source = visit.gather(source, target)
    done = ffi.new("bool *")
    arrays = source.pointer(), target.pointer(), source.size, source.dtype
    check(lib.lp_cuda_quantize(visit.seal(), lone_options(), *arrays, codec, done))
    return bool(done[0])

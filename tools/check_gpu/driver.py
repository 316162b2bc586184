"""NVIDIA's driver, called without lpcoll: the GPUs that it finds, and the rate of a pinned copy.

Run as a program, it prints one of the two as JSON.
"""

import argparse
import ctypes
import json
import statistics
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p

_NOT_READY = 600
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MAPPED, _NON_BLOCKING = 2, 1
_COPIES = 7


class Driver:
    """Its methods raise OSError."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def describe(self) -> dict[str, object]:
        """Return each GPU's model and architecture, and the newest CUDA that the driver runs."""
        version = self._integer("cuDriverGetVersion")
        gpus = []
        for ordinal in range(self._integer("cuDeviceGetCount")):
            device, name = self._integer("cuDeviceGet", ordinal), ctypes.create_string_buffer(128)
            self._call("cuDeviceGetName", name, len(name), device)
            major = self._integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
            minor = self._integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
            gpus.append(f"{name.value.decode()} (sm_{major}{minor})")
        return {"gpus": gpus, "cuda": f"{version // 1000}.{version % 1000 // 10}"}

    def time_pinned_copy(self, size: int) -> dict[str, float]:
        """Return the median bytes a second, each way between GPU 0 and pinned memory."""
        context, stream, host, device = (c_void_p() for _ in range(4))
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._integer("cuDeviceGet", 0))
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, 0)
        self._call("cuMemHostAlloc", byref(host), c_size_t(size), _MAPPED)
        self._call("cuMemAlloc_v2", byref(device), c_size_t(size))

        def rate(target: c_void_p, source: c_void_p) -> float:
            start = time.perf_counter()
            self._call("cuMemcpyAsync", target, source, c_size_t(size), stream)
            while self._call("cuStreamQuery", stream) == _NOT_READY:
                pass
            return size / (time.perf_counter() - start)

        ways = {"to_device": (device, host), "to_host": (host, device)}
        return {way: statistics.median(rate(*ways[way]) for _ in range(_COPIES)) for way in ways}

    def _integer(self, function: str, *arguments: int) -> int:
        result = c_int()
        self._call(function, byref(result), *arguments)
        return result.value

    def _call(self, function: str, *arguments: object) -> int:
        status: int = getattr(self._library, function)(*arguments)
        if status not in (0, _NOT_READY):
            words = ctypes.c_char_p()
            self._library.cuGetErrorString(status, byref(words))
            raise OSError(f"{function}: {(words.value or b'').decode()} (error {status})")
        return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pinned-copy", type=int, metavar="BYTES")
    size = parser.parse_args().pinned_copy
    try:
        print(json.dumps(Driver().time_pinned_copy(size) if size else Driver().describe()))
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

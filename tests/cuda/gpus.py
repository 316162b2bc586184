"""GPUs for the tests, with one interface: the stand-in of standin/, and real ones.

Each is made in pytest's process and passed to ranks, where unpickling starts it.

    array(values)    a dense array on the GPU, with the indexing, `T` and `reshape` of NumPy's
    numpy(x)         a copy on the host, after the work on the current stream
    copy(x, y)       queues x[...] = y on the current stream, for dense arrays
    side_stream()    a context in which a new stream is the current one
    stalled()        a context in which the current stream stands still
    warnings         those that lpcoll has logged, such as that it does not use the kernels
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import logging
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from _lpcoll import ffi

import lpcoll
from lpcoll._arrays.cuda.memory import device_count

STANDIN_LIBRARY = Path(__file__).parents[2] / "build/c/tests/cuda/libcuda.so.1"

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NO_BINARY, ILLEGAL_ADDRESS = 1, 2, 100, 209, 700


def _started(kind):
    gpu = kind()
    gpu.warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: gpu.warnings.append(record.getMessage())
    logging.getLogger("lpcoll").addHandler(handler)
    gpu.start()
    return gpu


class GPU:
    has_negative_strides = True

    def __reduce__(self):
        return _started, (type(self),)

    def has_dtype(self, dtype):
        return True


# ---- The stand-in ----


def _struct(kind, *names):
    return type("Struct", (ctypes.Structure,), {"_fields_": [(name, kind) for name in names]})


_Counters = _struct(
    ctypes.c_uint64,
    *("bytes_to_host", "bytes_to_device", "pinned_bytes", "device_bytes", "copies", "launches"),
    *("jobs", "small_launches", "synchronizations", "on_callers_streams", "waits", "drying_waits"),
    *("pending", "events", "context_depth"),
)
_Switches = _struct(
    ctypes.c_int,
    "eager",
    "wrong_bytes",
    "wrong_sizes",
    "wedged",
    "no_pools",
    "counts_only",
    "eager_uploads",
    "eager_kernels",
)

_HOST_READS = {"item", "tolist", "numpy", "equal", "nonzero", "is_nonzero", "masked_select"}
_HOST_READS |= {"__bool__", "__int__", "__float__", "__index__"}


@functools.cache
def _standin():
    """Once it is loaded, its name makes it the libcuda.so.1 of this process."""
    library = ctypes.CDLL(str(STANDIN_LIBRARY))
    for function in (library.standin_adopt, library.standin_stream, library.standin_default_stream):
        function.restype = ctypes.c_uint64
    return library


def _call(name, *arguments):
    words = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    return getattr(_standin(), f"standin_{name}")(*words)


def _adopt(owner, address, size, device):
    """Make memory the device's for as long as `owner` lives; return its addresses' offset."""
    on_device = _call("adopt", address, size, device)
    weakref.finalize(owner, _call, "disown", on_device)
    return on_device - address


class StandInArray:
    """Has `__cuda_array_interface__`. `memory` is the way behind lpcoll's back."""

    def __init__(self, gpu, memory, offset, device):
        self.gpu, self.memory, self.offset, self.ordinal = gpu, memory, offset, device
        self.shape, self.dtype = memory.shape, memory.dtype
        self.address = memory.ctypes.data + offset

    def view(self, change):
        return type(self)(self.gpu, change(self.memory), self.offset, self.ordinal)

    def __getitem__(self, index):
        return self.view(lambda memory: memory[index])

    def reshape(self, *shape):
        return self.view(lambda memory: memory.reshape(*shape))

    @property
    def T(self):
        return self.view(np.transpose)

    @property
    def __cuda_array_interface__(self):
        memory = self.memory
        return {
            "version": 3,
            "data": (self.address if memory.size else 0, not memory.flags.writeable),
            "typestr": memory.dtype.str,
            "shape": memory.shape,
            "strides": None if memory.flags.c_contiguous else memory.strides,
            "stream": self.gpu.side_streams.get(self.ordinal, 1),
        }

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        """NumPy's capsule, changed to describe the device's memory."""
        if stream != -1:
            consumer = _call("default_stream", self.ordinal) if stream in (None, 1) else stream
            _call("follow", consumer, self.gpu.stream_of(self.ordinal))
        code = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}.get(self.dtype.name)
        capsule = (
            self.memory.view(f"u{self.dtype.itemsize}") if code else self.memory
        ).__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        tensor = ffi.cast("struct dl_tensor *", pointer)
        tensor.data = ffi.cast("char *", tensor.data) + self.offset
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if code:
            tensor.type_code = code
        return capsule


class StandIn(GPU):
    """Its arrays get their values only when the stream on which they were made has run."""

    array_type = StandInArray

    @property
    def environment(self):
        """Under which a new process finds the stand-in."""
        return {"LD_LIBRARY_PATH": str(STANDIN_LIBRARY.parent)}

    def start(self):
        self.switches = _Switches.in_dll(_standin(), "standin_switches")
        self.side_streams = {}
        self.host_reads = []  # torch's functions that would have waited for a tensor's values
        self._in_use = collections.defaultdict(list)  # by stream: arrays that its work will write

    def counters(self, since=None):
        """Return the counters of standin.h, or how much they have grown."""
        now = _Counters()
        _call("count", ctypes.byref(now))
        names = [name for name, _ in now._fields_]
        return SimpleNamespace(**{n: getattr(now, n) - getattr(since, n, 0) for n in names})

    def fail(self, function, status, after=0):
        """Make one of the driver's functions fail, or with None all of them."""
        _call("fail", function and function.encode(), after, status)

    def stream_of(self, device=0):
        return self.side_streams.get(device) or _call("default_stream", device)

    def current_stream(self):
        return self.stream_of()

    def empty(self, shape, dtype, device=0):
        block = np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize + 1, 0xFF, np.uint8)
        offset = _adopt(block, block.ctypes.data, block.size - 1, device)
        return self.array_type(self, block[:-1].view(dtype).reshape(shape), offset, device)

    def untouched(self, count, dtype):
        """Return an array of zeros, which takes no memory while kernels only count."""
        memory = np.zeros(count, dtype)
        return self.array_type(
            self, memory, _adopt(memory, memory.ctypes.data, memory.nbytes, 0), 0
        )

    def array(self, values, device=0):
        x = self.empty(values.shape, values.dtype, device)
        _call("write", self.stream_of(device), x.address, values.tobytes(), values.nbytes)
        self._in_use[self.stream_of(device)].append(x)
        return x

    def synchronize(self, device=0):
        _call("synchronize", self.stream_of(device))
        self._in_use.pop(self.stream_of(device), None)

    def numpy(self, x):
        self.synchronize(x.ordinal)
        return x.memory.copy()

    def copy(self, x, y):
        """`y` has its values already."""
        _call("write", self.stream_of(x.ordinal), x.address, y.memory.tobytes(), y.memory.nbytes)
        self._in_use[self.stream_of(x.ordinal)].append(x)

    @contextlib.contextmanager
    def side_stream(self, device=0):
        self.side_streams[device] = _call("stream", device)
        yield
        del self.side_streams[device]

    @contextlib.contextmanager
    def stalled(self, device=0):
        stream = self.stream_of(device)
        _call("hold", stream, 1)
        try:
            yield
        finally:
            _call("hold", stream, 0)

    @contextlib.contextmanager
    def capturing(self):
        stream = self.stream_of()
        _call("capture", stream, 1)
        yield
        _call("capture", stream, 0)

    def tensor(self, tensor, device=0):
        """Return a CPU tensor as one that claims to be on the GPU, with the same memory.

        Its operations work at once, on the CPU, and give such tensors too. `cpu()` gives a copy.
        """
        return tensor.as_subclass(self._tensor_type(device))

    @functools.cache  # noqa: B019
    def _tensor_type(self, ordinal):
        import torch

        def current_stream(device=None):
            index = getattr(device, "index", device) or 0
            passed = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
            stream = self.side_streams.get(index, 0)
            return SimpleNamespace(cuda_stream=stream, record_event=lambda: passed)

        torch.cuda.current_stream = current_stream
        offsets, host_reads = weakref.WeakKeyDictionary(), self.host_reads

        class StandInTensor(torch.Tensor):
            is_cuda, is_cpu, device = True, False, torch.device("cuda", ordinal)

            def data_ptr(self):
                storage = self.untyped_storage()
                if not storage.nbytes():
                    return 0
                if storage not in offsets:
                    offsets[storage] = _adopt(
                        storage, storage.data_ptr(), storage.nbytes(), ordinal
                    )
                return super().data_ptr() + offsets[storage]

            @classmethod
            def __torch_function__(cls, function, types, arguments=(), keywords=None):
                name, given = getattr(function, "__name__", ""), [*arguments[1:]]
                given += (keywords or {}).values()
                places = {str(each) for each in given if isinstance(each, str | torch.device)}
                if (
                    name in _HOST_READS
                    or (name == "to" and "cpu" in places)
                    or (name == "copy_" and not isinstance(arguments[0], cls))
                ):
                    host_reads.append(name)
                return super().__torch_function__(function, types, arguments, keywords)

            def cpu(self):
                host_reads.append("cpu")
                return self.as_subclass(torch.Tensor).clone()

        return StandInTensor

    def imitate_cupy(self):
        """Make the arrays look like CuPy's, in what lpcoll uses of it, and nothing else."""
        gpu = self
        current = [0]

        class Device:
            def __init__(self, ordinal):
                self.id = ordinal

            def __enter__(self):
                current.append(self.id)

            def __exit__(self, *_):
                current.pop()

        class CuPyArray(StandInArray):
            __cuda_array_interface__ = __dlpack__ = None
            device = property(lambda self: Device(self.ordinal))
            data = property(lambda self: SimpleNamespace(ptr=self.address))
            strides = property(lambda self: self.memory.strides)

        self.array_type = CuPyArray
        sys.modules["cupy"] = SimpleNamespace(
            ndarray=CuPyArray,
            empty=lambda shape, dtype: gpu.empty(shape, dtype, current[-1]),
            cuda=SimpleNamespace(
                Device=Device,
                runtime=SimpleNamespace(is_hip=False),
                get_current_stream=lambda device: SimpleNamespace(
                    ptr=gpu.side_streams.get(device, 0)
                ),
            ),
        )


# ---- Real ones ----


class RealGPU(GPU):
    @classmethod
    def why_not(cls):
        try:
            if device_count() == 0:
                return "there is no GPU"
        except lpcoll.Error as error:
            return f"there is no GPU: {error}"
        if not importlib.util.find_spec(cls.library):
            return f"{cls.library} is not installed"
        return None

    @contextlib.contextmanager
    def stalled(self):
        """The stream waits for a word of pinned memory, which is never freed."""
        driver, word = ctypes.CDLL("libcuda.so.1"), ctypes.POINTER(ctypes.c_uint32)()
        device_map, at_least = 2, 0
        assert driver.cuMemHostAlloc(ctypes.byref(word), ctypes.c_size_t(4), device_map) == 0
        word[0] = 0
        stream = ctypes.c_void_p(self.current_stream())
        assert driver.cuStreamWaitValue32_v2(stream, word, 1, at_least) == 0
        try:
            yield
        finally:
            word[0] = 1


class CuPyGPU(RealGPU):
    library = "cupy"

    def start(self):
        self.cupy = importlib.import_module("cupy")

    def has_dtype(self, dtype):
        return dtype != ml_dtypes.bfloat16 or int(self.cupy.__version__.split(".")[0]) >= 14

    def array(self, values):
        return self.cupy.array(values, order="C")

    def numpy(self, x):
        return x.get()

    def copy(self, x, y):
        x.data.copy_from_device_async(y.data, y.nbytes, self.cupy.cuda.get_current_stream())

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def current_stream(self):
        return self.cupy.cuda.get_current_stream().ptr


class TorchGPU(RealGPU):
    library = "torch"
    has_negative_strides = False

    @classmethod
    def why_not(cls):
        if reason := super().why_not():
            return reason
        return None if importlib.import_module("torch").version.cuda else "torch is built for CPUs"

    def start(self):
        self.torch = importlib.import_module("torch")

    def array(self, values):
        # As bytes, because torch and NumPy share no bfloat16.
        raw = self.torch.from_numpy(np.frombuffer(bytearray(values.tobytes()), np.uint8))
        x = self.torch.empty(values.shape, dtype=getattr(self.torch, values.dtype.name), device=0)
        if values.size:
            x.reshape(-1).view(self.torch.uint8).copy_(raw)
        return x

    def numpy(self, x):
        if x.dtype == self.torch.bfloat16:
            return x.view(self.torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
        return x.cpu().numpy()

    def copy(self, x, y):
        x.copy_(y, non_blocking=True)

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def current_stream(self):
        return self.torch.cuda.current_stream().cuda_stream

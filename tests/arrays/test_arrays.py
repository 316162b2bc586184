"""Every kind of array is read and written where it lies.

A lone rank's all-reduce rounds once, so these see the result without a second process.
"""

import array
import ctypes
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import BFLOAT16, assert_same_bits, gaussians

import lpcoll

VALUES = gaussians(1, 600)[0].reshape(20, 30)


@pytest.fixture(scope="module")
def comm():
    with lpcoll.Communicator() as alone:
        yield alone


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def rounded(x):
    expected = lpcoll.quantize(np.ascontiguousarray(x), "int4")
    assert not np.array_equal(expected, x)
    return expected


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__ = x.__dlpack__
        self.__dlpack_device__ = x.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, x):
        super().__init__(x)
        self.__dlpack__ = lambda stream=None: x.__dlpack__()


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[3:17:2, 5::3],
    "column": lambda x: x[:, 7],
}


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_only_the_viewed_elements_change(comm, wrap, view):
    x, expected = VALUES.copy(), VALUES.copy()
    view(expected)[...] = rounded(view(VALUES))
    wrapped = wrap(view(x))
    assert comm.allreduce(wrapped, codec="int4") is wrapped
    assert_same_bits(x, expected)


def test_buffers_of_the_standard_library(comm):
    for buffer in (array.array("f", VALUES.flat), (ctypes.c_float * 600)(*VALUES.flat)):
        comm.allreduce(buffer, codec="int4")
        assert list(buffer) == list(rounded(VALUES).flat)
    assert comm.allreduce(b"abc", out=bytearray(3)) == b"abc"


def test_an_input_that_cannot_be_written_needs_only_an_out(comm):
    repeated = np.broadcast_to(VALUES[0], (20, 30))
    out = comm.allreduce(repeated, out=np.empty(600, np.float32), codec="int4")
    assert_same_bits(out, rounded(repeated).ravel())


def test_arrays_that_interleave_do_not_overlap(comm):
    x = VALUES.ravel().copy()
    comm.allreduce(x[::2], out=x[1::2])
    assert np.array_equal(x[1::2], VALUES.ravel()[::2])
    comm.allreduce([x[::2], x[1::2]], codec="int4")
    assert np.array_equal(x[1::2], rounded(VALUES.ravel()[::2]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_degenerate_shapes(comm, shape):
    out = comm.allreduce(np.full(shape, 2.5), out=np.zeros(shape))
    assert_same_bits(out, np.full(shape, 2.5))


def test_an_empty_list_is_a_call(comm):
    calls = comm.stats().calls
    assert comm.allreduce([]) == []
    assert comm.stats().calls == calls + 1


def test_a_memory_map(comm, tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=VALUES.shape)
    mapped[...] = VALUES
    assert comm.allreduce(mapped, codec="int4") is mapped
    assert np.array_equal(mapped, rounded(VALUES))


def test_dlpack_on_a_device_other_than_cuda_is_refused(comm):
    on_gpu = OnlyDLPack(VALUES)
    on_gpu.__dlpack_device__ = lambda: (10, 0)  # ROCm
    with pytest.raises(TypeError, match="host memory"):
        comm.allreduce(on_gpu)


def test_read_only_dlpack_is_not_written(comm):
    x = VALUES.copy()
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.allreduce(OnlyDLPack(x), codec="int4")


def immutable_by_type(x, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(Array=OldDLPack))


def immutable_by_interface(x, monkeypatch):
    x.__array_interface__ = np.frombuffer(bytes(8)).__array_interface__


def immutable_by_conversion(x, monkeypatch):
    x.__array__ = lambda *_, **__: np.frombuffer(bytes(8))


@pytest.mark.parametrize(
    "mark", [immutable_by_type, immutable_by_interface, immutable_by_conversion]
)
def test_an_immutable_array_is_not_written_though_old_dlpack_cannot_say_so(comm, monkeypatch, mark):
    values = VALUES.copy()
    x = OldDLPack(values)
    mark(x, monkeypatch)
    for call in (
        lambda: comm.allreduce(x, codec="int4"),
        lambda: comm.iallreduce([np.ones(2), x], codec="int4"),
        lambda: comm.broadcast(x, codec="int4"),
        lambda: comm.allgather(-VALUES, x),
        lambda: comm.recv(x),
        lambda: lpcoll.decode(lpcoll.encode(-VALUES, "exact"), out=x),
    ):
        with pytest.raises(ValueError, match="read-only"):
            call()
    assert_same_bits(comm.allreduce(x, out=np.empty_like(VALUES)), VALUES)


@pytest.mark.parametrize(
    "dtype", [BFLOAT16, "f2", "f4", "f8", "c8", "c16", "i2", "i4", "i8", "u2", "u4", "u8"]
)
def test_the_other_byte_order(comm, dtype):
    native = (100 * abs(VALUES)).astype(dtype)
    codec = "exact" if native.dtype.kind in "iu" else "int4"

    def swapped(x):
        return x.view(f"u{x.real.itemsize}").byteswap().view(x.dtype.newbyteorder())

    def results(order):
        blank = np.zeros_like(native)
        yield comm.allreduce(order(native), codec=codec)
        yield comm.iallreduce([native], out=[order(blank)], codec=codec).wait()[0]
        yield order(comm.allreduce(order(native), out=blank.copy(), codec=codec))
        yield comm.broadcast(order(native), codec=codec)
        yield comm.reduce_scatter(order(native), order(blank), codec=codec)
        yield comm.gather(native, order(blank))
        yield lpcoll.quantize(order(native), codec)
        yield order(lpcoll.decode(lpcoll.encode(order(native), codec)))
        yield lpcoll.decode(lpcoll.encode(native, codec), out=order(blank))
        yield lpcoll.simulate([order(native)] * 2, codec)

    for result, expected in zip(results(swapped), results(np.copy), strict=True):
        assert result.tobytes() == swapped(expected).tobytes()


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack], ids=["tensor", "dlpack"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_torch_tensors(comm, torch, view, dtype, wrap):
    expected = VALUES.astype(BFLOAT16 if dtype == "bfloat16" else dtype)
    x = torch.tensor(VALUES).to(getattr(torch, dtype))
    view(expected)[...] = rounded(view(expected))
    comm.allreduce(wrap(view(x)), codec="int4")
    assert np.array_equal(x.double().numpy(), expected.astype(np.float64))


def test_a_parameter_is_reduced_and_can_still_be_resized(comm, torch):
    parameter = torch.nn.Parameter(torch.tensor(VALUES))
    comm.allreduce(parameter, codec="int4")
    assert np.array_equal(parameter.tolist(), rounded(VALUES))
    parameter.untyped_storage().resize_(0)  # as FSDP does


def test_a_request_keeps_a_temporary_tensor(comm, torch):
    request = comm.iallreduce(torch.tensor(VALUES).T, codec="int4")
    gc.collect(0)
    assert np.array_equal(request.wait().numpy(), rounded(VALUES.T))


def test_tensors_without_plain_memory_are_refused(comm, torch):
    cases = [
        (torch.ones(3, device="meta"), "host memory"),
        (torch.ones(3).to_sparse(), "dense"),
        (torch.ones(3, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.ones(1).expand(3), "share memory"),
        (torch.ones(3).to(torch.float8_e5m2), "float32"),
    ]
    for tensor, words in cases:
        with pytest.raises((TypeError, ValueError), match=words):
            comm.allreduce(tensor)

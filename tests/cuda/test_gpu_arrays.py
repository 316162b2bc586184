"""The ways in which an array says that it is on a GPU, and the arrays that are refused."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from gpu_tools import assert_same_bits, connect, values_for
from gpus import StandInArray
from harness import run_ranks

import lpcoll


def with_interface(x, **changes):
    return SimpleNamespace(x=x, __cuda_array_interface__={**x.__cuda_array_interface__, **changes})


def with_dlpack(x):
    return SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)


def with_old_dlpack(x):
    return SimpleNamespace(
        __dlpack__=lambda stream: x.__dlpack__(stream=stream), __dlpack_device__=x.__dlpack_device__
    )


class ManagedArray(StandInArray):
    def __dlpack_device__(self):
        return 13, 0  # whichever GPU it was allocated on


def as_managed_memory(x):
    return with_dlpack(ManagedArray(x.gpu, x.memory, x.offset, x.ordinal))


def with_dlpack_and_old_interface(x):
    return SimpleNamespace(
        **vars(with_interface(x, version=2, stream=None)), **vars(with_dlpack(x))
    )


def check_sum(gpu, comm, disguise, dtype, device):
    inputs = [values_for(rank, 600, dtype).reshape(20, 30) for rank in range(comm.size)]
    for view in (lambda x: x, lambda x: x[1:].T):
        x = gpu.array(inputs[comm.rank], device)
        comm.allreduce(disguise(view(x)), codec="int8")
        expected = lpcoll.simulate([view(each) for each in inputs], "int8")
        assert_same_bits(gpu.numpy(view(x)), expected, disguise)


def protocols(store, rank, size, gpu):
    comm = connect(store, rank, size)
    for device in (0, 1):
        check_sum(gpu, comm, with_interface, np.float32, device)
        check_sum(gpu, comm, lambda x: with_interface(x, version=2, stream=None), "f8", device)
        with gpu.side_stream(device):
            for disguise in (with_interface, with_old_dlpack, with_dlpack_and_old_interface):
                check_sum(gpu, comm, disguise, np.float16, device)
            check_sum(gpu, comm, with_dlpack, ml_dtypes.bfloat16, device)
            check_sum(gpu, comm, as_managed_memory, np.float32, device)
    comm.allreduce(as_managed_memory(gpu.empty((0, 3), np.float32, 1)))

    x = gpu.array(values_for(rank, 9))
    gpu.synchronize()
    with gpu.stalled():  # which an array that names no stream does not wait for
        comm.broadcast(with_interface(x, stream=None))
    assert_same_bits(gpu.numpy(x), values_for(0, 9))

    # Elements at odd addresses.
    raw = gpu.array(np.frombuffer(b"\0" + values_for(rank, 50).tobytes(), np.uint8))
    comm.allreduce(odd := raw[1:].view(lambda memory: memory.view(np.float32)))
    assert_same_bits(gpu.numpy(odd), values_for(0, 50) + values_for(1, 50))


def test_the_interface_and_dlpack_on_either_gpu(standin):
    run_ranks(protocols, 2, standin)


def like_cupy(store, rank, size, gpu):
    gpu.imitate_cupy()
    comm = connect(store, rank, size)
    check_sum(gpu, comm, lambda x: x, np.float32, 0)
    with gpu.side_stream(1):
        check_sum(gpu, comm, lambda x: x, ml_dtypes.bfloat16, 1)
        rounded = lpcoll.quantize(gpu.array(values_for(0, 99), 1), "int4")
    assert rounded.device.id == 1
    assert_same_bits(gpu.numpy(rounded), lpcoll.quantize(values_for(0, 99), "int4"))


def test_arrays_like_cupys(standin):
    run_ranks(like_cupy, 2, standin)


def like_torch(store, rank, size, gpu):
    import torch

    comm = connect(store, rank, size)
    inputs = [torch.from_numpy(values_for(peer, 600)).bfloat16().view(20, 30) for peer in range(2)]
    expected = lpcoll.simulate([each.T for each in inputs], "int8")
    x = gpu.tensor(inputs[rank].clone(), device=1).requires_grad_()
    with gpu.side_stream(1):
        with gpu.stalled(1):
            request = comm.iallreduce(x.T, codec="int8")
            store.barrier("submitted", rank, size)
            assert not request.test()
        request.wait()
    assert torch.equal(x.cpu().T, expected)
    rounded = lpcoll.quantize(x, "int4")
    assert rounded.device == x.device
    assert torch.equal(rounded.cpu(), lpcoll.quantize(x.cpu(), "int4"))


def test_tensors_like_torchs(standin):
    pytest.importorskip("torch")
    run_ranks(like_torch, 2, standin)


def refusals(store, rank, size, gpu):
    comm, values = connect(store, rank, size), values_for(rank, 64)
    x, elsewhere = gpu.array(values), gpu.array(values, device=1)
    with gpu.side_stream(1):
        foreign_stream = gpu.stream_of(1)
    cases = [
        (ValueError, "some arrays are on the host", [x, values], None),
        (ValueError, "some arrays are on the host", values[::2], x[::2]),
        (ValueError, "on GPUs 0 and 1", x, elsewhere),
        (ValueError, "overlap", x[1:], x[:-1]),
        (ValueError, "overlap", x[:40:2], x[20:40]),
        (ValueError, "overlap", [x[::2], x[::4]], None),
        (ValueError, "read-only", with_interface(x, data=(x.address, True)), None),
        (ValueError, "share memory", with_interface(x, strides=(0,)), None),
        (ValueError, "does not know", with_interface(x, data=(values.ctypes.data, False)), None),
        (ValueError, "not a stream of GPU 0", with_interface(x, stream=foreign_stream), None),
        (ValueError, "must have 64", x, x[1:]),
        (TypeError, "mask", with_interface(x, mask=x), None),
        (TypeError, "byte order", with_interface(x, typestr=">f4"), None),
        (TypeError, "not supported", with_interface(x, typestr="<M8"), None),
        (TypeError, "malformed", with_interface(x, data=None), None),
        (TypeError, "malformed", with_interface(x, strides=(4, 4)), None),
        (TypeError, "malformed", with_interface(x, stream="default"), None),
    ]
    for kind, words, array, out in cases:
        with pytest.raises(kind, match=words):
            comm.iallreduce(array, out=out)
    with gpu.side_stream(), gpu.capturing(), pytest.raises(ValueError, match="being captured"):
        comm.allreduce(x)
    with pytest.raises(ValueError, match="invalid codec"):
        comm.allreduce(x[::2], codec="int99", feedback=lpcoll.ErrorFeedback())
    assert gpu.counters().pending == 0
    assert_same_bits(gpu.numpy(comm.allreduce(x)), values_for(0, 64) + values_for(1, 64))
    assert comm.stats().calls == 1


def test_bad_arrays_are_refused_before_anything_is_sent(standin):
    run_ranks(refusals, 2, standin)

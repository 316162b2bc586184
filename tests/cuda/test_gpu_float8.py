"""8-bit floats on a GPU are moved bit for bit, in each way in which an array can come."""

import ml_dtypes
import numpy as np
import pytest
from gpu_tools import connect
from gpus import StandIn, TorchGPU
from harness import run_ranks
from moves import check_moves

import lpcoll

# NumPy's type string is "V1" for the first, and "f1" for the second.
FORMATS = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]


def check_only_moved(comm, on_gpu, read):
    check_moves(comm, on_gpu, read)
    x = on_gpu(np.zeros(9, np.uint8))
    with pytest.raises(ValueError, match="can be moved, but not reduced"):
        comm.allreduce(x)
    with pytest.raises(ValueError, match="can be moved, but not encoded"):
        lpcoll.quantize(x, "int4")
    comm.barrier()


def arrays(store, rank, size, gpu, like_cupy):
    if like_cupy:
        gpu.imitate_cupy()
    comm = connect(store, rank, size, codec="int4")
    for dtype in FORMATS:
        check_only_moved(
            comm,
            lambda bits, dtype=dtype: gpu.array(bits.view(dtype)),
            lambda x: gpu.numpy(x).view(np.uint8),
        )


@pytest.mark.parametrize("like_cupy", [False, True], ids=["dlpack", "cupy"])
def test_arrays(standin, like_cupy):
    run_ranks(arrays, 3, standin, like_cupy)


def tensors(store, rank, size, gpu):
    import torch

    place = gpu.tensor if isinstance(gpu, StandIn) else torch.Tensor.cuda
    comm = connect(store, rank, size, codec="int4")
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        check_only_moved(
            comm,
            lambda bits, dtype=dtype: place(torch.tensor(bits).view(dtype)),
            lambda x: x.view(torch.uint8).cpu().numpy(),
        )


@pytest.mark.parametrize("gpu", [StandIn, TorchGPU], ids=["standin", "torch"], indirect=True)
def test_tensors(gpu):
    run_ranks(tensors, 2, gpu)

"""Kernels that cannot be trusted, a driver that fails, and ranks that fail in mid-call."""

import contextlib
import os
import signal
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import gpus
import numpy as np
import pytest
from gpu_tools import TILE, assert_same_bits, connect, values_for
from harness import run, run_ranks

import lpcoll


def distrusted_kernels(store, rank, size, gpu, fault):
    if rank == 0 and fault == "wrong bytes":
        gpu.switches.wrong_bytes = True
    elif rank == 0 and fault == "wrong sizes":
        gpu.switches.wrong_sizes = 2**30
    elif rank == 0 and fault:
        gpu.fail(fault, gpus.NO_BINARY)
    comm = connect(store, rank, size)
    inputs = [values_for(peer, 4 * TILE) for peer in range(size)]
    for call, codec in enumerate(["int8", "int8", "adaptive:bits=4"]):
        x, before = gpu.array(inputs[rank]), gpu.counters()
        comm.allreduce(x[::-1], codec=codec)
        expected = lpcoll.simulate([each[::-1] for each in inputs], codec, call=call)
        assert_same_bits(gpu.numpy(x)[::-1], expected)
    return gpu.warnings, gpu.counters(before).launches


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong bytes", "self-test of int8 on float32, their bytes differ from the CPU's"),
        ("wrong sizes", "larger than its codec allows"),
        ("cuModuleLoadData", "cannot load them: no image for the device"),
        ("cuLaunchKernel", "cannot launch a kernel"),
    ],
)
def test_faulty_kernels_give_one_warning_and_the_right_bits(standin, fault, words):
    (warnings, launches), (peers_warnings, peers_launches) = run_ranks(
        distrusted_kernels, 2, standin, fault
    )
    assert len(warnings) == 1
    assert words in warnings[0]
    assert "staged" in warnings[0]
    assert (launches, peers_warnings) == (0, [])
    assert peers_launches > 0


def test_the_kernels_can_be_switched_off(standin):
    results = run_ranks(distrusted_kernels, 2, standin, None, env={"LPCOLL_CUDA_KERNELS": "0"})
    assert results == [([], 0)] * 2


def sound_kernels(store, rank, size, gpu):
    comm = connect(store, rank, size)
    for codec in ("int8", "int4:rounding=dither", "e4m3", "mxfp4", "nvfp4", "adaptive:bits=3"):
        for dtype in (np.float32, np.float16):
            comm.allreduce(gpu.array(values_for(rank, 200, dtype))[::2], codec=codec)
    assert gpu.warnings == []


def test_sound_kernels_pass_their_self_test(gpu):
    run_ranks(sound_kernels, 1, gpu)


def loaded_once(store, rank, size, gpu):
    connect(store, rank, size, generation=1).allreduce(gpu.array(values_for(0, 100)), codec="int8")
    gpu.fail("cuModuleGetFunction", gpus.NO_BINARY)
    sound_kernels(store, rank, size, gpu)


def test_the_first_use_of_a_kernel_loads_them_all(standin):
    run_ranks(loaded_once, 1, standin)


def pitches_refused(store, rank, size, gpu):
    gpu.fail("cuMemcpy2DAsync_v2", gpus.INVALID_VALUE)
    values = values_for(0, 900).reshape(30, 30)
    assert lpcoll.encode(gpu.array(values).T, "exact") == lpcoll.encode(values.T, "exact")


def test_a_driver_that_refuses_a_pitch(standin):
    run_ranks(pitches_refused, 1, standin, env={"LPCOLL_CUDA_KERNELS": "0"})


def failing_driver(store, rank, size, gpu, function, status, after, call):
    comm = connect(store, rank, size)
    if function != "cuMemHostAlloc":
        comm.allreduce(gpu.array(values_for(rank, 100)), codec="int8")
    x = gpu.array(values_for(rank, 80 * TILE))
    if rank == 0:
        gpu.fail(function, status, after)

    def exchange():
        comm.recv(x) if rank == 0 else comm.send(x, 0)
        comm.barrier()

    with pytest.raises(lpcoll.Error) as caught:
        exchange() if call == "message" else comm.allreduce(x, codec=call)
    with pytest.raises(lpcoll.Error):
        comm.barrier()
    counters = gpu.counters()
    assert (counters.pending, counters.context_depth) == (0, 0)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "status", "after", "call", "words"),
    [
        ("cuMemHostAlloc", gpus.OUT_OF_MEMORY, 0, "exact", "pinned host memory: out of memory"),
        ("cuEventRecord", gpus.ILLEGAL_ADDRESS, 0, "exact", "on the caller's stream: illegal"),
        ("cuMemcpyAsync", 999, 20, "exact", "copy to or from the GPU: error 999"),
        ("cuMemcpyAsync", 999, 5, "message", "copy to or from the GPU: error 999"),
        ("cuLaunchKernel", gpus.INVALID_VALUE, 2, "int8", "(CUDA_ERROR_INVALID_VALUE)"),
        ("cuStreamWaitEvent", 999, 4, "int8", "make a stream wait for another: error 999"),
        ("cuMemcpyAsync", 999, 3, "int8", "copy to or from the GPU: error 999"),
        (None, gpus.ILLEGAL_ADDRESS, 60, "exact", "CUDA_LAUNCH_BLOCKING=1"),
    ],
)
def test_a_drivers_error_ends_the_call_on_all_ranks(standin, function, status, after, call, words):
    for message in run_ranks(failing_driver, 2, standin, function, status, after, call):
        assert words in message


def peer_fails(store, rank, size, gpu, how, codec):
    comm = connect(store, rank, size)
    values, feedback = values_for(rank, 200 * TILE), lpcoll.ErrorFeedback()
    comm.allreduce(gpu.array(values[:100]), codec=codec)
    x, out = gpu.array(values), gpu.array(values)
    if rank == 1 and how == "dies":
        before, _ = gpu.counters(), comm.iallreduce(x, codec=codec)
        while gpu.counters(before).bytes_to_device < 10 * TILE:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(lpcoll.PeerError if how == "dies" else lpcoll.MismatchError):
        comm.allreduce(x[rank:], out=out[rank:], codec=codec, feedback=feedback)
    assert gpu.counters().pending == 0
    assert_same_bits(gpu.numpy(x), values)
    assert not any(residual.any() for residual in feedback.state_dict()["residuals"])
    lone = lpcoll.Communicator.from_store(store, 0, 1, generation=1 + rank)
    assert_same_bits(gpu.numpy(lone.allreduce(x, out=out)), values)  # on the same pinned memory


@pytest.mark.parametrize("codec", ["int8:refine=1", "int8"])
@pytest.mark.parametrize("how", ["dies", "disagrees"])
def test_nothing_is_left_on_the_gpu_after_a_peer_fails(standin, how, codec):
    run_ranks(peer_fails, 2, standin, how, codec, killed=[1] * (how == "dies"))


def truncated_payloads(store, rank, size, gpu, codec, collective):
    comm = connect(store, rank, size)
    x = gpu.array(values_for(rank, 4 * TILE))
    comm.allreduce(x, codec=codec)
    store.barrier("warm", rank, size)
    gpu.switches.wrong_sizes = -1 if rank == 1 else 0
    call = partial(comm.broadcast, x, 1) if collective == "broadcast" else partial(comm.reduce, x)
    if rank == 0:
        with pytest.raises(lpcoll.PeerError, match="rank 1 sent a malformed frame"):
            call(codec=codec)
    else:
        with contextlib.suppress(lpcoll.PeerError):  # it may have finished its part
            call(codec=codec)
    store.barrier("done", rank, size)


@pytest.mark.parametrize("collective", ["broadcast", "reduce"])
@pytest.mark.parametrize("codec", ["int8", "adaptive:bits=4"])
def test_a_malformed_payload_is_noticed_by_the_kernels(standin, codec, collective):
    run_ranks(truncated_payloads, 3, standin, codec, collective)


def slow_gpu(store, rank, size, gpu):
    comm = connect(store, rank, size, timeout=0.5)
    x = gpu.array(values_for(rank, TILE))
    comm.allreduce(x)
    gpu.switches.wedged = True
    threading.Timer(1.5, setattr, (gpu.switches, "wedged", False)).start()
    with pytest.raises(lpcoll.TimeoutError, match="its own copies and kernels"):
        comm.allreduce(x)
    assert (gpu.switches.wedged, gpu.counters().pending) == (False, 0)


def test_a_timeout_is_raised_only_when_the_gpu_has_let_go(standin):
    run_ranks(slow_gpu, 1, standin)


def aborted_on_a_slow_gpu(store, rank, size, gpu):
    comm = connect(store, rank, size, timeout=1000)
    if rank == 0:
        x = gpu.array(values_for(rank, TILE))
        gpu.switches.wedged = True
        request = comm.isend(x, 1)
        while gpu.counters().pending == 0:
            time.sleep(0.001)
        start = time.monotonic()
        comm.abort()
        assert time.monotonic() - start >= 10
        assert "GPU 0 does not answer" in gpu.warnings[0]
        with pytest.raises(lpcoll.Error, match="aborted"):
            request.wait()
    store.barrier("done", rank, size)


def test_an_abort_gives_up_on_a_gpu_that_never_answers(standin):
    run_ranks(aborted_on_a_slow_gpu, 2, standin)


def no_memory(store, rank, size, gpu):
    comm, x = connect(store, rank, size), gpu.array(values_for(rank, 100))
    gpu.fail("cuMemAllocAsync", gpus.OUT_OF_MEMORY)
    with pytest.raises(MemoryError, match="allocate 400 bytes on GPU 0"):
        comm.allreduce(x, feedback=lpcoll.ErrorFeedback())
    assert_same_bits(gpu.numpy(comm.allreduce(x)), values_for(0, 100) + values_for(1, 100))


def test_no_memory_for_a_residual_leaves_the_communicator_usable(standin):
    run_ranks(no_memory, 2, standin)


def memory_in_a_cache(store, rank, size, gpu, library):
    release = partial(gpu.fail, None, 0)
    if library == "cupy":
        gpu.imitate_cupy()
        pool = SimpleNamespace(free_all_blocks=release)
        sys.modules["cupy"].get_default_memory_pool = lambda: pool
    else:
        cuda = SimpleNamespace(empty_cache=release)
        sys.modules["torch"] = SimpleNamespace(Tensor=type(None), cuda=cuda)
    x, feedback = gpu.array(values_for(rank, 100)), lpcoll.ErrorFeedback()
    gpu.fail("cuMemAllocAsync", gpus.OUT_OF_MEMORY)
    connect(store, rank, size).allreduce(x, codec="int4", feedback=feedback)
    assert feedback.state_dict()["residuals"][0].any()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_residual_gets_memory_that_a_library_has_cached(standin, library):
    run_ranks(memory_in_a_cache, 1, standin, library)


def test_info_lists_the_kernels_and_the_gpus(standin):
    report = run(sys.executable, "-m", "lpcoll.info", env=standin.environment).stdout
    for line in ("kernels: sm_80, sm_90", "driver: for CUDA 1", "GPU 1: Stand-in 1, sm_90"):
        assert line in report

"""Exchanges on a GPU: the bits of the host's `direct`, in three launches, with no wait."""

import gc
import os
import signal

import numpy as np
import pytest
from exchanges import (
    BFLOAT16,
    HOST,
    PLANS,
    TILE,
    Case,
    Operands,
    address,
    bucket,
    buffer,
    carry,
    check_against_direct,
    check_packed,
    values,
)
from gpu_tools import assert_same_bits, connect
from gpus import ILLEGAL_ADDRESS
from harness import run_ranks

import lpcoll
from lpcoll import _exchange
from lpcoll._exchange import Exchanger, allreduce, refusal


def all_plans(store, rank, size, gpu):
    comm = connect(store, rank, size, algorithm="direct")
    place = HOST if rank == 2 else gpu  # which shows that both write the same slots
    dtypes_served = gpu.has_dtype(BFLOAT16)
    plans = [
        p for p in PLANS if dtypes_served or all(BFLOAT16 not in a for c in p for a in c.arrays)
    ]
    for part in (comm.split(0 if rank == 0 else None), comm):
        for cases in plans if part else []:
            with gpu.side_stream():
                check_against_direct(part, Exchanger(part), cases, place)
    assert gpu.warnings == []


def test_bits_residuals_and_errors_are_those_of_direct(gpu):
    run_ranks(all_plans, 3, gpu)


def packed_arrays(store, rank, size, gpu):
    comm = connect(store, rank, size)
    for way in ("direct", "exchange"):
        check_packed(comm, way, place=HOST if rank == 2 else gpu)


def test_packed_arrays_have_the_hosts_bits(standin):
    run_ranks(packed_arrays, 3, standin)


def queue_phases(gpu, plan, nonces, buffers):
    """With nothing in between, so the buffers hold what an earlier exchange received."""
    sent, received, row, rows = map(address, buffers)
    exchange, stream = plan.start(nonces), gpu.current_stream()
    exchange.encode(sent, stream)
    exchange.reduce(received, row, stream)
    exchange.decode(rows, stream)
    return exchange


def counting(store, rank, size, gpu):
    comm, counts = connect(store, rank, size), []
    buckets = [Case("allreduce", bucket(dtype, True)) for dtype in (np.float32, BFLOAT16)]
    for cases in (buckets, PLANS[8], PLANS[9]):
        arrays = [Operands(case, 0, rank, size, gpu) for case in cases]
        plan, nonces = Exchanger(comm).plan([a.call(_exchange) for a in arrays]), [1] * len(cases)
        came = {"reduce": np.empty(0, np.uint8), "decode": np.empty(0, np.uint8)}
        carry(comm, plan, nonces, gpu, came.__setitem__)
        sent, row = buffer(gpu, plan.send_bytes), buffer(gpu, plan.row_bytes)
        buffers = sent, gpu.array(came["reduce"]), row, gpu.array(came["decode"])

        before = gpu.counters()
        with gpu.stalled():  # so any wait would last for ever
            plan = Exchanger(comm).plan([a.call(_exchange) for a in arrays])
            plan.compare().wait()
            exchange = queue_phases(gpu, plan, nonces, buffers)
            assert not exchange.test()
            queued = gpu.counters(before)
        assert (queued.synchronizations, queued.waits) == (0, 0)
        assert (queued.pinned_bytes, queued.device_bytes, queued.context_depth) == (0, 0, 0)
        assert max(exchange.relative_errors()) > 0
        ran = gpu.counters(before)
        assert ran.bytes_to_host + ran.bytes_to_device < 300 * ran.jobs  # jobs and reports only
        assert (ran.launches, ran.copies) == (queued.on_callers_streams, 0)
        counts.append(ran.launches)
    return counts


def test_a_phase_is_one_launch_and_the_host_never_waits(standin):
    assert run_ranks(counting, 2, standin) == [[3, 2, 2]] * 2


def running_ahead(store, rank, size, gpu):
    exchanger, original = Exchanger(connect(store, rank, size)), values(0, 300, np.float32)
    assert refusal("int4", "float32", 0) is None
    held = []
    for _ in range(3):
        arrays = [gpu.array(original * (1 + index)) for index in range(20)]
        row = buffer(gpu, 1024)
        with gpu.stalled():
            for x in arrays:  # each exchange is dropped before its jobs have been read
                plan = exchanger.plan([allreduce(x, codec="int4")])
                queue_phases(gpu, plan, [1], [row] * 4)
                gc.collect(0)
        for index, x in enumerate(arrays):
            assert_same_bits(gpu.numpy(x), lpcoll.quantize(original * (1 + index), "int4"))
        held.append(
            hasattr(gpu, "counters") and (gpu.counters().events, gpu.counters().pinned_bytes)
        )
    assert held[0] == held[1] == held[2]


def test_pinned_memory_is_reused_only_once_the_gpu_is_done_with_it(gpu):
    run_ranks(running_ahead, 1, gpu)


def growing(store, rank, size, gpu):
    exchanger = Exchanger(connect(store, rank, size))
    plan = exchanger.plan([allreduce(gpu.empty((256 * TILE,), np.float32), codec="int8")])
    row, before = gpu.empty((plan.row_bytes,), np.uint8), gpu.counters()
    with gpu.stalled():
        for _ in range(150):
            queue_phases(gpu, plan, [1], [row] * 4)
        return gpu.counters(before).pinned_bytes


def test_the_pool_grows_rather_than_waits(standin):
    assert run_ranks(growing, 1, standin) == [4 * 2**20]


# ---- Refusals and failures ----


def refusing(store, rank, size, gpu):
    exchanger, x = Exchanger(connect(store, rank, size)), gpu.array(np.ones(64, np.float32))
    elsewhere = gpu.array(np.ones(64, np.float32), device=1)
    for calls, words in [
        ([allreduce(x, codec="int8:refine=1")], "no GPU kernel serves codec int8:refine=1"),
        ([allreduce(gpu.array(np.ones(9)))], "no GPU kernel serves codec exact on float64"),
        ([allreduce(x, op="max")], "no GPU kernel .* op max"),
        ([allreduce(x[::2])], "contiguous"),
        ([allreduce(x, codec="int8", feedback=lpcoll.ErrorFeedback())], "on its GPU already"),
        ([allreduce(x), allreduce(np.ones(9, np.float32))], "all on one GPU"),
        ([allreduce(x), allreduce(elsewhere)], "all on one GPU"),
    ]:
        with pytest.raises(ValueError, match=words):
            exchanger.plan(calls)
    exchange = exchanger.plan([allreduce(x)]).start([1])
    with gpu.side_stream(), gpu.capturing(), pytest.raises(ValueError, match="being captured"):
        exchange.encode(0, gpu.current_stream())
    assert "there is no GPU 7" in refusal("int8", "float32", 7)
    gpu.switches.wrong_bytes = True
    assert "the kernels are not used on GPU 0" in refusal("int5", "float32", 0)


def test_refusals_give_their_reason(standin):
    run_ranks(refusing, 1, standin)


def without_kernels(store, rank, size, gpu):
    return refusal("exact", "float32", 0)


def test_kernels_that_are_switched_off_are_a_reason(standin):
    (reason,) = run_ranks(without_kernels, 1, standin, env={"LPCOLL_CUDA_KERNELS": "0"})
    assert "LPCOLL_CUDA_KERNELS" in reason


def failing(store, rank, size, gpu, how):
    comm = connect(store, rank, size)
    carrier = comm.split(0)
    plan = Exchanger(comm).plan([allreduce(gpu.array(np.ones(999, np.float32)), codec="int8")])
    buffers = [buffer(gpu, 4096)] * 4

    def spoil(phase, data):
        if (phase, rank) == ("reduce", 0):
            data[53] = 1  # in the size of the first payload

    def fail():
        if how == "payload":
            carry(carrier, plan, [1], gpu, spoil)
        elif rank == 0:
            with gpu.stalled():
                queue_phases(gpu, plan, [1], buffers).relative_errors()
        elif how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            gpu.fail("cuLaunchKernel", ILLEGAL_ADDRESS)
            queue_phases(gpu, plan, [1], buffers)

    store.barrier("planned", rank, size)
    with pytest.raises(lpcoll.Error) as caught:
        fail()
    return caught.value


@pytest.mark.parametrize(
    ("how", "words"),
    [("payload", "malformed"), ("driver", "CUDA cannot launch a kernel"), ("kill", "lost rank 1")],
)
def test_a_failure_reaches_every_rank(standin, how, words):
    errors = run_ranks(failing, 2, standin, how, killed=[1] * (how == "kill"))
    assert (type(errors[0]), errors[0].rank) == (lpcoll.PeerError, 1)
    assert all(words in str(error) for error in errors if error)

"""Calls keep their place on the caller's stream, and end even if it never does."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest
from gpu_tools import TILE, assert_same_bits, connect, values_for
from harness import run_ranks

import lpcoll

COUNT = 5 * TILE


def warm_up(gpu, comm, codec):
    """A real driver may wait for every stream while it loads kernels or pins memory."""
    comm.allreduce(gpu.array(values_for(0, 2 * COUNT))[::2], codec=codec)


def behind_a_stalled_stream(store, rank, size, gpu, codec):
    comm = connect(store, rank, size)
    warm_up(gpu, comm, codec)
    inputs = [values_for(peer, 2 * COUNT) for peer in range(size)]
    with gpu.side_stream():
        late, x = gpu.array(inputs[rank]), gpu.array(np.zeros(2 * COUNT, np.float32))
        gpu.numpy(late)
        with gpu.stalled():
            gpu.copy(x, late)
            request = comm.iallreduce(x[::2], codec=codec, feedback=lpcoll.ErrorFeedback())
            store.barrier("submitted", rank, size)
            time.sleep(0.1)
            assert not request.test()
            store.barrier("tested", rank, size)
        request.wait()
    inputs[rank][::2] = lpcoll.simulate([each[::2] for each in inputs], codec, call=1)
    assert_same_bits(gpu.numpy(x), inputs[rank])  # on another stream, which has not waited


@pytest.mark.parametrize("codec", ["exact", "int8"])
def test_a_call_waits_for_the_stream_and_its_caller_does_not(gpu, codec):
    run_ranks(behind_a_stalled_stream, 2, gpu, codec)


def sends_behind_a_stalled_stream(store, rank, size, gpu):
    comm, peer = connect(store, rank, size), 1 - rank
    warm_up(gpu, comm, "exact")
    late = gpu.array(values_for(rank, COUNT))
    arrays = [gpu.array(np.zeros(COUNT, np.float32)) for _ in range(2)]
    gpu.numpy(late)
    with gpu.stalled():
        for x in arrays:
            gpu.copy(x, late)
        if rank == 0:  # the host's message is ready, but must not overtake
            requests = [comm.isend(arrays[0], 1), comm.isend(values_for(7, COUNT), 1)]
            requests += [comm.irecv(arrays[1][:100], 1, tag=1)]
            comm.recv(np.empty(1), 1, tag=2)  # so the one with tag 1 has arrived too
        else:
            comm.send(values_for(8, 100), 0, tag=1)
            comm.send(np.zeros(1), 0, tag=2)
            requests = [comm.irecv(x, 0) for x in arrays]
        time.sleep(0.1)
        assert not any(request.test() for request in requests)
        store.barrier("tested", rank, size)
    for request in requests:
        request.wait()
    if rank == 0:
        assert_same_bits(gpu.numpy(arrays[1])[:100], values_for(8, 100))
    else:
        assert_same_bits(gpu.numpy(arrays[0]), values_for(peer, COUNT))
        assert_same_bits(gpu.numpy(arrays[1]), values_for(7, COUNT))
    comm.barrier()


def test_messages_wait_for_the_stream_and_keep_their_order(gpu):
    run_ranks(sends_behind_a_stalled_stream, 2, gpu)


def sends_past_a_stalled_stream(store, rank, size, gpu):
    comm, tags = connect(store, rank, size), range(100)
    warm_up(gpu, comm, "exact")
    counts = [COUNT if tag % 10 == 0 else 10_000 for tag in tags]
    start = (lambda x, tag: comm.irecv(x, 0, tag)) if rank else lambda x, tag: comm.isend(x, 1, tag)
    arrays = [gpu.array(values_for(tag + rank, counts[tag])) for tag in tags]
    gpu.numpy(arrays[-1])
    with gpu.stalled():
        requests = [start(arrays[tag], tag) for tag in tags]
        for count in (1, COUNT):
            x = values_for(rank, count)
            start(x, -1).wait()
            assert_same_bits(x, values_for(0, count))
        assert not any(request.test() for request in requests)
        store.barrier("passed", rank, size)
        if rank == 1:  # small sends do not wait for the receiver's stream, even beyond the bound
            store.get("small ones sent")
    for tag in tags:
        if counts[tag] < COUNT:
            requests[tag].wait()
    store.set("small ones sent", b"")
    for tag in tags:
        requests[tag].wait()
        assert_same_bits(gpu.numpy(arrays[tag]), values_for(tag, counts[tag]))


def test_a_message_that_awaits_its_stream_holds_up_no_other_tag(gpu):
    run_ranks(sends_past_a_stalled_stream, 2, gpu, env={"LPCOLL_EARLY_MIB": "0"})


def never_finishing(store, rank, size, gpu, ending):
    timeout = 1 if "timeout" in ending and rank == 0 else 120
    warm = connect(store, rank, size, generation=1)
    warm_up(gpu, warm, "int8")
    values, feedback = values_for(rank, COUNT), lpcoll.ErrorFeedback()
    warm.allreduce(gpu.array(values), codec="int8", feedback=feedback)
    comm = connect(store, rank, size, timeout=timeout)
    x = gpu.array(values)
    if rank == 1:
        with pytest.raises(lpcoll.Error) as caught:
            comm.send(values, 0) if "recv" in ending else comm.allreduce(values, codec="int8")
        assert caught.value.rank == 0
        return
    expected = {
        "interrupt": pytest.raises(KeyboardInterrupt),
        "abort": pytest.raises(lpcoll.Error, match="aborted"),
    }.get(ending, pytest.raises(lpcoll.TimeoutError, match=r"rank 0 has waited .* CUDA stream"))
    if ending == "interrupt":
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    elif ending == "abort":
        threading.Timer(0.3, comm.abort).start()
    with gpu.stalled(), expected:
        comm.recv(x) if "recv" in ending else comm.allreduce(x, codec="int8", feedback=feedback)
    if "recv" not in ending:
        assert not feedback.state_dict()["residuals"][0].any()
    # Anything left on a stream of lpcoll's would run during this call.
    lpcoll.encode(x, "exact")
    assert_same_bits(gpu.numpy(x), values)


@pytest.mark.parametrize("ending", ["timeout", "recv timeout", "interrupt", "abort"])
def test_a_stream_that_never_finishes(gpu, ending):
    run_ranks(never_finishing, 2, gpu, ending)


def interrupted_without_a_network(store, rank, size, gpu):
    x = gpu.array(values_for(0, 100))
    lpcoll.quantize(x, "int8")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with gpu.stalled(), pytest.raises(KeyboardInterrupt):
        lpcoll.quantize(x, "int8")


def test_ctrl_c_ends_a_quantize_too(gpu):
    run_ranks(interrupted_without_a_network, 1, gpu)


def beside_a_capture(store, rank, size, gpu):
    comm, values = connect(store, rank, size), values_for(rank, COUNT)
    x, doomed = gpu.array(values), lpcoll.ErrorFeedback()
    comm.allreduce(gpu.array(values), feedback=doomed)
    with contextlib.ExitStack() as capture:
        with gpu.stalled():
            request = comm.iallreduce(x, codec="int8")
            with gpu.side_stream():
                capture.enter_context(gpu.capturing())
        request.wait()
        del doomed
        with pytest.raises(ValueError, match="being captured"):  # on the default stream
            comm.allreduce(x)
    assert_same_bits(gpu.numpy(comm.allreduce(x)), lpcoll.simulate([values], "int8", call=1))


def test_a_call_goes_on_while_another_stream_is_captured(standin):
    run_ranks(beside_a_capture, 1, standin)

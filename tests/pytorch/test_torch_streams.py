"""The order of work on CUDA's streams, which are played here by stand-ins that keep a log."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from torch_ranks import dist, on_ranks, torch

from lpcoll.torch._common import cuda
from lpcoll.torch._common.rider import Rider
from lpcoll.torch._common.work import Work
from lpcoll.torch._hooks import group_transport, own_transport
from lpcoll.torch._hooks.calls import Call
from lpcoll.torch._hooks.carriers import Carrier
from lpcoll.torch._hooks.local_groups import LocalGroup
from lpcoll.torch._hooks.own_transport import OwnTransport
from lpcoll.torch._hooks.routes import ShardedRoute

GPU = torch.device("cuda", 1)


class Streams(torch.utils._python_dispatch.TorchDispatchMode):
    """Logs (stream, event) for torch's operations, and for waits."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log, self.current = [], self.new("main")
        monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: self.new("side"))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.switch)

    def new(self, name):
        return SimpleNamespace(
            name=name,
            wait_stream=lambda other: self.log.append((name, f"waits for {other.name}")),
            synchronize=lambda: self.log.append((name, "synchronize")),
        )

    @contextlib.contextmanager
    def switch(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def noting(self, event, result=None):
        def call(*_, **__):
            self.log.append((self.current.name, event))
            return result

        return call

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.noting("kernels")()
        return function(*arguments, **keywords or {})

    def take(self):
        log, self.log = self.log, []
        return [entry for entry, _ in itertools.groupby(log)]


@pytest.fixture
def streams(monkeypatch):
    return Streams(monkeypatch)


def test_a_local_groups_steps_neither_read_the_device_nor_hold_up_the_backward_pass(
    streams, monkeypatch
):
    work = SimpleNamespace(wait=streams.noting("waits for NCCL"))
    nccl = SimpleNamespace(
        _reduce_scatter_base=streams.noting("reduce-scatter", work),
        _allgather_base=streams.noting("all-gather", work),
    )
    stats = SimpleNamespace(bytes_sent=0, relative_error=0)
    request = SimpleNamespace(stats=streams.noting("the CPU waits for lpcoll", stats))
    monkeypatch.setattr(own_transport, "submit_any", streams.noting("lpcoll", request))
    comm = SimpleNamespace(rank=0, size=2)
    comm._handle = SimpleNamespace(set_nonce=lambda nonce: None)
    local_group = LocalGroup(lambda members: nccl, [[0, 1], [2, 3]], 0)
    route = ShardedRoute(OwnTransport(comm, [0, 2]), torch.device("meta"), local_group)
    route._side = cuda.SideStream(GPU)
    # Meta tensors have no values, so reading one on the host fails.
    gradients = [torch.empty(count, dtype=torch.bfloat16, device="meta") for count in (7, 64)]
    rider = Rider(np.ones((2, 4)))
    call = Call("allreduce", "key", 1, gradients, ["int8"] * 2, [None] * 2, "avg", rider=rider)

    with streams:
        transfer = route.start([call])
        started = streams.take()
        transfer.finish()
    assert {stream for stream, _ in started} == {"side"}
    assert [event for _, event in started] == [
        *("waits for main", "kernels", "reduce-scatter", "waits for NCCL", "kernels", "lpcoll")
    ]
    assert streams.take() == [
        ("side", "waits for main"),
        ("side", "the CPU waits for lpcoll"),
        *(("side", event) for event in ("kernels", "all-gather", "waits for NCCL", "kernels")),
        ("main", "waits for side"),
    ]


def test_an_exchange_on_nccl_is_enqueued_whole_on_a_side_stream(streams, monkeypatch):
    def phase(name):
        return lambda *arguments: streams.log.append((arguments[-1], name))

    work = SimpleNamespace(wait=streams.noting("waits for NCCL"))
    nccl = SimpleNamespace(
        rank=lambda: 0,
        size=lambda: 2,
        alltoall_base=streams.noting("all-to-all", work),
        _allgather_base=streams.noting("all-gather", work),
    )
    sizes = dict.fromkeys(["send_bytes", "recv_bytes", "row_bytes", "scatters", "gathers"], 16)
    plan = SimpleNamespace(
        **sizes,
        **{name: [16] for name in ("send_splits", "recv_splits", "bytes_sent")},
        compare=lambda: SimpleNamespace(wait=streams.noting("the ranks agree")),
        start=lambda _: SimpleNamespace(**{n: phase(n) for n in ("encode", "reduce", "decode")}),
    )
    exchanger = SimpleNamespace(plan=lambda calls: plan)
    monkeypatch.setattr(group_transport, "Exchanger", lambda *_: exchanger)
    monkeypatch.setattr(cuda, "stream_handle", lambda device: streams.current.name)
    watch = SimpleNamespace(guard=contextlib.nullcontext)
    axis = SimpleNamespace(comm=None, names=[0, 1])
    transport = group_transport.GroupTransport(Carrier(nccl), torch.device("meta"), watch, axis)
    transport._side = cuda.SideStream(GPU)
    call = Call("allreduce", "key", 1, [torch.empty(64, device="meta")], ["int8"], [None])
    streams.take()

    with streams:
        transfer = transport.start([call])
        started = streams.take()
        transfer.finish()
    assert {stream for stream, _ in started} == {"side"}  # which owns the buffers too
    assert [event for _, event in started if event != "kernels"] == [
        *("waits for main", "encode", "the ranks agree", "all-to-all", "waits for NCCL"),
        *("reduce", "all-gather", "waits for NCCL", "decode"),
    ]
    assert streams.take() == [("main", "waits for side")]


def test_a_work_is_complete_once_its_copies_are(streams, monkeypatch):
    monkeypatch.setattr("lpcoll.torch._common.work.gpus_of", lambda tensors: [GPU])
    request = SimpleNamespace(wait=streams.noting("lpcoll"))
    work = Work([request], [], [streams.noting("copy")])
    work.wait()
    assert [event for _, event in streams.take()] == ["lpcoll", "copy", "synchronize"]
    work.wait()
    assert streams.take() == []


@on_ranks(1, backend="lpcoll")
def test_the_backend_can_be_bound_to_a_gpu_and_keeps_objects_on_the_cpu():
    group = dist.new_group(device_id=GPU)
    assert dist.get_backend_config(group) == "cpu:lpcoll,cuda:lpcoll"
    assert dist.Backend.default_device_backend_map["cuda"] == "nccl"
    objects = [None]
    dist.all_gather_object(objects, "mine", group=group)
    assert objects == ["mine"]

"""The share of a step that waited for communication, against sleeps of a known length."""

import dataclasses
import functools
import pickle
import time
from types import SimpleNamespace

import pytest
from harness.logs import collect_logs
from torch_models import WIDTH, flat_sharded, mlp, sharded, train_wide
from torch_ranks import dist, from_all_ranks, on_ranks, torch

from lpcoll.torch import HookStats, compress
from lpcoll.torch._hooks import step_clock
from lpcoll.torch._hooks.step_clock import StepClock

DDP = torch.nn.parallel.DistributedDataParallel
GPU = torch.device("cuda", 0)
PAUSE = 0.15

MODELS = {"ddp": lambda: DDP(mlp(WIDTH)), "fsdp2": sharded, "fsdp1": flat_sharded}


def layers_of(model):
    return [each for each in model.modules() if isinstance(each, torch.nn.Linear)]


def sleep_in_backward(layer, seconds):
    """Just before the layer's gradients are computed."""

    def hook(module, inputs, output):
        output.register_hook(lambda _: time.sleep(seconds))

    layer.register_forward_hook(hook)


def timed_steps(model, state, before_step=lambda: None):
    """Return the stats of three steps, whose time they must agree with."""
    train_wide(model, range(1))
    assert state.stats().step_seconds == state.stats().wait_share == 0
    start = time.perf_counter()
    for _ in range(3):
        before_step()
        train_wide(model, range(1))
    seconds, stats = (time.perf_counter() - start) / 3, state.stats()
    assert stats.step_seconds == pytest.approx(seconds, rel=0.25), (stats, seconds)
    assert stats.wait_share == pytest.approx(stats.wait_seconds / stats.step_seconds)
    return stats


def check_that_rank_0_waited_a_pause(stats):
    """Rank r has slept for r + 1 pauses. A busy machine adds to the waits of both."""
    assert stats.step_seconds - stats.wait_seconds > 0.95 * PAUSE * (1 + dist.get_rank()), stats
    early, late = from_all_ranks(stats.wait_seconds)
    assert early - late == pytest.approx(PAUSE, rel=0.6)


@pytest.mark.torch_slow
@pytest.mark.parametrize("transport", ["auto", "process_group"])
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
def test_the_wait_for_a_late_ranks_gradients_counts_and_computing_does_not(kind, transport):
    model = MODELS[kind]()
    state = compress(model, "exact", transport=transport)
    sleep_in_backward(layers_of(model)[0], PAUSE * (1 + dist.get_rank()))
    check_that_rank_0_waited_a_pause(timed_steps(model, state))


@pytest.mark.torch_slow
@pytest.mark.parametrize(
    ("kind", "options"), [("fsdp2", {}), ("fsdp2", {"weight_codec": "int8"}), ("fsdp1", {})]
)
@on_ranks(2)
def test_the_wait_for_a_late_ranks_weights_counts(kind, options):
    model = MODELS[kind]()
    state = compress(model, "int8", **options)
    load_data = functools.partial(time.sleep, PAUSE * (1 + dist.get_rank()))
    check_that_rank_0_waited_a_pause(timed_steps(model, state, load_data))


@pytest.mark.torch_slow
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
def test_a_late_rank_is_named_even_if_the_others_wait_for_it_in_the_process_group(kind):
    warnings, model = collect_logs(), MODELS[kind]()
    compress(model, "int8")
    for _ in range(100):
        time.sleep(PAUSE * dist.get_rank())
        train_wide(model, range(1))
        if named := from_all_ranks([w for w in warnings if "straggler" in w])[0]:
            break
    assert len(named) == 1
    assert "rank 1 on" in named[0]


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp2", marks=pytest.mark.torch_slow)])
@on_ranks(2)
def test_a_call_that_runs_beside_the_backward_pass_does_not_count(kind):
    """Rank 0's first call lasts until rank 1 joins it, and meanwhile rank 0 computes."""
    layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, 600), *mlp(600, 2))
    if kind == "ddp":
        model = DDP(layers, bucket_cap_mb=0.5)
    else:
        model = sharded(model=layers, reshard_after_forward=False)
    state = compress(model, "exact")
    sleep_in_backward(layers[1 + dist.get_rank()], 2 * PAUSE)
    stats = timed_steps(model, state)
    assert stats.step_seconds > 2 * PAUSE
    assert stats.wait_share < 0.4


@on_ranks(1)
def test_times_change_neither_equality_nor_what_is_stored():
    model = DDP(mlp(WIDTH))
    state = compress(model, "int8")
    train_wide(model, range(3))
    stats = state.stats()
    assert stats.step_seconds > stats.wait_seconds > 0
    untimed = HookStats(*dataclasses.astuple(stats)[:4])
    assert (stats, hash(stats)) == (untimed, hash(untimed))
    assert pickle.loads(pickle.dumps(stats)).wait_share == stats.wait_share
    assert not [key for key in state.state_dict() if "seconds" in key or "wait" in key]


class ImitatedGpu:
    """One stream with a time of its own. Its events can be read only once it has caught up."""

    def __init__(self, monkeypatch):
        self.time, self.done_until, self.is_capturing = 0.0, -1.0, False
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(torch.cuda, "Event", self._event)

    def _event(self, enable_timing):
        assert enable_timing
        event = SimpleNamespace(query=lambda: event.time <= self.done_until)

        def elapsed_time(end):
            assert event.query()
            assert end.query()
            return 1e3 * (end.time - event.time)

        event.elapsed_time = elapsed_time  # and it has no synchronize()
        return event

    def record_event(self, event):
        assert not self.is_capturing
        event.time = self.time
        return event


def test_on_a_gpu_the_streams_time_counts_once_it_is_known(monkeypatch):
    def step(computing, waiting):
        gpu.time += computing
        with clock, clock:
            gpu.time += waiting
        clock.end_step()

    gpu, clock = ImitatedGpu(monkeypatch), StepClock()
    clock.device = GPU
    for computing, waiting in ((50, 50), (3, 1), (1, 3)):
        step(computing, waiting)
    assert clock.recent() == (0, 0)
    gpu.done_until = 107.5
    assert clock.recent() == (4, 1)
    gpu.done_until = float("inf")
    assert clock.recent() == (4, 2)

    gpu.is_capturing = True
    with clock:
        gpu.is_capturing = False
    for _ in range(step_clock.RECENT_STEPS):
        step(9, 1)
    assert clock.recent().share == pytest.approx(0.1)
    assert clock.total() == (108, 14)


@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
def test_on_a_gpu_a_streams_wait_for_the_gradients_counts(kind):
    """The CPU waits for nothing here. The stream loses a second where it would wait for NCCL."""

    def lose_a_second(*_):
        gpu.time += 1

    def before(owner, name):
        method = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (lose_a_second(), method(*arguments))[1])

    gpu, model = ImitatedGpu(pytest.MonkeyPatch()), MODELS[kind]()
    StepClock.is_on_gpu = True
    if kind == "ddp":
        from lpcoll.torch._common.cuda import SideStream

        SideStream.merge, waits = lose_a_second, 1
    elif kind == "fsdp2":
        from lpcoll.torch._hooks.fsdp import find_units

        for unit in find_units(model):
            before(unit, "post_backward")
        before(unit, "finalize_backward")
        waits = 4
    else:
        type(torch.cpu.current_stream()).wait_stream = lambda stream, other: (
            other is model._post_backward_stream and stream is not other and lose_a_second()
        )
        waits = 1
    state = compress(model, "int8", transport="process_group")
    for _ in range(3):
        gpu.time += 10
        train_wide(model, range(1))
    assert state.stats().step_seconds == 0
    gpu.done_until = gpu.time
    assert (state.stats().step_seconds, state.stats().wait_seconds) == (10 + waits, waits)

"""lpcoll's calls in torch's profiler, and a group's statistics."""

import json
import re
import tempfile
import time

import pytest
from torch_models import WIDTH, flat_sharded, mlp, sharded, train_wide
from torch_ranks import dist, on_ranks, torch

from lpcoll.torch import compress

DDP = torch.nn.parallel.DistributedDataParallel
LAYER_BYTES = 4 * (WIDTH * WIDTH + WIDTH)
PAUSE = 0.3


def calls_in(profile):
    """Return (collective, codec, bytes) of each call, on which both of torch's views agree."""
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as exported:
            traced = [event.get("name", "") for event in json.load(exported)["traceEvents"]]
    averaged = [row.key for row in profile.key_averages() for _ in range(row.count)]
    found = [
        sorted((m[1], m[2], int(m[3])) for m in map(pattern.fullmatch, names) if m)
        for pattern in [re.compile(r"lpcoll (\w+)\((.+), (\d+) B\)")]
        for names in (traced, averaged)
    ]
    assert found[0] == found[1]
    return found[0]


def span_of(profile, prefix):
    (event,) = (each for each in profile.events() if each.name.startswith(prefix))
    return event.time_range


@on_ranks(2)
def test_the_hooks_show_each_call_with_its_codec_and_bytes():
    padded = 4 * (WIDTH + 1) * (WIDTH + 1)  # a layer of FSDP2, whose rows divide by two
    gathers = [("all_gather", "int12", padded // 2)] * 5  # the root's stay for the backward pass
    cases = [
        (lambda: DDP(mlp(WIDTH)), {}, [("all_reduce", "int8", 3 * LAYER_BYTES)]),
        (sharded, {"weight_codec": "int12"}, gathers + [("reduce_scatter", "int8", padded)] * 3),
        (
            lambda: flat_sharded(use_orig_params=False),
            {},
            [("reduce_scatter", "int8", LAYER_BYTES)] * 3,
        ),
    ]
    for transport in ("auto", "process_group"):
        for make, options, expected in cases:
            model = make()
            compress(model, "int8", transport=transport, **options)
            train_wide(model, range(1))
            with torch.profiler.profile() as profile:
                train_wide(model, range(1))
            assert calls_in(profile) == expected


@pytest.mark.torch_slow
@on_ranks(2)
def test_a_hooks_call_lasts_until_it_completes_and_not_until_the_step_waits():
    """The last layer's call starts, rank 1 joins it late, and then both compute for long."""

    def pause(name, seconds):
        def hook(_):
            with torch.profiler.record_function(name):
                time.sleep(seconds)

        return hook

    model = DDP(torch.nn.Sequential(torch.nn.Linear(WIDTH, 600), mlp(600, 1)), bucket_cap_mb=0.5)
    compress(model, "int8", overrides={"0.*": "bf16"})
    train_wide(model, range(2))
    model.module[1][0].bias.register_hook(pause("late", PAUSE * dist.get_rank()))
    model.module[0].bias.register_hook(pause("computing", 3 * PAUSE))
    with torch.profiler.profile() as profile:
        dist.barrier()
        train_wide(model, range(1))
    call, computing = span_of(profile, "lpcoll all_reduce(int8"), span_of(profile, "computing")
    assert call.start < computing.start
    assert call.end < computing.end
    if dist.get_rank() == 0:
        assert call.elapsed_us() > PAUSE / 2 * 1e6


@on_ranks(2, backend="lpcoll")
def test_the_backend_names_the_codec_that_the_core_applies():
    group = dist.new_group(pg_options={"codec": "int8", "lossy": ["all_reduce", "all_to_all"]})
    sums = dist.new_group(pg_options={"codec": "int8"})
    cases = [
        (group, "all_reduce", lambda x: dist.all_reduce(x, group=group)),
        (group, "all_reduce", lambda x: dist.all_reduce(x, dist.ReduceOp.MAX, group)),
        (group, "broadcast", lambda x: dist.broadcast(x, 0, group)),
        (group, "all_to_all", lambda x: dist.all_to_all_single(x.clone(), x, group=group)),
        (group, "all_gather", lambda x: dist.all_gather([x.clone(), x.clone()], x, group)),
        (sums, "reduce_scatter", lambda x: sums._reduce_scatter_base(x[::2].clone(), x).wait()),
    ]
    expected = []
    with torch.profiler.profile() as profile:
        for each, collective, call in cases:
            for count in (4094, 4096, 8190, 8192):
                for x in (torch.randn(count), torch.ones(count, dtype=torch.int32)):
                    call(x)
                    codec = "int8" if each.stats().bits_per_value < 32 else "exact"
                    expected.append((collective, codec, 4 * count))
    assert calls_in(profile) == sorted(expected)
    assert sum(codec == "int8" for _, codec, _ in expected) == 3 + 1 + 3


@pytest.mark.torch_slow
@on_ranks(2, backend="lpcoll")
def test_a_receive_lasts_until_its_message_has_come():
    x = torch.ones(3)
    with torch.profiler.profile() as profile:
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(PAUSE)
            dist.send(x, 0)
            return
        work = dist.irecv(x, 1)
        with torch.profiler.record_function("computing"):
            time.sleep(3 * PAUSE)
        work.wait()
    call = span_of(profile, "lpcoll recv(exact, 12 B)")
    assert call.elapsed_us() > PAUSE / 2 * 1e6
    assert call.end < span_of(profile, "computing").end


@on_ranks(2, backend="lpcoll")
def test_a_call_that_outlasts_its_profile_ends_with_it():
    """Otherwise torch would write its end into memory that it has freed."""
    from lpcoll.torch._common import profiling

    other, x = dist.new_group(), torch.ones(2)
    if dist.get_rank() == 1:
        dist.barrier(other)
        dist.all_reduce(x)
        return
    with torch.profiler.profile() as profile:
        work = dist.all_reduce(x, async_op=True)
        assert profiling._open
    assert not profiling._open
    assert [e.is_async for e in profile.events() if e.name.startswith("lpcoll")] == [True, True]
    dist.barrier(other)
    work.wait()
    assert x.tolist() == [2, 2]


@on_ranks(3, backend="lpcoll")
def test_each_group_has_its_own_statistics():
    pair = dist.new_group([0, 2], pg_options={"codec": "int8"})
    mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
    for group in (dist.group.WORLD, mesh.get_group()):
        before = group.stats().calls
        dist.all_reduce(torch.ones(30_000), group=group)
        assert group.stats().calls == before + 1
        assert len(group.peer_stats()) == 3
    if dist.get_rank() != 1:
        time.sleep(PAUSE * pair.rank())
        dist.all_reduce(torch.randn(30_000), group=pair)
        stats, peer = pair.stats(), pair.peer_stats()[1 - pair.rank()]
        assert stats.calls == 1
        assert peer.bytes_sent == stats.bytes_sent == pytest.approx(30_000, rel=0.15)
        if pair.rank() == 0:
            assert min(stats.seconds, stats.wait_seconds, peer.wait_seconds) > PAUSE / 3

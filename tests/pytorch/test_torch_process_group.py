"""transport="process_group" over Gloo, against `direct` on lpcoll's own transports."""

import contextlib
import copy
import logging
import math
import os
import signal
import threading

import pytest
from harness.logs import collect_logs
from torch_models import (
    WIDTH,
    Branches,
    backward,
    check_one_inf_skips_one_step,
    local_values,
    loss,
    mlp,
    reference_gradients,
    saved_and_loaded,
    sharded,
    train,
)
from torch_ranks import (
    Recorder,
    dist,
    flat,
    from_all_ranks,
    on_ranks,
    record_group_calls,
    torch,
    treat_gloo_as_nccl,
)

import lpcoll
from lpcoll.torch import HookState, _groups, compress
from lpcoll.torch._hooks import buckets, watch

DDP = torch.nn.parallel.DistributedDataParallel
GROUP, DIRECT = {"transport": "process_group"}, {"algorithm": "direct"}
EXCHANGE = [("alltoall_base", torch.uint8), ("_allgather_base", torch.uint8)]
SWAP = [("recv", torch.uint8), ("send", torch.uint8)]  # in this order, a link works both ways
BOUNDED = "adaptive:tol=0.01"  # whose size has no useful bound
slow = pytest.mark.torch_slow


def use_small_batches():
    """Each layer of `mlp` is then a call."""
    buckets._BATCH_VALUES = buckets._FIRST_BATCH_VALUES = 9000


def bits(model):
    return flat(getattr(p, "to_local", p.clone)() for p in model.parameters()).view(torch.uint8)


def assert_same(first, second):
    """Of two models, each with its state."""
    assert torch.equal(bits(first[0]), bits(second[0]))
    saved = [state.state_dict() for _, state in (first, second)]
    torch.testing.assert_close(*(each.pop("residuals") for each in saved), rtol=0, atol=0)
    assert saved[0] == saved[1]
    errors = [state.stats().relative_error for _, state in (first, second)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


def train_alike(runs, codecs):
    """Two steps for each codec. Half way, the runs swap their checkpoints."""
    for index, codec in enumerate(codecs):
        for model, state in runs:
            state.codec = codec
            train(model, range(2 * index, 2 * index + 2))
        assert_same(*runs)
        if index == len(codecs) // 2:
            saved = saved_and_loaded([state.state_dict() for _, state in runs])
            for (_, state), theirs in zip(runs, reversed(saved), strict=True):
                state.load_state_dict(theirs)


@contextlib.contextmanager
def logged():
    lines, handler, logger = [], logging.Handler(), logging.getLogger("lpcoll")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


# ---- Results ----

CODECS = ["int8", "adaptive:bits=4", "int4:rounding=stochastic", "e4m3:rounding=dither", "exact"]
HYBRID = {"overrides": {"1.weight": "bf16", "2.bias": "int6"}, "warmup_steps": 1}


@pytest.mark.parametrize("hosts", ["abc", *(pytest.param(h, marks=slow) for h in ("aabb", "aaa"))])
@on_ranks(None)
def test_ddp_has_the_bits_of_direct_whatever_its_buckets(hosts):
    use_small_batches()
    if hosts != "abc":
        treat_gloo_as_nccl()
    for dtype, codecs in ((torch.float32, CODECS), (torch.bfloat16, CODECS[::4])):
        models = [DDP(mlp(WIDTH, 4).to(dtype), bucket_cap_mb=cap) for cap in (0.05, 25)]
        ways = zip(models, (GROUP, DIRECT), strict=True)
        train_alike([(m, compress(m, "int8", True, **HYBRID, **way)) for m, way in ways], codecs)


@pytest.mark.parametrize(
    ("hosts", "replicas"),
    [
        ("abcd", 2),
        *(
            pytest.param(*c, marks=slow)
            for c in [("abc", 1), ("aabb", 1), ("aabb", 2), ("aabb", 4)]
        ),
    ],
)
@on_ranks(None)
def test_fsdp_has_the_bits_of_direct(hosts, replicas):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def start(way):
        model = sharded(replicas, mp_policy=MixedPrecisionPolicy(dtype))
        weights = "int8:rounding=stochastic"
        return model, compress(model, "int8", True, weight_codec=weights, **HYBRID, **way)

    if hosts == "aabb":
        treat_gloo_as_nccl()
    for dtype, codecs in ((None, CODECS[1:]), (torch.bfloat16, CODECS[:1])):  # noqa: B007
        train_alike([start(GROUP), start(DIRECT)], codecs)


@pytest.mark.parametrize("like_nccl", [False, True])
@on_ranks(2, hosts="ab")
def test_a_bucket_is_two_collectives_and_they_start_during_backward(like_nccl):
    use_small_batches()
    if like_nccl:
        treat_gloo_as_nccl()
    model = DDP(mlp(layers=6), bucket_cap_mb=0.07)
    state = compress(model, "int8", **HYBRID, transport=" Process_Group ")
    train(model, range(2))
    before, calls, seen = state.stats(), record_group_calls(), []
    model.module[0].weight.register_hook(lambda _: seen.extend(calls))
    backward(model, 2)
    count = len(model._get_ddp_logging_data()["rebuilt_bucket_sizes"].split(","))
    assert 1 < count < 6
    assert calls == (EXCHANGE * count if like_nccl else SWAP * 2 * 6)  # there, for each call
    assert len(seen) >= 2

    sent, saved = (
        getattr(state.stats(), f) - getattr(before, f) for f in ("bytes_sent", "bytes_saved")
    )
    payload = (96 * 96 * (5 * 8.25 + 16) + 96 * (5 * 32 + 6.25)) / 8
    assert payload <= sent < 1.05 * payload
    assert sent + saved == 4 * len(flat(model.parameters()))


@on_ranks(2)
def test_other_users_of_the_group_and_ranks_that_have_joined():
    class Shared(torch.nn.Module):
        """Has a sparse bucket, unused parameters, and a collective in its backward pass."""

        def __init__(self):
            super().__init__()
            self.branches = Branches()
            self.words = torch.nn.Embedding(100, 96, sparse=True)

        def forward(self, words):
            x = self.branches.main(self.words(words))
            x.register_hook(lambda gradient: dist.all_reduce(gradient.sum(0)))
            return self.branches(x).square().mean()

    def run(way):
        model = DDP(Shared(), find_unused_parameters=True, bucket_cap_mb=0.03)
        compress(model, "int4", True, **way)
        for step in range(3):
            model.module.branches.use_extra = dist.get_rank() == step
            model(torch.tensor([dist.get_rank(), 5, step])).backward()
        joining = DDP(mlp(), bucket_cap_mb=0.03)
        compress(joining, "int4", True, **way)
        with joining.join(divide_by_initial_world_size=False):
            train(joining, range(2 + 2 * dist.get_rank()))
        found = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
        return flat([*found, *joining.parameters()])

    use_small_batches()
    assert torch.equal(run(GROUP), run(DIRECT))


@pytest.mark.parametrize("backend", ["gloo", "lpcoll"])
@on_ranks(2)
def test_one_inf_makes_every_rank_skip_one_step(backend):
    model = DDP(mlp())
    state = compress(model, "int8", True, **GROUP)
    check_one_inf_skips_one_step(model, model.module[1], state, lambda: flat(model.parameters()))
    model = sharded()
    state = compress(model, "int8", True, **GROUP)
    check_one_inf_skips_one_step(model, model[1], state, lambda: local_values(model))


@on_ranks(4, hosts="abcd")
def test_replicas_need_not_make_the_same_calls_within_their_shards():
    def run(way):
        model = sharded(2)
        compress(model, "int8", weight_codec="int8", **way)
        if dist.get_rank() >= 2:
            with torch.no_grad():
                loss(model, 0)
            model.reshard()
            model.set_requires_all_reduce(False)
            loss(model, 0).backward()
            model.set_requires_all_reduce(True)
        loss(model, 1).backward()
        return flat(p.grad.to_local() for p in model.parameters())

    treat_gloo_as_nccl()
    assert torch.equal(run({}), run(DIRECT))


# ---- The choice of transport ----


@on_ranks(1)
def test_what_the_process_group_cannot_do_is_refused_at_once():
    model, unit = DDP(mlp()), sharded()
    for target, options, message in (
        (model, {"codec": BOUNDED}, 'cannot be used.*transport="auto"'),
        (model, {"overrides": {"0.weight": "e5m2:scale=aps"}}, "cannot be used"),
        (model, {"algorithm": "ring"}, 'only the algorithm "direct"'),
        (unit, {"codec": BOUNDED}, "cannot be used"),
        (unit, {"weight_codec": BOUNDED}, "cannot be used"),
    ):
        with pytest.raises(ValueError, match=message):
            compress(target, **options, **GROUP)
    with pytest.raises(ValueError, match="process_group"):
        compress(model, transport="process-group")
    with pytest.raises(ValueError, match=r"lpcoll\.torch\.compress"):
        lpcoll.Communicator(**GROUP)

    for target in (model, unit):  # none of the above has left anything behind
        state = compress(target, "int8", **GROUP, **DIRECT)
        with pytest.raises(ValueError, match="cannot be used"):
            state.codec = BOUNDED
        with pytest.raises(ValueError, match="cannot be used"):
            state.load_state_dict(state.state_dict() | {"codec": BOUNDED})
        train(target, range(2))
        assert str(state.codec) == "int8"


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
@on_ranks(None)
def test_auto_takes_the_group_on_nccl_where_the_codec_allows(hosts):
    def exchanges(model):
        group_calls.clear(), own_calls.clear()
        backward(model, 0)
        torch.testing.assert_close(
            {name: p.grad for name, p in model.module.named_parameters()},
            reference_gradients(mlp(), 0),
            rtol=0,
            atol=2e-4,
        )
        names = [name for name, _ in group_calls + own_calls]
        return names.count("alltoall_base") + names.count("send")

    def start(*arguments, **options):
        model = DDP(mlp())
        with logged() as lines:
            state = compress(model, *arguments, **options)
        (line,) = (line for line in lines if "gradients go" in line)
        return model, state, line

    use_small_batches()
    group_calls, own_calls = record_group_calls(), []
    model, _, line = start("int8")
    assert (exchanges(model), line) == (0, "lpcoll: gradients go through lpcoll's own transports")

    own_calls = treat_gloo_as_nccl()
    for options in (DIRECT, {"transport": "tcp"}):
        model, _, line = start("int8", **options)
        assert (exchanges(model), "own transports" in line) == (0, True)

    model, state, line = start("int8")
    assert "through the process group where" in line
    assert ("among 2 ranks of each host" in line) == (hosts == "aabb")
    with logged() as lines:
        for codec, count in (("int8", 1), (BOUNDED, 0), ("adaptive:bits=8", 1), (BOUNDED, 0)):
            state.codec = codec
            assert exchanges(model) == count
    assert sum(f"{lpcoll.Codec(BOUNDED)} on torch.float32 goes" in line for line in lines) == 1

    model, state, _ = start("int8", overrides={"1.weight": BOUNDED})
    assert exchanges(model) == 2  # of the calls before and after that parameter's
    assert state.stats().bytes_saved > 0

    if dist.get_rank() == 1:  # as if it had no kernels
        lpcoll._exchange.refusal = lambda *_: "it has no kernels"
    assert exchanges(start("int8")[0]) == 0


# ---- Failures ----


@on_ranks(2)
def test_ranks_that_disagree_raise_and_the_group_stays_usable():
    @contextlib.contextmanager
    def mismatch(words):
        with pytest.raises(lpcoll.MismatchError, match=words) as raised:
            yield
        assert raised.value.rank == 1 - rank
        assert from_all_ranks(rank) == [0, 1]

    rank = dist.get_rank()
    with mismatch("transport"):
        HookState(DDP(mlp()), transport=["auto", "process_group"][rank])
    with mismatch("sizes"):
        compress(sharded(model=mlp(96 + 2 * rank)), **GROUP)
    with mismatch("overrides"):
        compress(sharded(), exact_below=4096 * rank, **GROUP)
    for model in (DDP(mlp()), sharded()):
        state = compress(model, "int8", **GROUP)
        train(model, range(3))
        state.codec = ["int8", "int4"][rank]
        with mismatch("disagree|differ"):
            backward(model, 3)


@on_ranks(4)
def test_replicas_that_disagree_raise_and_name_ranks_of_the_mesh():
    model = sharded(2, reshard_after_forward=False)
    compress(model, ["int8", "int4"][dist.get_rank() // 2], **GROUP)
    with pytest.raises(lpcoll.MismatchError) as raised:
        backward(model, 0)
    assert raised.value.rank == dist.get_rank() ^ 2


@pytest.mark.parametrize("odd_codec", ["int4", BOUNDED])
@on_ranks(4, hosts="aabb")
def test_one_rank_with_another_codec_makes_all_raise(odd_codec):
    treat_gloo_as_nccl()
    model = DDP(mlp())
    state = compress(model)
    for codec in (odd_codec, "int8"):
        state.codec = codec
        backward(model, 0)
    state.codec = odd_codec if dist.get_rank() == 3 else "int8"
    with pytest.raises(lpcoll.MismatchError):
        backward(model, 1)


@pytest.mark.parametrize("moment", ["before its call", "within its collective"])
@on_ranks(3, killed=[1])
def test_a_lost_rank_is_named_over_gloo(moment):
    model = DDP(mlp())
    compress(model, **GROUP)
    train(model, range(2))
    output = loss(model, 2)
    if dist.get_rank() == 1:
        lpcoll._exchange.Exchange.reduce = lambda *_: die()
        if moment == "before its call":
            die()
    with pytest.raises(lpcoll.PeerError) as raised:
        output.backward()
    assert raised.value.rank == 1


@pytest.mark.parametrize("kind", ["ddp", pytest.param("hsdp", marks=slow)])
@on_ranks(4, hosts="aabb", killed=[3])
def test_a_lost_rank_ends_the_wait_in_nccl_on_all_ranks(kind):
    watch._GRACE_SECONDS = 0.2
    calls = treat_gloo_as_nccl(hangs=True)
    model = DDP(mlp()) if kind == "ddp" else sharded(2, reshard_after_forward=False)
    state = compress(model, weight_codec=None if kind == "ddp" else "int8")
    train(model, range(2))
    dist.barrier()
    if dist.get_rank() == 3:  # once the ranks have agreed on the exchange
        lpcoll._exchange.Exchange.reduce = lambda *_: die()
    with pytest.raises(lpcoll.PeerError) as raised:
        train(model, range(2, 4))
    assert raised.value.rank == 3
    if kind == "ddp":
        assert ("abort", 0) in calls
    assert state.stats().steps == 2


@on_ranks(2, killed=[1])
def test_a_loss_after_backward_aborts_nccl_only_if_the_stream_is_stuck():
    watch._GRACE_SECONDS = 0.1
    treat_gloo_as_nccl()
    aborted, asked, is_stuck = threading.Event(), threading.Semaphore(0), []
    dist.ProcessGroupGloo.abort = lambda backend: aborted.set()
    watch.cuda.mark_stream = lambda device: lambda: asked.release() or not is_stuck
    model = DDP(mlp())
    compress(model)
    backward(model, 0)
    dist.barrier()
    if dist.get_rank() == 1:
        die()
    for _ in range(5):
        asked.acquire()
    assert not aborted.is_set()
    assert model.state_dict()
    assert copy.deepcopy(model.module).state_dict()

    is_stuck.append(True)
    with pytest.raises(lpcoll.PeerError) as raised:
        model.module.state_dict()  # which waits, since the optimizer's step may be enqueued
    assert raised.value.rank == 1
    aborted.wait()
    assert model.state_dict()  # of a user who knows


@pytest.mark.parametrize("lag", [3, math.inf])
@on_ranks(2)
def test_a_rank_leaves_only_after_its_last_collective_or_else_says_so(lag):
    queries = []
    watch._LINGER_SECONDS = 0.1 if lag == math.inf else 1000
    treat_gloo_as_nccl()
    warnings = collect_logs()
    comm = _groups.connect(dist.group.WORLD, torch.device("cpu"))
    if dist.get_rank() == 0:
        watch.cuda.mark_stream = lambda device: lambda: queries.append(None) or len(queries) > lag
        watch._GRACE_SECONDS = 0.1
        leaving = watch.Watch(
            comm, torch.device("cpu"), [Recorder(dist.group.WORLD, [], False)], None
        )
        with leaving.guard():
            pass
        del leaving
        assert len(queries) > 3
        assert any("abandoned the reductions" in each for each in warnings) == (lag == math.inf)
    dist.barrier()
    if dist.get_rank() == 1:
        failure = comm._handle.wait_for_failure(30 if lag == math.inf else 0)
        assert isinstance(failure, lpcoll.PeerError) == (lag == math.inf)


@on_ranks(2)
def test_ctrl_c_ends_a_wait_in_gloo_and_the_others_raise():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = DDP(mlp(), process_group=dist.new_group())
    compress(model, **GROUP)
    train(model, range(2))  # until DDP makes no collectives of its own
    reduce = lpcoll._exchange.Exchange.reduce

    def interrupt_and_go_on(*arguments):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        reduce(*arguments)

    def wait_and_go_on(*arguments):
        dist.barrier()
        reduce(*arguments)

    lpcoll._exchange.Exchange.reduce = [interrupt_and_go_on, wait_and_go_on][dist.get_rank()]
    if dist.get_rank() == 0:
        with pytest.raises(KeyboardInterrupt):
            backward(model, 0)
        dist.barrier()
    else:
        with pytest.raises(lpcoll.PeerError) as raised:
            train(model, range(2))
        assert raised.value.rank == 0

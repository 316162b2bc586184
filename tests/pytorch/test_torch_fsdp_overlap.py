"""FSDP2's collectives on the CPU run beside its computing, and change no result."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import time
from unittest import mock

import pytest
from torch_models import WIDTH, backward, local_values, loss, mlp, sharded, train
from torch_ranks import dist, flat, on_ranks, torch

import lpcoll
from lpcoll.torch import compress

slow = pytest.mark.torch_slow


def deep(replicas=1, model=None, **options):
    return sharded(replicas, model or mlp(WIDTH, layers=5), **options)


def local_gradients(model):
    return flat(p.grad.to_local() for p in model.parameters() if p.grad is not None)


@contextlib.contextmanager
def while_computing(layers, direction, action):
    """Call `action(index)` in the midst of each layer's forward or backward pass."""

    def watch(index):
        def hook(layer, inputs, output):
            if direction == "forward":
                action(index)
            else:
                output.grad_fn.register_hook(lambda *_: action(index))

        return hook

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(watch(index), prepend=True))
        yield


def overtake(model, direction, before, during, after):
    """Have rank 1 get from layer `before` to layer `after` while rank 0 is in layer `during`.

    So the collectives between those layers run wholly within rank 0's computing. If they held
    rank 0 up, or moved only while it waited, the store would time out.
    """
    store = dist.PrefixStore(direction, dist.distributed_c10d._get_default_store())

    def meet(index):
        if (dist.get_rank(), index) == (0, during):
            store.set("computing", "")
            store.wait(["overtaken"])
        elif (dist.get_rank(), index) == (1, before):
            store.wait(["computing"])
        elif (dist.get_rank(), index) == (1, after):
            store.set("overtaken", "")

    with while_computing(model, direction, meet):
        backward(model, 1)
    assert store.check(["computing", "overtaken"])


def gather_within_computing(model):
    """Have rank 1 both start and finish gathering layer 3 while rank 0 is in layer 2."""
    from lpcoll.torch._hooks.fsdp import units_of

    store, (unit,) = dist.distributed_c10d._get_default_store(), units_of(model[3])
    unshard = unit.unshard

    def unshard_late(async_op):
        if dist.get_rank() == 1:
            store.wait(["computing"])
        unshard(async_op)

    def meet(index):
        if (dist.get_rank(), index) == (0, 2):
            store.set("computing", "")
            store.wait(["gathered"])
        elif index == 2:
            unit._all_gather_result.all_gather_work.wait()
            store.set("gathered", "")

    with mock.patch.object(unit, "unshard", unshard_late), while_computing(model, "forward", meet):
        backward(model, 1)
    assert store.check(["computing", "gathered"])


@pytest.mark.parametrize(
    ("backend", "weight_codec"),
    [("gloo", "int8"), *(pytest.param(b, None, marks=slow) for b in ("gloo", "lpcoll"))],
)
@on_ranks(2)
def test_weights_and_gradients_travel_while_a_rank_computes(backend, weight_codec):
    model = deep()
    compress(model, "int8", weight_codec=weight_codec)
    backward(model, 0)  # which shows the order of the units
    gather_within_computing(model)
    overtake(model, "backward", 4, 3, 2)


@slow
@on_ranks(2, "lpcoll")
def test_the_backend_alone_overlaps_the_all_gathers_that_fsdp2_prefetches():
    model = deep()
    model._set_unshard_async_op(True)
    for layer, following in itertools.pairwise(list(model)[1:]):
        layer.set_modules_to_forward_prefetch([following])
    overtake(model, "forward", 1, 2, 3)


@slow
@pytest.mark.parametrize("transport", ["auto", "process_group"])
@on_ranks(4)
def test_each_collective_of_a_unit_has_the_time_of_one_layer(transport):
    for replicas, collectives in ((1, 1), (2, 2), (4, 1)):
        model = deep(replicas)
        compress(model, "int8", weight_codec="int8", transport=transport)
        weights, reduced = [layer.weight for layer in model], {}

        def look(index, weights=weights, reduced=reduced):
            reduced[index] = [i for i, weight in enumerate(weights) if weight.grad is not None]

        with while_computing(model, "backward", look):
            backward(model, 0)
        assert reduced == {i: [*range(i + 1 + collectives, 5)] for i in range(5)}
        assert all(weight.grad is not None for weight in weights)


# Ways to train. Each returns what a program could see.


def accumulate(model):
    seen = []
    for step in range(3):
        model.set_is_last_backward(step == 2)
        loss(model, step).backward()
        seen.append(local_gradients(model))
    return seen


def accumulate_without_sync(model):
    for step in range(3):
        model.set_requires_gradient_sync(step > 0)
        loss(model, step).backward()
    return [local_gradients(model)]


def accumulate_without_all_reduce(model):
    for step in range(3):
        model.set_requires_all_reduce(step == 2)
        loss(model, step).backward()
    return [local_gradients(model)]


def clip_and_step(model):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.5), []
    for module in (*model[1:], model):
        module.set_force_sum_reduction_for_comms(True)  # so FSDP2 divides afterwards
    for step in range(3):
        backward(model, step)
        seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3).full_tensor())
        optimizer.step()
    return [*seen, local_values(model)]


def step_in_backward(model):
    def step(parameter):
        parameter.sub_(parameter.grad)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for number in range(3):
        loss(model, number).backward()
    return [local_values(model)]


def use_layers_twice(model):
    if hasattr(model, "set_reduce_scatter_unused_params"):  # so that each use has a reduction
        model[1].set_reduce_scatter_unused_params(True)
    model.forward = lambda x: model[2](model[1](model[1](model[2](model[0](x)))))
    for step in range(2):
        model.set_requires_all_reduce(step == 1)
        loss(model, step).backward()
    return [local_gradients(model)]


def recompute(model):
    def forward(x):
        x = model[0](x)
        for index in range(1, 5):
            x = torch.utils.checkpoint.checkpoint(model[index], x, use_reentrant=index > 2)
        return x

    model.forward = forward
    train(model, range(2))
    return [local_values(model)]


def skip_layers_and_change_weights(model):
    """What is prefetched in vain must not be used once the weights have changed."""
    seen = []
    for layers in ([0, 1, 2, 3], [0, 1], [0, 2, 3], [0, 2, 3], [0, 3, 2], [0, 3, 1, 2], [0, 3, 1]):
        model.forward = torch.nn.Sequential(*(model[i] for i in layers)).forward
        with torch.no_grad():
            seen.append(loss(model, 0))
            model.reshard()
            for parameter in model.parameters():
                parameter.mul_(1.5)
    model[2].unshard()
    return [*seen, model[2].weight]


def change_weights_between_layers(model):
    """As a momentum encoder does, in ways that no version counter sees."""

    def forward(x):
        x = model[1](model[0](x))
        model[2].weight.data.mul_(0.5)
        with torch.no_grad():
            x = model[2](x)
            if dist.get_rank() % 2:
                torch._foreach_mul_([model[3].weight._local_tensor], 0.5)
        return model[4](model[3](x))

    model.forward = forward
    with torch.no_grad():
        return [loss(model, step) for step in range(2)]


def consult_a_teacher(model):
    def forward(x):
        x = model[0](x)
        with torch.inference_mode():
            target = model[1](x)
        return model[2](x) - target.clone()

    model.forward = forward
    train(model, range(2))
    return [local_values(model)]


def use_the_threads_state_in_hooks(model):
    seen = []

    def hook(_):
        seen.append(torch.rand(1, 1, generator=torch.manual_seed(0)) @ torch.ones(1, 1))
        torch.autograd.Variable._execution_engine.queue_callback(lambda: None)

    model[2].set_all_reduce_hook(hook)
    handle = model[3].weight.register_post_accumulate_grad_hook(hook)
    with torch.autocast("cpu"):
        backward(model, 0), backward(model, 1)
        handle.remove()
        backward(model, 2)
    return seen


WAYS = [
    *(change_weights_between_layers, consult_a_teacher, use_the_threads_state_in_hooks),
    *(accumulate, accumulate_without_sync, accumulate_without_all_reduce, clip_and_step),
    *(step_in_backward, use_layers_twice, recompute, skip_layers_and_change_weights),
]


def check_same_bits(replicas, set_up_reference, set_up):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for way in WAYS:
        reference, model = deep(replicas, mp_policy=policy), deep(replicas, mp_policy=policy)
        set_up_reference(reference), set_up(model)
        assert torch.equal(flat(way(model)), flat(way(reference))), way.__name__


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=slow)])
@on_ranks(2)
def test_exact_collectives_give_the_bits_of_fsdp2_alone(size):
    """A sum of two has one order."""
    check_same_bits(size // 2, lambda _: None, lambda m: compress(m, "exact", weight_codec="exact"))


@slow
@pytest.mark.parametrize(("size", "transport"), [(4, "auto"), (2, "process_group")])
@on_ranks(2)
def test_overlap_changes_no_bit_of_random_rounding_and_feedback(size, transport):
    from lpcoll.torch._hooks.routes import Route

    def set_up(model):
        codec = "int4:rounding=stochastic"
        compress(model, codec, True, weight_codec=codec, transport=transport)

    def set_up_without_overlap(model):
        never = property(lambda _: False, lambda *_: None)
        with mock.patch.object(Route, "overlaps_on_cpu", never, create=True):
            set_up(model)

    check_same_bits(size // 2, set_up_without_overlap, set_up)


@slow
@on_ranks(2)
def test_a_compiled_model_overlaps_and_has_the_same_bits():
    model, reference = deep(), deep()
    compress(model, "exact", weight_codec="exact")
    model.compile(backend="eager")
    train(model, range(2)), train(reference, range(2))
    assert torch.equal(local_values(model), local_values(reference))
    with torch.compiler.set_stance("force_eager"):  # for the hooks of this test
        gather_within_computing(model)


@slow
@on_ranks(2)
def test_what_a_failed_backward_pass_leaves_is_dropped():
    def fail(index):
        if index == 2:
            raise ZeroDivisionError

    model, reference = deep(), deep()
    if not hasattr(model, "reset_iter_state"):
        return  # FSDP2 itself cannot go on
    for each in (model, reference):
        compress(each, "int8")
    with while_computing(model, "backward", fail), pytest.raises(ZeroDivisionError):
        backward(model, 0)
    model.reset_iter_state()
    backward(model, 1), backward(reference, 1)
    assert torch.equal(local_gradients(model), local_gradients(reference))


@slow
@on_ranks(2)
def test_an_error_in_a_gradient_hook_comes_from_backward():
    for index in (0, 3):
        model = deep()
        compress(model, "int8")
        model[index].weight.register_post_accumulate_grad_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backward(model, 0)


@slow
@pytest.mark.parametrize("direction", ["forward", "backward"])
@on_ranks(2, killed=[1])
def test_a_peer_that_dies_between_units_raises(direction):
    def die(index):
        if (dist.get_rank(), index) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    model = deep()
    compress(model, "int8", weight_codec="int8")
    backward(model, 0)
    with while_computing(model, direction, die), pytest.raises(lpcoll.PeerError):
        backward(model, 1)


@slow
@on_ranks(2)
def test_ctrl_c_ends_a_wait_for_gradients():
    store = dist.distributed_c10d._get_default_store()
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def hold_back(index):
        if (dist.get_rank(), index) == (1, 4):
            store.wait(["interrupted"])
            raise KeyboardInterrupt
        if (dist.get_rank(), index) == (0, 3):
            signal.setitimer(signal.ITIMER_REAL, 0.2)

    model = deep(reshard_after_forward=False)
    compress(model, "int8")
    with while_computing(model, "backward", hold_back), pytest.raises(KeyboardInterrupt):
        backward(model, 0)
    store.set("interrupted", "")


@slow
@on_ranks(2)
def test_ctrl_c_leaves_no_thread_computing():
    from lpcoll.torch._hooks.coroutines import Coroutine, Threads

    interrupted, ended = threading.Event(), []

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def compute():
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(10)
        time.sleep(0.2)
        ended.append(True)

    signal.signal(signal.SIGINT, interrupt)
    with pytest.raises(KeyboardInterrupt):
        Coroutine(compute, Threads())
    assert ended


@slow
@pytest.mark.parametrize("transport", ["auto", "process_group"])
@on_ranks(4)
def test_one_ranks_dispatch_mode_sees_all_of_the_backward_pass_and_changes_no_order(transport):
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        copies = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            self.copies += "chunk_cat" in str(operator)
            return operator(*arguments, **(keywords or {}))

    model, mode = deep(2), Counting()
    compress(model, "int8", transport=transport)
    with (
        while_computing(model, "backward", lambda _: dist.barrier()),  # as in SyncBatchNorm
        mode if dist.get_rank() == 0 else contextlib.nullcontext(),
    ):
        backward(model, 0)
    assert mode.copies == (5 if dist.get_rank() == 0 else 0)


@slow
@on_ranks(2)
def test_threads_are_reused_and_end_with_the_model():
    model = deep()
    compress(model, "int8")
    train(model, range(3))
    threads = [thread for thread in threading.enumerate() if thread.name == "lpcoll-fsdp"]
    assert len(threads) == 2
    del model
    gc.collect()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()

"""The "lpcoll" backend, where PyTorch's own suite does not look."""

import contextlib
import functools
import math
import os
import signal
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
from harness import run
from harness.logs import collect_logs
from torch_models import backward, loss, mlp, reference_gradients, train
from torch_ranks import dist, flat, identical_on_all_ranks, on_ranks, relative_error, torch

import lpcoll
from lpcoll import _drain

DDP = torch.nn.parallel.DistributedDataParallel
Op = dist.ReduceOp
on_lpcoll = functools.partial(on_ranks, backend="lpcoll")
# Later releases deprecate the names of earlier ones.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products do not depend on the order."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def strided(x):
    """The backend stages a list of these, and copies its results afterwards."""
    return x.repeat_interleave(2)[::2]


def run_collectives(group, dtype, async_op):
    """Return the outputs of every collective that Gloo has too, some of them not contiguous."""
    rank, size = dist.get_rank(), dist.get_world_size()
    outputs, works = {}, []

    def mine(*shape):
        return values(rank, *shape, dtype=dtype)

    def call(function, output, *arguments, keep=True, **options):
        works.append(function(output, *arguments, **options, group=group, async_op=async_op))
        if keep:
            outputs[f"{len(works)}: {function.__name__} {options}"] = output

    ops = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX]
    for op in ops + ([Op.AVG] if dtype.is_floating_point else [Op.BAND, Op.BOR, Op.BXOR]):
        call(dist.all_reduce, mine(4, 5), op=op)
        call(dist.reduce, mine(7), 1, op=op, keep=rank == 1)
        call(reduce_scatter_single, mine(2, 3), mine(2 * size, 3), op=op)
    call(dist.all_reduce, mine(4, 5).T)
    call(dist.all_reduce, mine(0))
    call(dist.broadcast, mine(4, 5).T, 2)
    call(dist.all_gather, [mine(2, 3) for _ in range(size)], mine(2, 3))
    call(all_gather_single, mine(2 * size, 3), mine(2, 3))
    call(dist.reduce_scatter, mine(4), list(mine(size, 4)))
    call(dist.scatter, mine(4), list(mine(size, 4)) if rank == 1 else None, 1)
    call(dist.all_to_all_single, mine(2 * size, 3), mine(2 * size, 3))
    uneven = [rank + peer for peer in range(size)]
    call(dist.all_to_all_single, mine(sum(uneven), 2), mine(sum(uneven), 2), uneven, uneven)
    outputs["gather"] = [mine(3) for _ in range(size)] if rank == 2 else None
    call(dist.gather, mine(3), outputs["gather"], 2)
    for work in filter(None, works):
        work.wait()
    return outputs


@on_lpcoll(3)
def test_collectives_give_what_gloo_gives():
    gloo = dist.new_group(backend="gloo")
    for dtype in (torch.float32, torch.int64):
        expected = run_collectives(gloo, dtype, async_op=False)
        for async_op in (False, True):
            torch.testing.assert_close(run_collectives(None, dtype, async_op), expected)


@on_lpcoll(3)
def test_collectives_that_gloo_lacks():
    rank = dist.get_rank()
    x = values(rank, 5)
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))
    assert torch.equal(x, sum(values(peer, 5) for peer in range(3)) / 2)

    uneven = [torch.zeros(peer + 1) for peer in range(3)]
    dist.all_gather(uneven, values(rank, rank + 1))
    torch.testing.assert_close(uneven, [values(peer, peer + 1) for peer in range(3)])
    share = torch.zeros(rank + 1)
    dist.reduce_scatter(share, uneven)
    assert torch.equal(share, 3 * values(rank, rank + 1))
    received = [torch.zeros(rank + 1) for _ in range(3)]
    dist.all_to_all(received, [torch.full([peer + 1], float(rank)) for peer in range(3)])
    assert [part.tolist() for part in received] == [[peer] * (rank + 1) for peer in range(3)]

    narrow = values(rank, 6, dtype=torch.float8_e4m3fn)
    dist.broadcast(narrow, 1)
    assert torch.equal(narrow.float(), values(1, 6))
    for dtype in (torch.int16, torch.uint32, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        bits = values(rank, 8, dtype=torch.uint8)
        dist.broadcast(bits.view(dtype), 1)
        assert torch.equal(bits, values(1, 8, dtype=torch.uint8))
        mine, received = values(rank, 8, dtype=torch.uint8).view(dtype), torch.zeros_like(bits)
        sending = dist.isend(mine, (rank + 1) % 3)
        dist.recv(received.view(dtype))
        sending.wait()
        assert torch.equal(received, values((rank - 1) % 3, 8, dtype=torch.uint8))
    for dtype in (torch.float8_e4m3fn, torch.float4_e2m1fn_x2):  # and not summed as bytes
        with pytest.raises((TypeError, ValueError), match=r"float[48]"):
            dist.all_reduce(bits.view(dtype))

    if hasattr(dist, "gather_single"):  # from torch 2.14
        whole = torch.zeros(3, 2)
        dist.gather_single(values(rank, 2), whole if rank == 1 else None, 1)
        assert rank != 1 or torch.equal(whole, torch.stack([values(peer, 2) for peer in range(3)]))
        assert dist.get_backend_impl().name() == "lpcoll"

    x = values(rank, 5)
    with torch.profiler.profile():  # and so through torch's dispatcher
        dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))
    assert torch.equal(x, sum(values(peer, 5) for peer in range(3)) / 2)


def run_list_forms(make, group=None, async_op=False):
    """Return their outputs. `make` turns values into a tensor of a call."""
    rank, peers, n = dist.get_rank(), range(3), 5000

    def each(count=lambda _: n):
        return [make(values(3 * rank + peer, count(peer)) / 7) for peer in peers]

    def uneven(peer):
        return n * ((rank + peer) % 3)

    calls = [
        (dist.all_gather, each(), each()[0]),
        (dist.all_gather, whole := each(), whole[rank]),
        (dist.reduce_scatter, each()[0], each()),
        (dist.reduce_scatter, (parts := each())[rank], parts),
        (dist.all_to_all, each(), each()),
        (dist.all_to_all, each(uneven), each(uneven)),
        (dist.gather, each()[0], each() if rank == 1 else None, 1),
        (dist.scatter, each()[0], each() if rank == 2 else None, 2),
    ]
    works = [function(*rest, group=group, async_op=async_op) for function, *rest in calls]
    for work in filter(None, works):
        work.wait()
    return [call[1:3] for call in calls]


@on_lpcoll(3)
def test_lists_need_no_staging_and_have_the_bits_of_staged_ones():
    def staged(*_):
        raise AssertionError("a list of plain tensors was staged")

    lossy = {"codec": "int8", "lossy": ["all_gather", "reduce_scatter", "all_to_all"]}
    for group in (None, dist.new_group(pg_options=lossy)):
        expected = run_list_forms(strided, group)
        with (
            mock.patch("lpcoll.torch._backend.operation.Operation.staging_for", staged),
            mock.patch("lpcoll.torch._backend.collectives.joined", staged),
        ):
            for async_op in (False, True):
                found = run_list_forms(torch.clone, group, async_op)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_lpcoll(3)
def test_the_tensors_of_lists_may_overlap_or_be_misaligned():
    rank = dist.get_rank()
    for async_op in (False, True):
        parts = [torch.full([4], 10.0 * rank + peer) for peer in range(3)]
        work = dist.all_to_all(parts, parts, async_op=async_op)
        assert not async_op or work.wait()
        assert [part.tolist() for part in parts] == [[10 * peer + rank] * 4 for peer in range(3)]

    parts = [values(rank, 4) for _ in range(3)]
    dist.all_gather(parts, parts[0])
    torch.testing.assert_close(parts, [values(peer, 4) for peer in range(3)])
    total = torch.zeros(4)
    dist.reduce_scatter(total, [values(rank, 4)] * 3)
    assert torch.equal(total, sum(parts))
    parts[2] = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    dist.all_gather(parts, values(rank, 4))
    assert parts[2].tolist() == values(2, 4).tolist()


@on_lpcoll(3)
def test_other_backends_work_beside_the_kernels_of_this_one():
    gloo = dist.new_group(backend="gloo")
    expected = run_collectives(gloo, torch.float32, async_op=True)
    with torch.profiler.profile():
        run_collectives(None, torch.float32, async_op=False)
    torch.testing.assert_close(run_collectives(gloo, torch.float32, async_op=True), expected)
    sparse = torch.ones(2).to_sparse()
    dist.all_reduce(sparse, group=gloo)
    assert sparse.to_dense().tolist() == [3, 3]
    model = DDP(mlp(), process_group=gloo)
    backward(model, 0)
    expected = [*reference_gradients(mlp(), 0).values()]
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


@on_lpcoll(1)
def test_no_method_of_torchs_own_classes_crashes_on_this_group_or_its_work():
    group, cpu, x = dist.group.WORLD, torch.device("cpu"), torch.ones(1)
    attempts = [(), (cpu,), ([0],), ([x],), (x, x), (dist.HashStore(), 1), (timedelta(seconds=9),)]
    work = dist.all_reduce(x, async_op=True)
    for kind, target in ((dist.Work, work), (dist.ProcessGroup, group)):
        for name in vars(kind):
            if name.startswith(("__", "_pybind11")) or (kind, name) == (dist.Work, "wait"):
                continue  # that waits for C++ to finish the work
            member = getattr(kind, name)
            for arguments in attempts if name not in ("abort", "shutdown") else ():
                with contextlib.suppress(RuntimeError, TypeError, ValueError):
                    getattr(member, "fget", member)(target, *arguments)
    dist.all_reduce(x)
    assert x.item() == 1


@on_lpcoll(2)
def test_scalars_bools_and_the_names_of_earlier_releases():
    rank, group = dist.get_rank(), dist.group.WORLD
    scalar, flags = torch.tensor(rank + 1.0, dtype=torch.bfloat16), torch.tensor([rank, 0, 1]) > 0
    dist.all_reduce(scalar)
    dist.all_reduce(flags)
    assert (scalar.item(), flags.tolist()) == (3, [True, False, True])

    gathered, share, exchanged = torch.zeros(2), torch.zeros(1), torch.zeros(2)
    sending = group.send([scalar], 1 - rank)  # with no tag
    assert group.recv_anysource([scalar.clone()]).wait() == sending.wait()
    group._allgather_base(gathered, torch.tensor([rank + 1.0])).wait()
    group._reduce_scatter_base(share, gathered).wait()
    group.alltoall_base(exchanged, gathered, [], []).wait()
    assert (share.item(), exchanged.tolist()) == (2 * (rank + 1), [rank + 1] * 2)


@on_lpcoll(2)
def test_a_bare_op_or_none_may_stand_for_the_options():
    rank, group = dist.get_rank(), dist.group.WORLD
    premul = dist._make_nccl_premul_sum(2.0)
    for observer in (contextlib.nullcontext, torch.profiler.profile):
        for op, expected in ((Op.MAX, 2), (premul, 6), (None, 3)):
            mine, results = torch.full([2], rank + 1.0), torch.full([4, 1], rank + 1.0).unbind()
            with observer():
                group.allreduce([results[0]], opts=op).wait()
                group.allreduce_coalesced([results[1]], op).wait()
                group._reduce_scatter_base(results[2], mine, op).wait()
                group.reduce_scatter([results[3]], [list(mine.split(1))], op).wait()
            assert torch.cat(results).tolist() == [expected] * 4


@on_lpcoll(2)
def test_a_profile_shows_when_a_call_ended_and_not_when_it_was_waited_for():
    from lpcoll.torch._common.work import join_completers

    other = dist.new_group()
    with torch.profiler.profile() as profile:
        if dist.get_rank() == 1:  # so that rank 0's call cannot end at once
            dist.barrier(other)
        work = dist.all_reduce(torch.ones(2), async_op=True)
        if dist.get_rank() == 0:
            dist.barrier(other)
        join_completers()
        with torch.profiler.record_function("waiting"):
            work.wait()
    times = {event.name: event.time_range for event in profile.events()}
    assert times["lpcoll:all_reduce"].end <= times["waiting"].start


@on_lpcoll(1)
def test_the_sum_of_one_value_does_not_keep_its_graph_or_its_base_alive():
    from torch.multiprocessing.reductions import StorageWeakRef

    weight = torch.ones(1000, requires_grad=True)
    for one_value in (lambda x: (weight * x).sum(0, keepdim=True), lambda x: x[:1]):
        large = torch.ones(1000)
        memory = StorageWeakRef(large.untyped_storage())
        dist.all_reduce(one_value(large), async_op=True).wait()
        del large
        dist.barrier()
        assert memory.expired()


@on_lpcoll(1)
def test_what_torch_asks_of_a_backend_has_an_answer():
    gpu = torch.device("cuda", 0)  # which nothing here touches
    group = dist.new_group(pg_options={"timeout": math.inf}, device_id=gpu)
    backend = group._get_backend(gpu)
    assert backend.options._timeout > timedelta(days=365)
    assert (backend.supports_splitting, group.supports_reconfigure) == (True, False)
    with pytest.raises(RuntimeError, match="make a new group"):
        group.get_reconfigure_handle()
    with pytest.warns(UserWarning, match="does not call the hooks"):
        group.register_post_hook(1, print)


@on_ranks(2, backend="cpu:gloo,cuda:lpcoll")
def test_torch_gives_a_python_backend_all_devices():
    x = torch.ones(1)
    dist.all_reduce(x)
    assert (dist.group.WORLD.name(), x.item()) == ("lpcoll", 2)


@on_lpcoll(2)
def test_objects_and_batched_point_to_point():
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    objects = [{"from": rank}, "x" * 1000 * rank]
    dist.broadcast_object_list(objects, 1)
    assert objects == [{"from": 1}, "x" * 1000]

    received = torch.zeros(1_000_000)
    exchange = [
        dist.P2POp(dist.isend, values(rank, 1_000_000), peer),
        dist.P2POp(dist.irecv, received, peer),
    ]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert torch.equal(received, values(peer, 1_000_000))


@on_lpcoll(2)
def test_only_large_sums_in_a_group_that_asks_for_it_are_lossy():
    lossy = dist.new_group(pg_options={"codec": "int8"})

    def noise(rank, count):
        return torch.randn(count, generator=torch.Generator().manual_seed(rank))

    def error(collective, count, expected, **options):
        x = noise(dist.get_rank(), count)
        collective(x, **options)
        return relative_error(x, expected)

    total = noise(0, 8192) + noise(1, 8192)
    assert error(dist.all_reduce, 8192, total) == 0
    assert 0 < error(dist.all_reduce, 8192, total, group=lossy) < 0.02
    assert error(dist.all_reduce, 100, noise(0, 100) + noise(1, 100), group=lossy) == 0
    assert error(dist.broadcast, 8192, noise(0, 8192), src=0, group=lossy) == 0
    largest = torch.maximum(noise(0, 8192), noise(1, 8192))
    assert error(dist.all_reduce, 8192, largest, op=Op.MAX, group=lossy) == 0


@on_lpcoll(2)
def test_stock_ddp_and_join():
    # Without the first world size, DDP's reducer uses a Work that Python has long let go of.
    model = DDP(mlp(), bucket_cap_mb=0.03)
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + 2 * dist.get_rank()):
            backward(model, step)
            expected = reference_gradients(mlp(), step, [0, 1] if step < 2 else [1])
            torch.testing.assert_close([p.grad for p in model.parameters()], [*expected.values()])


@on_lpcoll(2)
def test_callbacks_may_wait_for_collectives_of_their_own():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    def train_on(group):
        model = DDP(mlp(), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, range(5))
        return flat(model.parameters())

    torch.testing.assert_close(train_on(None), train_on(dist.new_group(backend="gloo")))


@on_lpcoll(2)
def test_another_thread_delivers_into_inference_tensors_and_parameters():
    with torch.inference_mode():
        outputs = [strided(torch.zeros(3)) for _ in range(2)]
    for parts in (outputs, [torch.nn.Parameter(strided(torch.zeros(3))) for _ in range(2)]):
        # Rank 0 has its future before rank 1 starts, so a thread has to complete it.
        if dist.get_rank() == 1:
            dist.recv(torch.zeros(1), 0)
        future = dist.all_gather(parts, values(dist.get_rank(), 3), async_op=True).get_future()
        if dist.get_rank() == 0:
            dist.send(torch.zeros(1), 1)
        future.wait()
        assert [part.tolist() for part in parts] == [values(peer, 3).tolist() for peer in range(2)]


@on_lpcoll(2)
def test_results_arrive_even_if_nobody_waits():
    parts = [strided(torch.zeros(3)) for _ in range(2)]
    dist.all_gather(parts, values(dist.get_rank(), 3), async_op=True)
    dist.barrier()
    torch.testing.assert_close(parts, [values(0, 3), values(1, 3)])

    total = torch.ones(1_000_000)
    dist.all_reduce(total, async_op=True)
    dist.destroy_process_group()
    assert total.eq(2).all()


@on_lpcoll(2)
def test_destroying_a_group_abandons_what_a_stuck_peer_holds_up():
    _drain._STALL_SECONDS = 0.2
    group, warnings = dist.new_group(), collect_logs()
    if dist.get_rank() == 0:
        works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(2)]
        works.append(dist.isend(torch.ones(100_000), 1, group))
        dist.destroy_process_group(group)
        assert not any(work.is_success() for work in works)
        assert "destroy_process_group" in warnings[-1]
        assert "abandoned pending calls (2 allreduce, 1 send)" in warnings[-1]
        assert "for rank 1" in warnings[-1]
    dist.barrier()


@on_lpcoll(2)
def test_destroying_a_group_delivers_what_a_late_peer_joins():
    x, parts, warnings = torch.ones(100_000), [torch.zeros(3), torch.zeros(3)], collect_logs()
    if dist.get_rank() == 0:
        dist.all_gather(parts, values(0, 3), async_op=True)
        dist.isend(2 * x, 1)
    else:
        time.sleep(0.1)
        dist.all_gather(parts, values(1, 3), async_op=True)
        time.sleep(0.1)
        dist.irecv(x, 0)
    rank = dist.get_rank()
    dist.destroy_process_group()
    torch.testing.assert_close(parts, [values(0, 3), values(1, 3)])
    assert (x.eq(rank + 1).all(), warnings) == (True, [])


@on_lpcoll(2)
def test_a_wait_can_time_out_and_be_repeated():
    x = torch.ones(2)
    if dist.get_rank() == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(lpcoll.TimeoutError):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
        assert work.wait()
        assert work.is_completed()
        assert work.get_future_result().wait() == 0  # SUCCESS
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(x)
    assert x.tolist() == [2, 2]


@on_lpcoll(2, killed=[1])
def test_a_dead_peer_is_an_exception_in_ddp_and_everywhere_else():
    model = DDP(mlp())
    train(model, range(2))
    output = loss(model, 2)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="lost rank 1"):
        output.backward()
    with pytest.raises(lpcoll.PeerError):
        dist.barrier()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(lpcoll.PeerError):
        work.wait()
    assert not work.is_success()
    assert work.get_future_result().wait() == 2  # COMM_ERROR
    dist.destroy_process_group()


@on_lpcoll(2)
def test_abort_ends_the_peers_wait():
    if dist.get_rank() == 0:
        dist.recv(torch.zeros(1), 1)
        dist.group.WORLD.abort()
    else:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.isend(torch.zeros(1), 0)
        with pytest.raises(lpcoll.Error):
            work.wait()


@on_lpcoll(4)
def test_device_mesh_dtensor_and_names():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = values(0, 6, 4)
    tensor = distribute_tensor(values(dist.get_rank(), 6, 4), mesh, [Shard(0), Shard(1)])
    assert torch.equal(tensor.full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial(), Partial()])
    assert torch.equal(partial.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), 4 * whole)

    group = mesh.get_group("tp")
    assert (group.name(), group.group_desc) == ("lpcoll", "mesh_tp")
    assert dist.distributed_c10d._resolve_process_group(group.group_name) is group


@on_lpcoll(2)
def test_compiled_collectives():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(x):
        x = 2 * x
        dist.all_reduce(x)
        return x

    assert torch.equal(doubled_sum(values(dist.get_rank(), 5)), 2 * (values(0, 5) + values(1, 5)))


@on_lpcoll(2)
def test_distributed_checkpoints(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    trained, loaded = fully_shard(mlp()), fully_shard(mlp())
    train(trained, range(2))
    checkpoint.save(trained.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    weights = loaded[0].weight.full_tensor()
    assert torch.equal(weights, trained[0].weight.full_tensor())
    assert not torch.equal(weights, mlp()[0].weight)
    assert identical_on_all_ranks([weights])


@on_lpcoll(2)
def test_saving_in_the_background_and_broadcasting_a_state_dict(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model, loaded = fully_shard(mlp()), fully_shard(mlp())
    doubled = {name: 2 * value for name, value in mlp().state_dict().items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, doubled if dist.get_rank() == 0 else {}, options=options)
    checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
    checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(loaded[0].weight.full_tensor(), 2 * mlp()[0].weight)


@on_lpcoll(1)
def test_bad_arguments_say_what_would_be_right_and_leave_the_group_usable():
    x = torch.ones(2)
    for call, error, message in (
        (lambda: dist.all_reduce(x, Op.BXOR), TypeError, "needs integers"),
        (lambda: dist.all_reduce(x.to_sparse(), Op.MAX), ValueError, "only with ReduceOp.SUM"),
        (lambda: dist.all_gather([x, x], x), ValueError, "one for each of 1 ranks"),
        (lambda: dist.gather(x, [torch.ones(3)]), ValueError, "each needs 2"),
        (lambda: dist.new_group(pg_options="int8"), TypeError, "must be a dict"),
        (lambda: dist.new_group(pg_options={"codec": "int99"}), ValueError, "int99"),
    ):
        with pytest.raises(error, match=message):
            call()
    dist.all_reduce(x)
    assert x.tolist() == [1, 1]


@pytest.mark.torch_slow
def test_the_backend_needs_no_import_and_leaves_other_programs_alone():
    script = """if True:
        import sys, torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo"
        dist.destroy_process_group()
        assert "lpcoll" not in sys.modules
        dist.init_process_group("lpcoll", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait())
    """
    done = run(sys.executable, "-c", script, env={"GLOO_SOCKET_IFNAME": "lo"})
    printed = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo] Rank 0")]
    assert (done.returncode, printed) == (0, ["[tensor([1.])]"]), done.stderr


@pytest.mark.parametrize("delivered_by", ["wait", "a later call"])
@on_ranks(1, backend="lpcoll")
def test_a_signal_handler_may_call_while_results_are_copied(delivered_by):
    from lpcoll.torch._backend import operation

    copy_into, signals = operation.copy_into, [signal.SIGUSR1]
    first, second = ([strided(torch.zeros(3))] for _ in range(2))

    def interrupted_copy(*tensors):
        if signals:
            signal.raise_signal(signals.pop())
        copy_into(*tensors)

    operation.copy_into = interrupted_copy
    signal.signal(signal.SIGUSR1, lambda *_: dist.all_gather(second, values(1, 3), async_op=True))
    work = dist.all_gather(first, values(0, 3), async_op=True)
    if delivered_by == "wait":
        work.wait()
    for _ in range(2):  # the second delivers what the handler began during the first
        dist.all_reduce(torch.ones(1))
    torch.testing.assert_close([first, second], [[values(0, 3)], [values(1, 3)]])
    assert not signals


@pytest.mark.parametrize("torch_distributed", [None, object()])
def test_the_entry_point_cannot_break_import_torch(monkeypatch, torch_distributed):
    import _lpcoll_torch

    monkeypatch.setitem(sys.modules, "torch.distributed", torch_distributed)
    assert _lpcoll_torch.register() is None

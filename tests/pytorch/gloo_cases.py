"""Uses of torch.distributed, each to be run on Gloo and on lpcoll by three ranks.

A case returns what a user could observe. It reaches torch.distributed through `t.dist`, the default
group through `t.group` and a Work through `t.work()`, which note the names that it uses.
"""

import functools
from datetime import timedelta

import numpy as np
from torch_ranks import dist, torch

Op = dist.ReduceOp
SIZE, MINUTE = 3, timedelta(minutes=1)
ALIKE, REFUSED = {}, {}


def alike(case):
    """It succeeds on both, with the same result."""
    ALIKE[case.__name__] = case
    return case


class NotInThisTorch(Exception):
    pass


class Noting:
    def __init__(self, target, names):
        self._target, self._names = target, names

    def __getattr__(self, name):
        self._names.add(name)
        if name not in dir(self._target):
            raise NotInThisTorch(name)
        return getattr(self._target, name)


class Context:
    def __init__(self, used, folder):
        self.rank, self.backend, self.folder = dist.get_rank(), dist.get_backend(), folder
        self.next, self.previous = (self.rank + 1) % SIZE, (self.rank - 1) % SIZE
        self.dist = Noting(dist, used["dist"])
        self.noted = functools.partial(Noting, names=used["ProcessGroup"])
        self.group = self.noted(dist.group.WORLD)
        self.work = functools.partial(Noting, names=used["Work"])
        self._generator = torch.Generator().manual_seed(self.rank)

    def x(self, *shape, dtype=torch.float32):
        """Small whole numbers, whose sums and products do not depend on the order."""
        return torch.randint(1, 5, shape, generator=self._generator).to(dtype)

    def xs(self, *shape, **options):
        return [self.x(*shape, **options) for _ in range(SIZE)]

    def on(self, root, value, otherwise=None):
        return value if self.rank == root else otherwise


def after(function, *arguments, **keywords):
    """Return the arguments as a call leaves them."""
    work = function(*arguments, **keywords)
    if isinstance(work, dist.Work):
        work.wait()
    return [each for each in (*arguments, *keywords.values()) if holds_tensors(each)]


def holds_tensors(value):
    return any(map(holds_tensors, value)) if isinstance(value, list) else torch.is_tensor(value)


def options(name, **fields):
    opts = getattr(torch._C._distributed_c10d, name)()
    for field, value in fields.items():
        setattr(opts, field, value)
    return opts


# ---- The functions of torch.distributed ----


def each_collective(t, x, **keywords):
    """`x` makes the tensors."""
    d = t.dist

    def xs(*shape):
        return [x(*shape) for _ in range(SIZE)]

    splits = [t.rank + peer for peer in range(SIZE)]
    return [
        after(d.all_reduce, x(4, 5), **keywords),
        after(d.all_reduce_coalesced, [x(2), x(3, 2)], **keywords),
        t.on(1, after(d.reduce, x(7), 1, **keywords)),
        after(d.broadcast, x(4, 5), 2, **keywords),
        after(d.all_gather, xs(2, 3), x(2, 3), **keywords),
        after(d.all_gather_into_tensor, x(6, 3), x(2, 3), **keywords),
        after(d.all_gather_coalesced, [[x(2), x(3)] for _ in range(3)], [x(2), x(3)], **keywords),
        after(d.gather, x(3), t.on(2, xs(3)), 2, **keywords),
        after(d.scatter, x(4), t.on(1, xs(4)), 1, **keywords),
        after(d.reduce_scatter, x(4), xs(4), **keywords)[0],
        after(d.reduce_scatter_tensor, x(2, 3), x(6, 3), **keywords),
        after(d.all_to_all_single, x(6, 3), x(6, 3), **keywords),
        after(
            d.all_to_all_single, x(sum(splits), 2), x(sum(splits), 2), splits, splits, **keywords
        ),
        after(d.barrier, **keywords),
    ]


@alike
def collectives_of_each_dtype(t):
    floats = torch.float64, torch.float32, torch.float16, torch.bfloat16
    dtypes = *floats, torch.int64, torch.int32, torch.int8, torch.uint8
    return [each_collective(t, functools.partial(t.x, dtype=dtype)) for dtype in dtypes]


@alike
def collectives_that_do_not_block(t):
    return each_collective(t, t.x, async_op=True)


@alike
def newer_names(t):
    return [
        after(t.dist.all_gather_single, t.x(6), t.x(2)),
        after(t.dist.reduce_scatter_single, t.x(2), t.x(6)),
        after(t.group.all_gather_single, t.x(6), t.x(2)),
        after(t.group.all_gather_single_coalesced, [t.x(6), t.x(3)], [t.x(2), t.x(1)]),
        after(t.group.reduce_scatter_single, t.x(2), t.x(6)),
        after(t.group.reduce_scatter_single_coalesced, [t.x(2), t.x(1)], [t.x(6), t.x(3)]),
        after(t.group.all_to_all_single, t.x(3), t.x(3), [], []),
        after(t.group.all_to_all_single, t.x(3), t.x(3), (1, 1, 1), (1, 1, 1), MINUTE),
        after(t.dist.all_to_all, t.xs(2), t.xs(2)),
        after(t.group.alltoall, t.xs(2), t.xs(2)),
        after(t.dist.barrier, timeout=MINUTE),
    ]


@alike
def reduce_ops(t):
    results = []
    for op in (Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX, Op.BAND, Op.BOR, Op.BXOR):
        x = functools.partial(t.x, dtype=torch.int32 if op.name[0] == "B" else torch.float32)
        results += after(t.dist.all_reduce, 3 * x(5), op)
        results += t.on(0, after(t.dist.reduce, 3 * x(5), 0, op), [])
        results += after(t.dist.reduce_scatter_tensor, x(2), 3 * x(6), op)
    return results


@alike
def unusual_tensors(t):
    d, flags = t.dist, t.x(6) > 2
    complexes = functools.partial(t.x, dtype=torch.complex64)
    return [
        *(after(d.all_reduce, x) for x in (t.x(), t.x(0), complexes(3), t.x(4, 5).T)),
        *(after(d.all_reduce, flags.clone(), op) for op in (Op.MIN, Op.MAX, Op.PRODUCT)),
        after(d.all_reduce, torch.nn.Parameter(t.x(3))),
        after(d.all_reduce, t.x(3).requires_grad_()),
        after(d.all_reduce, (t.x(4, 2) - 2).to_sparse()),
        after(d.all_reduce, t.x(3)._neg_view()),
        after(d.all_gather, t.xs(), t.x()),
        after(d.all_gather, [complexes(2) for _ in range(SIZE)], complexes(2)),
        after(d.all_gather_into_tensor, t.x(0), t.x(0)),
        after(d.all_to_all_single, complexes(3), complexes(3)),
        after(d.all_to_all_single, t.x(3), t.x(3), np.ones(3, int), [*torch.ones(3, dtype=int)]),
        after(d.broadcast, flags, 1),
    ]


@alike
def tensor_subclasses(t):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce

    class Marked(torch.Tensor):
        pass

    alone = t.dist.new_subgroups(1)[0]

    def pending(*shape):
        x = all_reduce(t.x(*shape), "max", alone)
        assert isinstance(x, AsyncCollectiveTensor)
        return x

    received = pending(2)
    sending = t.dist.isend(pending(2), t.next)
    return [
        each_collective(t, pending),
        each_collective(t, pending, async_op=True),
        each_collective(t, lambda *shape: t.x(*shape).as_subclass(Marked)),
        (t.dist.recv(received), sending.wait(), received),
    ]


@alike
def meta_and_fake_tensors(t):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools import fake_collectives  # noqa: F401, which torch 2.9 needs

    t.dist.all_reduce(torch.ones(t.rank + 1, device="meta"))  # which would not match
    t.dist.all_gather_into_tensor(torch.ones(3, device="meta"), torch.ones(1, device="meta"))
    with FakeTensorMode():
        t.dist.broadcast(torch.ones(t.rank + 1), t.rank)
    return after(t.dist.all_reduce, t.x(2))


@alike
def dispatch_modes_and_tracing(t):
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with CommDebugMode() as mode:
        results = each_collective(t, t.x)
    graph = make_fx(lambda x: t.dist.all_reduce(x))(t.x(2)).graph
    counts = sorted((str(op), count) for op, count in mode.get_comm_counts().items())
    return results, counts, [str(node.target) for node in graph.nodes if "c10d" in str(node.target)]


@alike
def the_profiler(t):
    with torch.profiler.profile(record_shapes=True) as profile:
        results = each_collective(t, t.x)
    ours = [e for e in profile.events() if e.name == f"{t.backend}:broadcast"]
    operators = [e.name for e in profile.events() if e.name.startswith("c10d::")]
    return results, operators, [(e.is_async, e.input_shapes) for e in ours]


@alike
def a_name_for_the_profiler(t):
    with torch.profiler.profile() as profile, t.dist.record_comm("gradients"):
        t.dist.all_reduce(t.x(2))
    return sum(event.name == "gradients" for event in profile.events())


@alike
def point_to_point(t):
    d, received = t.dist, t.xs(5)
    sends = [d.isend(t.x(5), t.next, tag=tag) for tag in (7, 8)]
    results = [d.recv(received[0], t.previous, tag=8), d.recv(received[1], tag=7)]
    receive = d.irecv(received[2], group_src=t.previous)
    d.send(t.x(5), t.next)
    results += [work.wait() for work in (*sends, receive)]
    batch = [d.P2POp(dist.isend, t.x(2), t.next), d.P2POp(dist.irecv, t.x(2), t.previous)]
    results += [work.wait() for work in d.batch_isend_irecv(batch)]
    return results, received, batch[1].tensor


@alike
def objects(t):
    d, mine = t.dist, {"rank": "x" * 1000 * t.rank}
    everyone, gathered, scattered, shared = [None] * SIZE, t.on(1, [None] * SIZE), [None], [mine, 2]
    d.all_gather_object(everyone, mine)
    d.gather_object(mine, gathered, 1)
    d.scatter_object_list(scattered, everyone[::-1], 2)
    d.broadcast_object_list(shared, 1)
    received = [None, None]
    if t.rank == 0:
        d.send_object_list([mine, 3], 2)
    source = d.recv_object_list(received, 0) if t.rank == 2 else None
    return everyone, gathered, scattered, shared, received, source


@alike
def questions_about_a_group(t):
    d, pair = t.dist, t.dist.new_group([0, 2], MINUTE, group_desc="pair")
    answers = [d.get_rank(pair), d.get_world_size(pair), d.is_initialized(), d.get_pg_count() > 1]
    answers += [pair == d.GroupMember.NON_GROUP_MEMBER, d.is_backend_available(t.backend)]
    if t.rank != 1:
        answers += [d.get_global_rank(pair, 1), d.get_group_rank(pair, 2), pair.group_desc]
        answers += [d.get_process_group_ranks(pair), d.get_backend(pair) == t.backend]
        answers += [d.get_backend_config(pair).replace(t.backend, "it")]
        answers += after(d.broadcast, t.x(2), 2, pair) + after(
            d.gather, t.x(1), *gathering(t, pair)
        )
    d.destroy_process_group(pair)
    return answers


def gathering(t, pair):
    return t.on(2, [t.x(1), t.x(1)]), 2, pair


@alike
def subgroups_and_meshes(t):
    d = t.dist
    groups = [d.new_subgroups(1)[0], d.new_subgroups_by_enumeration([[0], [1, 2]])[0]]
    groups += [d.init_device_mesh("cpu", (3, 1)).get_group(0), d.group.WORLD]
    groups += [d.DeviceMesh("cpu", [[0], [1], [2]]).get_group(1)]
    return [after(d.all_reduce, t.x(2), group=group) for group in groups]


@alike
def coalescing(t):
    tensors, gathered = t.xs(2), [t.x(3), t.x(6)]
    with dist._coalescing_manager():
        for tensor in tensors:
            t.dist.all_reduce(tensor)
    with dist._coalescing_manager(async_ops=True) as manager:
        for output in gathered:
            t.dist.all_gather_into_tensor(output, t.x(len(output) // SIZE))
    manager.wait()
    return tensors, gathered


@alike
def functional_collectives(t):
    from torch.distributed import _functional_collectives as f

    group, ops = dist.group.WORLD, torch.ops._c10d_functional
    into = ops.all_gather_into_tensor_out(t.x(2), SIZE, group.group_name, out=t.x(6))
    with f.allow_inflight_collective_as_graph_input_ctx():
        in_flight = t.x(100_000)
        t.dist.all_reduce(in_flight, async_op=True)
        in_flight = ops.wait_tensor(in_flight).clone()
    return [
        ops.wait_tensor(into),
        in_flight,
        f.all_reduce(t.x(2), "avg", group),
        f.broadcast(t.x(2), 1, group),
        f.all_gather_tensor(t.x(2, 2), 1, group),
        f.reduce_scatter_tensor(t.x(2, 3), "sum", 1, group),
        f.all_to_all_single(t.x(3), None, None, group),
        f.permute_tensor(t.x(2), [1, 2, 0], group),
        f.all_reduce_coalesced(t.xs(2), "sum", group),
        f.all_gather_into_tensor_coalesced(t.xs(2), group),
        f.reduce_scatter_tensor_coalesced(t.xs(3), "sum", [0] * 3, group),
    ]


@alike
def collectives_with_gradients(t):
    from torch.distributed.nn import functional as f

    results = []
    for function in (
        f.all_reduce,
        lambda x: f.broadcast(x, 1),
        lambda x: f.all_to_all_single(torch.empty(3), x),
    ):
        x = t.x(3).requires_grad_()
        y = function(x * 1)
        results += y, torch.autograd.grad(y, x, t.x(*y.shape))
    return results


# ---- The methods of ProcessGroup ----


@alike
def methods_with_options(t):
    g, root = t.group, t.on(1, True)
    return [
        after(g.allreduce, [t.x(2)]),
        after(g.allreduce, (t.x(2),), options("AllreduceOptions", reduceOp=Op.MAX)),
        after(g.allreduce, tensors=[t.x(2)], opts=options("AllreduceOptions", timeout=MINUTE)),
        after(g.allreduce_coalesced, t.xs(2)),
        after(g.broadcast, [t.x(2)]),
        t.on(0, after(g.reduce, [t.x(2)])),
        after(g.allgather, [t.xs(2)], [t.x(2)]),
        after(g._allgather_base, t.x(6), t.x(2)),
        after(g._allgather_base, output=t.x(6), input=t.x(2)),
        after(g.allgather_coalesced, [[t.x(2)] for _ in range(SIZE)], [t.x(2)]),
        after(g.allgather_into_tensor_coalesced, (t.x(6), t.x(3)), [t.x(2), t.x(1)]),
        after(g.gather, [t.xs(2)] if root else [], [t.x(2)], options("GatherOptions", rootRank=1)),
        after(
            g.scatter, [t.x(2)], [t.xs(2)] if root else [], options("ScatterOptions", rootRank=1)
        ),
        after(g.reduce_scatter, [t.x(2)], [t.xs(2)])[0],
        after(g._reduce_scatter_base, t.x(2), t.x(6)),
        after(g.reduce_scatter_tensor_coalesced, (t.x(2), t.x(1)), [t.x(6), t.x(3)]),
        after(g.alltoall_base, t.x(3), t.x(3), [], []),
        after(g.barrier),
    ]


@alike
def methods_with_plain_arguments(t):
    g, received = t.group, t.xs(2)
    sends = [g.send((t.x(2),), dstRank=t.next, tag=tag) for tag in (1, 2)]
    return [
        after(g.recv, received[:1], np.int64(t.previous), 1),
        after(g.recv_anysource, received[1:2], 2),
        [work.wait() for work in sends],
        after(g.allreduce, t.x(2)),
        after(g.allreduce, t.x(2), Op.MIN, MINUTE),
        after(g.allreduce, [t.x(2)], op=Op.PRODUCT),
        after(g.broadcast, t.x(2), root=2),
        t.on(1, after(g.reduce, t.x(2), 1, Op.MAX)),
        after(g.allgather, t.xs(2), t.x(2), timeout=MINUTE),
        after(g.gather, t.on(1, t.xs(2), []), t.x(2), 1),
        after(g.scatter, t.x(2), t.on(1, t.xs(2), []), 1),
        after(g.reduce_scatter, t.x(2), t.xs(2), Op.MAX)[0],
        after(g.alltoall_base, t.x(3), t.x(3), (1, 1, 1), (1, 1, 1), MINUTE),
        after(g.barrier, timeout=MINUTE),
        g.monitored_barrier(MINUTE, wait_all_ranks=True),
    ]


@alike
def several_tensors_on_each_rank(t):
    g = t.group
    return [
        *(after(g.allreduce, [3 * x for x in t.xs(2)], op) for op in (Op.SUM, Op.MAX)),
        after(g.broadcast, t.xs(2), options("BroadcastOptions", rootRank=1, rootTensor=2)),
        after(g.allgather, [t.xs(2) + t.xs(2), t.xs(2) + t.xs(2)], [t.x(2), t.x(2)]),
    ]


@alike
def what_a_group_tells(t):
    g, world = t.group, dist.group.WORLD
    g.get_group_store().set(f"key{t.rank}", "value")
    g._set_group_desc("described")
    g._set_group_name(g.group_name)
    g._enable_collectives_timing()
    g.set_timeout(2 * MINUTE)
    before = g._get_sequence_number_for_group()
    after(t.dist.all_reduce, t.x(1)), after(t.dist.broadcast, t.x(1), 0)
    return [
        (g.rank(), g.size(), g.name() == t.backend, g._get_backend_name() == t.backend),
        (g.group_name, g.group_desc, g.bound_device_id, g._has_hooks(), g._id() > 0),
        sorted(device.type for device in g._device_types),
        g._get_sequence_number_for_group() - before,
        g.get_group_store().get(f"key{t.next}"),
        g._get_backend(torch.device("cpu")).options._timeout,
        g.unbox(g.boxed()) is world,
    ]


@alike
def symmetric_memory_is_off(t):
    return t.group.use_pg_for_symm_mem_rendezvous


def on_the_cpu(t, ranks):
    """With two kinds of device, Gloo connects twice under the same keys, and hangs."""
    return t.noted(t.dist.new_group(list(ranks), backend=f"cpu:{t.backend}"))


@alike
def splitting(t):
    results, whole = [], on_the_cpu(t, range(SIZE))
    for ranks, names in (([0, 2], ()), ([2, 1], ("name", "description"))):
        part = whole.split_group(ranks, MINUTE, None, *names)
        if part is not None:
            results += part.rank(), part.size(), after(part.allreduce, t.x(2))
            results += (part.group_name, part.group_desc) if names else ()
    return results


def splitting_into_groups_that_torch_knows(t):
    from torch.distributed._functional_collectives import all_reduce

    part = t.dist.split_group(on_the_cpu(t, range(SIZE))._target, [[2, 0], [1]], MINUTE)
    ranks = [None] * part.size()
    t.dist.all_gather_object(ranks, t.rank, part)
    results = ranks, t.dist.get_process_group_ranks(part), all_reduce(t.x(2), "sum", part) + 0
    t.dist.monitored_barrier(part)
    t.dist.destroy_process_group(part)
    return results


if torch.__version__ >= "2.16":  # before, torch splits only on GPUs
    alike(splitting_into_groups_that_torch_knows)


@alike
def merging(t):
    alone = [on_the_cpu(t, [rank]) for rank in range(SIZE)][t.rank]
    store = dist.FileStore(f"{t.folder}/merge-{t.backend}", SIZE)
    merged = alone.merge_remote_group(store, SIZE, MINUTE, "merged", "of three")
    ranks = after(merged.allreduce, torch.eye(SIZE)[merged.rank()])
    return merged.size(), merged.group_name, merged.group_desc, ranks


@alike
def agreeing_on_a_sequence_number(t):
    return t.noted(t.dist.new_group())._set_sequence_number_for_group()


@alike
def ending_a_group(t):
    first, second = (t.noted(t.dist.new_group()) for _ in range(2))
    results = after(first.allreduce, t.x(2))
    t.dist.barrier()
    return results, first.shutdown(), second.abort()


# ---- The methods of Work ----


@alike
def a_work(t):
    results = []
    for start in (
        lambda: t.dist.all_reduce(t.x(2), async_op=True),
        lambda: t.group.allreduce(t.x(2)),
        lambda: t.dist.broadcast(t.x(2), 1, async_op=True),
        lambda: t.dist.all_gather(t.xs(2), t.x(2), async_op=True),
        lambda: t.dist.barrier(async_op=True),
        lambda: t.group.alltoall_base(t.x(3), t.x(3), (), ()),
    ):
        started = start()
        work = t.work(started)
        results += work.wait(MINUTE), work.synchronize(), work.is_success()
        results += work.result(), work.get_future().wait(), work.is_completed()
        results += [work.unbox(work.boxed()) is started]
    return results


@alike
def the_exception_of_a_work(t):
    if torch.__version__ < "2.13":  # whose own Work cannot return it
        raise NotInThisTorch("exception")
    return finished(t).exception()


@alike
def the_work_of_a_receive(t):
    sending, work = t.dist.isend(t.x(1), t.next), t.work(t.dist.irecv(t.x(1)))
    return sending.wait(), work.wait(), work.source_rank(), work._source_rank()


# ---- What both refuse ----

CPU = torch.device("cpu")


def finished(t):
    work = t.dist.all_reduce(t.x(1), async_op=True)
    work.wait()
    return t.work(work)


REFUSED |= {
    "shrink_group": lambda t: t.dist.shrink_group([1]),
    "a second default group": lambda t: t.dist.init_process_group(t.backend),
    "no ranks to split off": lambda t: t.group.split_group([]),
    "a root that is no rank": lambda t: t.group.broadcast(t.x(1), SIZE),
    "a string for a tensor": lambda t: t.group.allreduce("x"),
    "no tensors": lambda t: t.group.allreduce([]),
    "options of another call": lambda t: t.group.allreduce([t.x(1)], options("BarrierOptions")),
    "too short a list": lambda t: t.dist.all_gather([t.x(1)], t.x(1)),
    "too short an output": lambda t: t.dist.all_gather_into_tensor(t.x(2), t.x(1)),
    "two dtypes": lambda t: t.dist.all_gather(t.xs(1), t.x(1).double()),
    "rows that do not divide": lambda t: t.dist.all_to_all_single(t.x(4), t.x(4)),
    "splits that do not add up": lambda t: t.dist.all_to_all_single(*t.xs(3)[:2], [], [2] * 3),
    "a bitwise op on floats": lambda t: t.dist.all_reduce(t.x(1), Op.BAND),
    "a sparse broadcast": lambda t: t.dist.broadcast(t.x(2).to_sparse(), 0),
    "a number for a timeout": lambda t: t.group.set_timeout(5),
    "starting to coalesce": lambda t: t.group._start_coalescing(CPU),
    "ending to coalesce": lambda t: t.group._end_coalescing(CPU),
    "a completion hook": lambda t: t.group._register_on_completion_hook(print),
    "waiting for hooks": lambda t: t.group._wait_for_pending_works(),
    "a backend for another device": lambda t: t.group._get_backend(torch.device("xpu")),
    "NCCL's id": lambda t: t.group._backend_id(dist.ProcessGroup.NCCL),
    "the source of a sum": lambda t: finished(t)._source_rank(),
    "a duration": lambda t: finished(t)._get_duration(),
}
if torch.__version__ < "2.15":
    REFUSED["split_group without a GPU"] = lambda t: t.dist.split_group(split_ranks=[[0, 1, 2]])

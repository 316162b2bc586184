"""Calls on GPU arrays give the bits of the same calls on host arrays."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from gpu_tools import TILE, assert_same_bits, assert_same_state, connect, values_for
from harness import run_ranks

import lpcoll
from lpcoll._arrays.dtypes import REDUCIBLE

ALGORITHMS = ["ring", "tree", "direct", "doubling", "hierarchical"]
ON_KERNELS = ["int8", "int4:rounding=stochastic", "e4m3", "adaptive:bits=4.5"]
STAGED = ["exact", "e5m2:scale=aps", "int4:refine=1", "adaptive:bits=3:refine=1"]
SKETCH_BYTES = 272  # of struct lp_sketch


class Twins:
    """Makes each call twice, on communicators that stay in step: on the GPU, and on the host."""

    def __init__(self, gpu, store, rank, size, on_gpu=True, **options):
        self.gpu, self.on_gpu = gpu, on_gpu
        self.comms = [connect(store, rank, size, generation=i, **options) for i in range(2)]

    def check(self, call, *arrays, what="", lacks_sketches=False):
        """`call(comm, *arrays)` may change any of them.

        From four ranks on, the host's lossy sums carry sketches, which kernels do not make.
        """
        host = [array.copy() for array in arrays]
        device = [self.gpu.array(array) if self.on_gpu else array.copy() for array in arrays]
        call(self.comms[0], *device)
        call(self.comms[1], *host)
        for got, expected in zip(device, host, strict=True):
            assert_same_bits(self.gpu.numpy(got) if self.on_gpu else got, expected, what)
        got, expected = (comm.stats() for comm in self.comms)
        assert self.gpu.warnings == []
        assert got.bits_per_value == expected.bits_per_value
        sketches, rest = divmod(expected.bytes_sent - got.bytes_sent, SKETCH_BYTES)
        assert rest == 0
        assert 0 < sketches <= got.bytes_sent // TILE if lacks_sketches else sketches == 0
        assert got.relative_error == pytest.approx(expected.relative_error, 1e-3, nan_ok=True)


def allreduce_like_the_simulator(store, rank, size, gpu, hosts, codecs, count, dtype):
    """The last rank keeps its array on the host."""
    place, read = (gpu.array, gpu.numpy) if rank < size - 1 else (np.copy, np.copy)
    comm = connect(store, rank, size)
    for codec in codecs:
        ours, theirs = lpcoll.ErrorFeedback(), [lpcoll.ErrorFeedback() for _ in range(size)]
        for index, algorithm in enumerate(ALGORITHMS):
            inputs = [values_for(peer, count, dtype, index) for peer in range(size)]
            inputs[0][[5, count // 2]] = np.inf, np.nan
            options = {"codec": codec, "algorithm": algorithm, "op": ["sum", "avg"][index % 2]}
            call = comm.stats().calls
            expected = lpcoll.simulate(inputs, hosts=hosts, call=call, feedback=theirs, **options)
            x = place(inputs[rank])
            assert comm.allreduce(x, feedback=ours, **options) is x
            assert_same_bits(read(x), expected, options)
            assert_same_state(ours, theirs[rank], options)
    assert gpu.warnings == []


@pytest.mark.parametrize("codecs", [ON_KERNELS, STAGED], ids=["kernels", "staged"])
@pytest.mark.parametrize(
    ("hosts", "dtype"), [([0, 0, 0], np.float32), ([0, 0, 1, 1], np.float16)], ids=["3", "2x2"]
)
def test_gpu_and_cpu_ranks_get_the_simulators_bits(gpu, codecs, hosts, dtype):
    arguments = (gpu, hosts, codecs, 3 * TILE + 777, dtype)
    run_ranks(
        allreduce_like_the_simulator, len(hosts), *arguments, hosts=hosts if any(hosts) else None
    )


def select_on_the_host(store, rank, size, gpu, hosts):
    """Beside an array that the kernels code. The last rank keeps its arrays on the host."""
    place, read = (gpu.array, gpu.numpy) if rank < size - 1 else (np.copy, np.copy)
    comm = connect(store, rank, size)
    ours, theirs = lpcoll.ErrorFeedback(), [lpcoll.ErrorFeedback() for _ in range(size)]
    options = {"codec": ["topk:decay=0.9", "int8"], "op": "avg"}
    for seed in range(2):
        inputs = [
            [values_for(peer, count, seed=seed) for count in (19 * TILE + 777, 2 * TILE)]
            for peer in range(size)
        ]
        expected = lpcoll.simulate(inputs, hosts=hosts, feedback=theirs, **options)
        results = comm.allreduce([place(x) for x in inputs[rank]], feedback=ours, **options)
        for result, each in zip(results, expected, strict=True):
            assert_same_bits(read(result), each, seed)
        assert_same_state(ours, theirs[rank], seed)
    assert gpu.warnings == []


@pytest.mark.parametrize("hosts", [[0, 1, 2], [0, 0, 1, 1]], ids=["3", "2x2"])
def test_topk_is_staged(gpu, hosts):
    run_ranks(select_on_the_host, len(hosts), gpu, hosts, hosts=hosts)


def many_pieces(store, rank, size, gpu, eager):
    if eager:
        gpu.switches.eager = True
    twins = Twins(gpu, store, rank, size, threads=2)
    for codec, algorithm, tiles in [
        *(("exact", algorithm, 90) for algorithm in ALGORITHMS),
        ("int4:refine=1", "direct", 290),
        ("adaptive:bits=3:refine=1", "direct", 37),
        ("e5m2:scale=aps", "ring", 50),
        ("bf16", "direct", 150),
    ]:
        feedback = {comm: lpcoll.ErrorFeedback() for comm in twins.comms}
        options = {"codec": codec, "algorithm": algorithm}

        def call(comm, x, feedback=feedback, options=options):
            comm.allreduce(x, feedback=feedback[comm], **options)

        twins.check(call, values_for(rank, tiles * TILE + 3), what=options)
        assert_same_state(*feedback.values(), options)


def test_arrays_of_more_pieces_than_the_pool_has_slots(gpu):
    run_ranks(many_pieces, 2, gpu, False)


def test_a_gpu_that_never_lags(standin):
    run_ranks(many_pieces, 2, standin, True)


def other_collectives(store, rank, size, gpu, codec):
    twins = Twins(gpu, store, rank, size, on_gpu=rank != 2)
    count = TILE + 501
    one, each = values_for(rank, count), values_for(rank, size * count, seed=1)
    own = slice(rank * count, (rank + 1) * count)
    sent = [(rank + 1) * (peer + 1) * 2500 * (peer != 1) for peer in range(size)]
    received = [(peer + 1) * (rank + 1) * 2500 * (rank != 1) for peer in range(size)]
    uneven = {"send_counts": sent, "recv_counts": received, "codec": codec}
    feedback = {comm: lpcoll.ErrorFeedback() for comm in twins.comms}
    calls = [
        (lambda c, x, y: c.allreduce(x, out=y, codec=codec), one, 0 * one),
        (lambda c, x: c.reduce(x, 1, op="avg", codec=codec), one),
        (lambda c, x: c.ibroadcast(x, 1, codec=codec).wait(), one),
        (lambda c, x, y: c.reduce_scatter(x, y, codec=codec, feedback=feedback[c]), each, one),
        (lambda c, x: c.ireduce_scatter(x, x[own], op="avg", codec=codec).wait(), each),
        (lambda c, x, y: c.allgather(x, y, codec=codec), one, each),
        (lambda c, x: c.iallgather(x[own], x, codec=codec).wait(), each),
        (lambda c, x: c.alltoall(x, x, codec=codec), each),
        (
            lambda c, x, y: c.ialltoall(x, y, **uneven).wait(),
            *(values_for(rank, sum(counts)) for counts in (sent, received)),
        ),
        (lambda c, x, y: c.gather(x, y if rank == 1 else None, 1), one, each),
        (lambda c, x, y: c.iscatter(x if rank == 0 else None, y).wait(), each, one),
    ]
    for index, (call, *arrays) in enumerate(calls):
        twins.check(call, *arrays, what=f"call {index}")
    assert_same_state(*feedback.values())


@pytest.mark.parametrize(
    "codec", ["exact", "int8:rounding=dither", "e4m3:scale=aps", "adaptive:bits=4"]
)
def test_every_collective(gpu, codec):
    run_ranks(other_collectives, 3, gpu, codec)


def hierarchical_slices(store, rank, size, gpu):
    twins = Twins(gpu, store, rank, size, on_gpu=rank != 1, algorithm="hierarchical")
    count = 9 * TILE + 501
    own = slice(rank * count, (rank + 1) * count)
    for codec, dtype in [("exact", "f2"), ("int8:rounding=dither", "f4"), ("int4:refine=1", "f4")]:
        feedback = {comm: lpcoll.ErrorFeedback() for comm in twins.comms}

        def scatter(comm, x, codec=codec, feedback=feedback):
            comm.reduce_scatter(x, x[own], op="avg", codec=codec, feedback=feedback[comm])

        def gather(comm, x, codec=codec):
            comm.allgather(x[own], x, codec=codec)

        for call in (scatter, scatter, gather):
            lacks = call is scatter and codec not in STAGED
            x = values_for(rank, size * count, dtype)
            twins.check(call, x, what=(codec, call), lacks_sketches=lacks)
        assert_same_state(*feedback.values(), codec)


def test_slices_that_other_ranks_and_hosts_pass_on(gpu):
    run_ranks(hierarchical_slices, 5, gpu, hosts=[0, 0, 0, 1, 2])


def every_dtype(store, rank, size, gpu):
    twins = Twins(gpu, store, rank, size)
    for name in filter(lambda name: gpu.has_dtype(np.dtype(name)), REDUCIBLE):
        x = values_for(rank, TILE + 33, name)
        for op in ["sum", "prod"] if "complex" in name else ["sum", "prod", "min", "max"]:
            twins.check(lambda comm, x, op=op: comm.allreduce(x, op=op), x, what=(name, op))
        for codec in ["int8", "adaptive:tol=0.01"] if "float" in name or "complex" in name else []:
            twins.check(
                lambda comm, x, codec=codec: comm.allreduce(x, op="avg", codec=codec),
                x,
                what=(name, codec),
            )
    near_overflow = np.full(5000, 16000, np.float16) * values_for(rank, 5000, bool)
    twins.check(lambda comm, x: comm.allreduce(x, codec="e2m0"), 2 * near_overflow)
    twins.check(lambda comm, x: comm.allreduce(x), np.array(rank + 0.5))
    twins.check(lambda comm, x: comm.allreduce(x, codec="int8"), np.zeros((3, 0), np.float32))


def test_every_dtype_and_op(gpu):
    run_ranks(every_dtype, 2, gpu)


def lists(store, rank, size, gpu):
    twins = Twins(gpu, store, rank, size, codec="int8")
    half = ml_dtypes.bfloat16 if gpu.has_dtype(ml_dtypes.bfloat16) else np.float16
    kinds = [(TILE + 9, "f4"), (7, "f4"), (0, "f4"), (5000, half), (300, "i8"), (4500, "f8")] * 2
    arrays = [values_for(rank, *kind, seed) for seed, kind in enumerate(kinds)]
    codecs = [None] * 6 + ["adaptive:bits=6", "e4m3", "int8", "e5m2:scale=aps", "exact", "int8"]
    feedback = {comm: lpcoll.ErrorFeedback() for comm in twins.comms}
    for algorithm in ("direct", "doubling"):

        def call(comm, *arrays, algorithm=algorithm):
            comm.allreduce(arrays, codec=codecs, algorithm=algorithm, feedback=feedback[comm])

        twins.check(call, *arrays, what=algorithm)
        assert_same_state(*feedback.values())
    twins.check(lambda comm, *arrays: comm.broadcast(arrays, 1), *arrays)
    twins.check(lambda comm, *arrays: comm.reduce(arrays[:6], out=arrays[6:]), *arrays)
    for number in (40, 1500):
        tiny = [values_for(rank, 1 + seed % 11, seed=seed) for seed in range(number)]
        twins.check(lambda comm, *arrays: comm.allreduce(arrays, codec="int8"), *tiny)


def test_lists_that_mix_codecs_and_dtypes(gpu):
    run_ranks(lists, 2, gpu)


def layouts(store, rank, size, gpu):
    twins = Twins(gpu, store, rank, size)
    views = [
        lambda x: x[1:],
        lambda x: x[::3],
        lambda x: x.reshape(60, 70).T,
        lambda x: x.reshape(60, 70)[3:50, 5:37],
        lambda x: x.reshape(6, 10, 7, 10)[::2, 1:, None, :, 1::3],
        lambda x: x.reshape(60, 70)[:, 8:9],
    ]
    if gpu.has_negative_strides:
        views += [lambda x: x[::-1], lambda x: x.reshape(6, 10, 70)[::-1, :, ::-2].T]
    for dtype, codec in [("f4", "int8"), ("u1", "exact"), ("c16", "exact")]:
        x, y = values_for(rank, 4200, dtype), values_for(rank, 4200, dtype, 1)
        for index, view in enumerate(views):

            def in_place(comm, x, view=view, codec=codec):
                comm.iallreduce(view(x), codec=codec).wait()

            def apart(comm, x, y, view=view, codec=codec):
                comm.allreduce(view(x), out=view(y), codec=codec)

            twins.check(in_place, x, what=(dtype, index))
            twins.check(apart, x, y, what=(dtype, index))
    twins.check(lambda comm, x: comm.allreduce([x[::2], x[1::2]]), x)
    twins.check(lambda comm, x, y: comm.allgather(x[::2], y.reshape(60, 70).T), x, y)


@pytest.mark.parametrize("kernels", ["1", "0"], ids=["kernel", "driver"])
def test_any_strides_and_nothing_between_them(gpu, kernels):
    run_ranks(layouts, 2, gpu, env={"LPCOLL_CUDA_KERNELS": kernels})


def wandering_feedback(store, rank, size, gpu):
    comm, reference = (connect(store, rank, size, generation=i) for i in range(2))
    ours, theirs = lpcoll.ErrorFeedback(), lpcoll.ErrorFeedback()
    for step, on_gpu in enumerate([False, True, True, True, True, True, False]):
        values = values_for(rank, TILE + 5, seed=step)
        x = gpu.array(values) if on_gpu else values.copy()
        comm.allreduce(x, codec="int4", feedback=ours)
        reference.allreduce(values, codec="int4", feedback=theirs)
        assert_same_bits(gpu.numpy(x) if on_gpu else x, values, step)
        if step == 2:
            ours.scale(0.5)
            theirs.scale(0.5)
        elif step == 3:
            ours = pickle.loads(pickle.dumps(ours))
        elif step == 4:
            on_device = [gpu.array(residual) for residual in ours.state_dict()["residuals"]]
            ours.load_state_dict({"version": 1, "residuals": on_device})
    assert_same_state(ours, theirs)
    assert np.any(ours.state_dict()["residuals"][0])


def test_feedback_follows_the_arrays(gpu):
    run_ranks(wandering_feedback, 2, gpu)


def messages(store, rank, size, gpu):
    comm, peer = connect(store, rank, size), 1 - rank
    counts = [0, 1, TILE, TILE + 1, *[40 * TILE + 7] * 10]
    inboxes = [gpu.array(np.zeros(count, np.float32)) for count in counts]
    requests = [
        comm.isend(gpu.array(values_for(rank, n, seed=i)), peer) for i, n in enumerate(counts)
    ]
    requests += [comm.irecv(inbox) for inbox in inboxes]
    assert [request.wait() for request in requests] == [None] * len(counts) + [peer] * len(counts)
    for index, inbox in enumerate(inboxes):
        assert_same_bits(gpu.numpy(inbox), values_for(peer, counts[index], seed=index))

    matrix = values_for(0, 90000, np.int16).reshape(300, 300)
    if rank == 0:
        comm.send(gpu.array(matrix).T, 1)
        comm.send(matrix, 1)
    else:
        on_host, on_gpu = np.empty_like(matrix), gpu.array(np.zeros((300, 600), np.int16))
        assert (comm.recv(on_host), comm.recv(on_gpu[:, ::2], 0)) == (0, 0)
        assert_same_bits(on_host, matrix.T)
        assert_same_bits(gpu.numpy(on_gpu)[:, ::2], matrix)
        assert not gpu.numpy(on_gpu)[:, 1::2].any()
    comm.barrier()


def test_send_and_recv(gpu):
    run_ranks(messages, 2, gpu)


def without_a_network(store, rank, size, gpu):
    def read(x):
        return x if isinstance(x, np.ndarray) else gpu.numpy(x)

    values = values_for(0, 20 * TILE + 40).reshape(-1, 8)
    for codec in ("int8:rounding=stochastic", "e5m2:scale=aps", "nvfp4", "exact"):
        x = gpu.array(values).T
        expected = lpcoll.quantize(values.T, codec)
        assert_same_bits(read(lpcoll.quantize(x, codec)), expected, codec)
        payload = lpcoll.encode(x, codec)
        assert payload == lpcoll.encode(values.T, codec)
        assert lpcoll.decode(payload, x) is x
        assert_same_bits(gpu.numpy(x), expected, codec)
    with pytest.raises(ValueError, match="truncated"):
        lpcoll.decode(payload[:-1], x)
    assert_same_bits(gpu.numpy(x), expected)

    inputs = [values, 2 * values]
    result = lpcoll.simulate([gpu.array(each) for each in inputs], "int4")
    assert_same_bits(read(result), lpcoll.simulate(inputs, "int4"))


def test_quantize_encode_decode_and_simulate(gpu):
    run_ranks(without_a_network, 1, gpu)

"""Runs exchanges, with a communicator as the carrier of their bytes, and checks them by `direct`.

A `place` is `HOST`, or a GPU of tests/cuda/gpus.py.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import lpcoll
from lpcoll import _exchange
from lpcoll._arrays import views
from lpcoll._measures import INPUT, RESULT, RESULT_ERROR, new_measures
from lpcoll._operands import Packed
from lpcoll._submit import BLOCKING, submit_any

TILE = 16384
BFLOAT16 = ml_dtypes.bfloat16


class Host:
    array = numpy = staticmethod(np.array)

    def current_stream(self):
        return 0


HOST = Host()
UNWRITTEN = b"\xa5" * 16


def address(x):
    return views.anywhere(x).footprint().ctypes.data


def buffer(place, size):
    """Not of zeros, which would hide bytes that nobody wrote."""
    return place.array(np.full(size, UNWRITTEN[0], np.uint8))


def carry(comm, plan, nonces, place=HOST, spoil=lambda phase, data: None):
    """Run an exchange, and return it. `spoil` may change what this rank has received."""
    agreement, exchange, stream = plan.compare(), plan.start(nonces), place.current_stream()
    sent, row = buffer(place, plan.send_bytes), buffer(place, plan.row_bytes)
    exchange.encode(address(sent), stream)
    agreement.wait()
    received = np.empty(plan.recv_bytes, np.uint8)
    if plan.scatters:
        splits = {"send_counts": plan.send_splits, "recv_counts": plan.recv_splits}
        comm.alltoall(place.numpy(sent), received, **splits)
        assert UNWRITTEN not in received.tobytes()
        spoil("reduce", received)
    received = place.array(received)
    exchange.reduce(address(received), address(row), stream)
    rows = np.empty(plan.gathers * comm.size * plan.row_bytes, np.uint8)
    if plan.gathers:
        comm.allgather(place.numpy(row), rows)
        assert UNWRITTEN not in rows.tobytes()
        spoil("decode", rows)
    rows = place.array(rows)
    exchange.decode(address(rows), stream)
    exchange.relative_errors()  # the buffers must last until then
    return exchange


class Array(NamedTuple):
    count: int
    codec: str
    dtype: Any = np.float32
    feedback: bool = False


class Case(NamedTuple):
    """One call. The count of a reduce-scatter or an all-gather is that of a slice."""

    collective: str
    arrays: list[Array]
    op: str = "avg"
    in_place: bool = True
    overflows: bool = False


def values(seed, count, dtype):
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return random.integers(0, 100, count).astype(dtype)
    real = random.standard_normal(count) * 2.0 ** random.integers(-3, 4, count)
    return (real + 1j * real[::-1] if np.dtype(dtype).kind == "c" else real).astype(dtype)


class Operands:
    """A case's arrays and residuals on one rank. The residuals do not start at zero."""

    def __init__(self, case, seed, rank, size, place):
        self.case, self.inputs, self.outputs, self.residuals = case, [], [], []
        slices = {"reduce_scatter": (size, 1), "allgather": (1, size)}.get(case.collective, (1, 1))
        for index, (count, _, dtype, feedback) in enumerate(case.arrays):
            x = values([seed, index, rank], slices[0] * count, dtype)
            if case.overflows and rank == size - 1:
                x[5], x[-1] = np.inf, np.nan
            residual = values([seed, index, rank, 1], x.size * (1 + np.iscomplexobj(x)), "f4") / 64
            self.residuals.append(place.array(residual) if feedback else None)
            own = slice(rank * count, (rank + 1) * count)
            if case.in_place and case.collective == "allgather":
                out = place.array(np.tile(x, size))
                x = out[own]
            elif case.in_place:
                x = place.array(x)
                out = x[own] if case.collective == "reduce_scatter" else x
            else:
                x, out = place.array(x), place.array(np.ones(slices[1] * count, dtype))
            self.inputs.append(x)
            self.outputs.append(out)

    def call(self, owner):
        """Pass the arguments to the case's collective in `owner`."""
        case = self.case
        feedback = [r if r is None else lpcoll.ErrorFeedback._around(r) for r in self.residuals]
        codecs = [array.codec for array in case.arrays]
        if case.collective == "allreduce":
            options = {"op": case.op, "codec": codecs, "feedback": feedback}
            return owner.allreduce(self.inputs, out=self.outputs, **options)
        options = {"op": case.op, "feedback": feedback[0]} if case.collective != "allgather" else {}
        run = getattr(owner, case.collective)
        return run(self.inputs[0], self.outputs[0], codec=codecs[0], **options)

    def bits(self, place):
        arrays = [*self.inputs, *self.outputs, *(r for r in self.residuals if r is not None)]
        return [place.numpy(x).tobytes() for x in arrays]


def check_against_direct(comm, exchanger, cases, place=HOST, rounds=2):
    """Run the cases as one plan, and one by one on `comm`, whose algorithm is `direct`."""
    ours, theirs = (
        [Operands(case, seed, comm.rank, comm.size, where) for seed, case in enumerate(cases)]
        for where in (place, HOST)
    )
    plan = exchanger.plan([operands.call(_exchange) for operands in ours])
    for step in range(1, rounds + 1):
        nonces = [step << 32 | index for index in range(len(cases))]
        outcomes = carry(comm, plan, nonces, place).outcomes()
        for got, expected, nonce, outcome in zip(ours, theirs, nonces, outcomes, strict=True):
            error, measures = outcome
            comm._handle.set_nonce(nonce)
            direct = expected.call(_exchange)._replace(measures=np.zeros_like(measures))
            submit_any(comm._handle, True, *direct)
            wanted, what = comm.stats().relative_error, (comm.size, step, got.case)
            same = [a == b for a, b in zip(got.bits(place), expected.bits(HOST), strict=True)]
            assert all(same), (what, same)
            totals = comm.allreduce(np.stack([measures, direct.measures]), codec="exact")
            if step > 1 and got.case.in_place and got.case.collective == "allreduce":
                # All ranks start from the last result. Only a communicator sees that their errors
                # are alike, and raises its estimate.
                assert not wanted < error * (1 - 1e-5), (what, error, wanted)
                wanted = error if comm.size >= 4 else wanted
            both_nan = math.isnan(error) and math.isnan(wanted)
            assert both_nan or math.isclose(error, wanted, rel_tol=1e-5), (what, error, wanted)
            if not got.case.overflows:
                np.testing.assert_allclose(*totals, rtol=1e-4, err_msg=str(what))
    carried = plan.send_bytes + plan.gathers * (comm.size - 1) * plan.row_bytes
    assert sum(plan.bytes_sent) == carried


def bucket(dtype, feedback):
    """Parameters as DDP has them: large and small, under several codecs."""
    sizes = (3 * TILE + 77, 768, 0, TILE, 1, 5000, 2 * TILE - 3)
    codecs = ("int8", "exact", "int8", "adaptive:bits=4.5", "e4m3", "exact", "int4:rounding=dither")
    return [Array(*each, dtype, feedback) for each in zip(sizes, codecs, strict=True)]


# Each is the calls of one plan. The GPU's kernels serve all of them.
PLANS = [
    [Case("allreduce", bucket(np.float32, True)), Case("allreduce", bucket(BFLOAT16, False))],
    [Case("allreduce", bucket(BFLOAT16, True), "sum", in_place=False)],
    [Case("allreduce", bucket(np.float16, True)[:4])],
    [Case("allreduce", [Array(TILE + 9, "adaptive:bits=8", feedback=True)], overflows=True)],
    [Case("allreduce", [Array(9000, "exact"), Array(300, "exact", np.float16)], overflows=True)],
    [Case("allreduce", [Array(9000, "mxfp4:rounding=stochastic", np.complex64, True)])],
    [Case("allreduce", [Array(3, "int8")]), Case("allreduce", [Array(0, "int8")])],
    [Case("allreduce", [Array(0, "int8")])],
    [
        Case("reduce_scatter", [Array(TILE + 5, "adaptive:bits=3:rounding=dither", feedback=True)]),
        Case("reduce_scatter", [Array(999, "exact", BFLOAT16, True)], "sum", in_place=False),
        Case("reduce_scatter", [Array(999, "int8", np.float16)], in_place=False),
    ],
    [
        Case("allgather", [Array(TILE + 5, "int6:rounding=dither", BFLOAT16)]),
        Case("allgather", [Array(777, "exact", BFLOAT16)], overflows=True),
        Case("allgather", [Array(777, "exact")], in_place=False),
    ],
    [
        Case("allgather", [Array(1001, "e5m2")], in_place=False),
        Case("allreduce", [Array(7000, "bf16", feedback=True)]),
        Case("reduce_scatter", [Array(1001, "int3")]),
    ],
    [
        Case(
            "allreduce",
            [Array(TILE + 300, f"adaptive:bits={b}:result_bits={9 - b}") for b in (3, 6)],
        )
    ],
]


def check_packed(comm, way, hosts=None, place=HOST):
    """Scatter and gather packed arrays by an algorithm or an "exchange", and check each array."""
    size, rank, algorithm = comm.size, comm.rank, way.replace("exchange", "direct")
    codecs = ["int8", "exact", "int4", "adaptive:bits=4", "e4m3"]
    even = np.array([TILE + 77, 13, 0, 2 * TILE + 5, 999])
    uneven = np.array([np.roll(even, row) for row in range(size)])

    def run(call):
        if way == "exchange":
            plan = _exchange.Exchanger(comm).plan([call])
            measures = carry(comm, plan, [1], place).outcomes()[0][1]
        else:
            measures = new_measures(len(codecs) + (call.x.rider is not None))
            submit_any(comm._handle, BLOCKING, *call._replace(algorithm=way, measures=measures))
        return comm.allreduce(measures)

    def alone(inputs, codec, collective, **options):
        return lpcoll.simulate(inputs, codec, algorithm, hosts, collective=collective, **options)

    def squares(x):
        return np.square(np.asarray(x, np.float64)).sum()

    for widths, dtype in ((even, np.float32), (uneven, np.float32), (even, BFLOAT16)):
        table = np.broadcast_to(widths, (size, len(codecs)))
        ends = table.cumsum(axis=1)
        inputs = [values(each, size * even.sum(), dtype).reshape(size, -1) for each in range(size)]
        feedback = [
            lpcoll.ErrorFeedback._around(place.array(np.zeros(count, np.float32)))
            if count and codec != "exact"
            else None
            for codec, count in zip(codecs, table.sum(axis=0), strict=True)
        ]
        row = place.array(np.ones(even.sum(), dtype))
        rows = place.array(np.ones_like(inputs[0]))
        shares = [values(each, 70, np.float64) * 1e8**each for each in range(size)]
        rider = None if way == "exchange" else place.array(shares[rank])
        x = Packed(place.array(inputs[rank]), widths, rider)
        summed = run(_exchange.reduce_scatter(x, row, op="avg", codec=codecs, feedback=feedback))
        gathered = run(_exchange.allgather(Packed(row, widths), rows, codec=codecs))
        row, rows = place.numpy(row), place.numpy(rows)
        if rider is not None:
            means = comm.allgather(place.numpy(rider), np.empty((size, 70)))
            assert (means == means[0]).all()
            np.testing.assert_allclose(means[0], np.mean(shares, axis=0), rtol=1e-12)

        for index, codec in enumerate(codecs):
            residuals, norms = [], np.zeros(3)
            for owner in range(size):
                # A slice's bits do not depend on the others, so any of its size can stand in.
                columns = slice(ends[owner, index] - table[owner, index], ends[owner, index])
                slices = [np.tile(each[owner, columns], (size, 1)) for each in inputs]
                kept = [feedback[index] and lpcoll.ErrorFeedback() for _ in range(size)]
                mean = alone(slices, codec, "reduce_scatter", op="avg", feedback=kept)[owner]
                seen = alone([mean] * size, codec, "allgather")[owner]
                assert owner != rank or row[columns].tobytes() == mean.tobytes(), (way, codec)
                assert rows[owner, columns].tobytes() == seen.tobytes(), (way, codec)
                if kept[rank]:
                    residuals += [np.split(kept[rank].state_dict()["residuals"][0], size)[owner]]
                error = seen.astype(np.float64) - mean.astype(np.float64)
                norms += squares([each[0] for each in slices]), squares(mean), squares(error)
            if feedback[index]:
                (residual,) = feedback[index].state_dict()["residuals"]
                assert np.array_equal(residual, np.concatenate(residuals)), (way, codec)
            if codec != "exact" and dtype is np.float32:
                found = summed[index, INPUT], summed[index, RESULT], gathered[index, RESULT_ERROR]
                np.testing.assert_allclose(found, norms, rtol=1e-3, err_msg=f"{way} {codec}")

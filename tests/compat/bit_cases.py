"""The calls whose bits a release promises, and their digests. It uses only the public API.

Random rounding depends on a call's number, so add a case at the end of its list.
"""

import functools
import hashlib
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

import lpcoll

ALGORITHMS = ("ring", "tree", "direct", "doubling", "hierarchical")
FLOATS = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128")
MEDIUM = 35_003  # two tiles and a ragged one
LARGE = 700_001  # several frames in each shard

# Each with its nominal bits per value. `tol` takes as many as it needs.
CODECS = {
    "exact": 0,
    "bf16": 16,
    "fp16": 16.125,
    "fp16:scale=aps": 16,
    "fp16:scale=none": 16,
    "int2": 2.25,
    "int4": 4.25,
    "int8": 8.25,
    "int11": 11.25,
    "int16": 16.25,
    "int5:block=16": 6,
    "int7:block=16384": 7,
    "int4:rounding=stochastic": 4.25,
    "int4:rounding=stochastic:seed=7": 4.25,
    "int3:rounding=dither:seed=18446744073709551615": 3.25,
    "int4:refine=1": 8.5,
    "int12:refine=2:rounding=dither": 36.75,
    "e4m3": 8.125,
    "e5m2:block=256": 8,
    "e3m0:rounding=stochastic": 4.125,
    "e2m1:rounding=dither:refine=1": 8.25,
    "e7m13": 21.125,
    "e4m3:scale=aps": 8,
    "e5m2:scale=aps:rounding=stochastic": 8,
    "e4m3:scale=none": 8,
    "mxfp8": 8.25,
    "mxfp4": 4.25,
    "mxfp4:rounding=stochastic:block=64": 4.125,
    "adaptive:bits=2": 2,
    "adaptive:bits=4.5": 4.5,
    "adaptive:bits=8": 8,
    "adaptive:bits=12": 12,
    "adaptive:bits=4:rounding=stochastic:seed=3": 4,
    "adaptive:bits=3:rounding=dither:refine=1": 6,
    "adaptive:tol=0.1": None,
    "adaptive:tol=1e-3:rounding=dither": None,
    "adaptive:tol=1e-6": None,
    "adaptive:tol=1e-10": None,
}
# One for each way through a reduction.
KINDS = (
    "exact",
    "int8",
    "e4m3:scale=aps",
    "adaptive:bits=4:rounding=stochastic:seed=3",
    "adaptive:tol=1e-3:rounding=dither",
)


def _hashes(keys):
    """SplitMix64. NumPy's generators and libm's functions may change; integer arithmetic cannot."""
    x = keys * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


@functools.cache
def _gradient(rank, count):
    """Float64 values with large and small stretches, outliers, and stretches of zeros."""
    index = np.arange(count, dtype=np.uint64)
    noise = _hashes(index + np.uint64((rank + 1) << 32))
    stretch = _hashes(index // np.uint64(200) + np.uint64(1))
    exponents = (stretch % np.uint64(9)).astype(np.int32) + 4 * (noise % np.uint64(251) == 0)
    values = np.ldexp((noise.view(np.int64) >> 11).astype(np.float64), exponents - 60)
    values[stretch % np.uint64(23) == 0] = 0
    return values


class Array(NamedTuple):
    codec: str | None
    dtype: str = "float32"
    count: int = MEDIUM
    values: str = "plain"  # or "tiny", "huge" or "non-finite"

    def __str__(self):
        words = [self.codec or "default", f"{self.dtype}[{self.count}]"]
        return " ".join(words + [self.values] * (self.values != "plain"))

    @property
    def is_oversized(self):
        """Whether the codec may take more bits than the array's own values have."""
        width = {"float16": 16, "bfloat16": 16, "float32": 32, "complex64": 32}.get(self.dtype, 64)
        bits = CODECS[self.codec or "exact"]
        return width == 16 if bits is None else bits > width

    def make(self, rank, start=0):
        dtype = np.dtype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)
        end = start + self.count * (2 if dtype.kind == "c" else 1)
        x = _gradient(rank, 1 << end.bit_length())[start:end]
        if dtype.kind in "iub":
            return (x * 1000).astype(np.int64).astype(dtype)
        real = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        limits = ml_dtypes.finfo(real)
        if self.values in ("tiny", "huge"):
            x = np.ldexp(x, limits.minexp if self.values == "tiny" else limits.maxexp - 8)
        # Through float32, since not every NumPy rounds float64 straight to 16 bits.
        x = x.copy() if real == np.float64 else x.astype(np.float32).astype(real, copy=False)
        if self.values == "non-finite":
            x[rank * 700 :: 9001], x[rank + 300 :: 20_001] = np.inf, np.nan
        return x.view(dtype)


def digest(*items):
    """Of arrays, bytes and strings. All NaNs count as one, since processors make different ones."""
    state = hashlib.sha256()
    for item in items:
        if isinstance(item, np.ndarray):
            state.update(f"{item.dtype.name}{item.shape}".encode())
            is_nan = np.isnan(item)
            if is_nan.any():
                state.update(is_nan)
                item = item[~is_nan]
            item = np.ascontiguousarray(item).view(np.uint8)
        state.update(item.encode() if isinstance(item, str) else item)
    return state.hexdigest()[:8]


def _key(arrays, *words):
    return " ".join(["oversized"] * any(a.is_oversized for a in arrays) + [w for w in words if w])


def _residuals(feedback):
    return feedback.state_dict()["residuals"] if feedback else []


class Allreduce(NamedTuple):
    arrays: tuple[Array, ...]
    algorithm: str
    op: str = "sum"
    calls: int = 1  # more than one use error feedback
    form: str = ""  # in place, or else "out", "request" or "strided"
    name: str = ""  # of a list

    @property
    def key(self):
        words = (self.name or str(self.arrays[0]), self.algorithm, self.op, self.form)
        return _key(self.arrays, "allreduce", *words, "feedback" * (self.calls > 1))

    def _codec(self):
        return [array.codec for array in self.arrays] if self.name else self.arrays[0].codec

    def _input(self, rank, call):
        arrays = [array.make(rank, 7 * call + 3 * i) for i, array in enumerate(self.arrays)]
        if self.form == "strided":
            arrays = [np.repeat(x, 2)[::2] for x in arrays]
        return arrays if self.name else arrays[0]

    def _digest(self, result, algorithm, feedback):
        return digest(*(result if self.name else [result]), algorithm, *_residuals(feedback))

    def run(self, comm):
        """Return this rank's digest."""
        feedback = lpcoll.ErrorFeedback() if self.calls > 1 else None
        options = {"codec": self._codec(), "algorithm": self.algorithm, "op": self.op}
        digests = []
        for call in range(self.calls):
            x = self._input(comm.rank, call)
            out = np.empty_like(x) if self.form == "out" else None
            if self.form == "request":
                result = comm.iallreduce(x, feedback=feedback, **options).wait()
            else:
                result = comm.allreduce(x, out=out, feedback=feedback, **options)
            digests.append(self._digest(result, comm.stats().algorithm, feedback))
        return digest(*digests)

    def simulate(self, hosts, earlier_calls, accumulate="wide"):
        """Return the digest of what `run` would return on each rank."""
        feedback = [lpcoll.ErrorFeedback() for _ in hosts] if self.calls > 1 else None
        by_call = []
        for call in range(self.calls):
            inputs = [self._input(rank, call) for rank in range(len(hosts))]
            result, stats = lpcoll.simulate(
                *(inputs, self._codec(), self.algorithm, hosts, earlier_calls + call),
                op=self.op,
                feedback=feedback,
                accumulate=accumulate,
                stats=True,
            )
            by_rank = [self._digest(result, stats.algorithm, f) for f in feedback or [None]]
            by_call.append(by_rank if feedback else by_rank * len(hosts))
        return digest(*(digest(*digests) for digests in zip(*by_call, strict=True)))


class Collective(NamedTuple):
    """Any call that the simulator lacks. The array's count is that of one slice."""

    name: str
    array: Array
    op: str = ""
    calls: int = 1  # more than one use error feedback

    @property
    def key(self):
        words = (self.name, str(self.array), self.op, "feedback" * (self.calls > 1))
        return _key([self.array], *words)

    def _call(self, comm, start, feedback):
        rank, size, root, count = comm.rank, comm.size, comm.size - 1, self.array.count

        def make(length):
            return self.array._replace(count=length).make(rank, start)

        codec = {"codec": self.array.codec}
        reduction = {"op": self.op, "feedback": feedback, **codec}
        match self.name:
            case "allreduce":
                return comm.allreduce(make(count), **reduction)
            case "reduce":
                return comm.reduce(make(count), root, **reduction)
            case "reduce_scatter":
                return comm.reduce_scatter(make(size * count), make(count), **reduction)
            case "allgather":
                return comm.allgather(make(count), make(size * count), **codec)
            case "broadcast":
                return comm.broadcast(make(count), root, **codec)
            case "alltoall":
                return comm.alltoall(make(size * count), make(size * count), **codec)
            case "alltoallv":
                sent = [count * ((rank + 2 * peer) % 3) // 2 for peer in range(size)]
                received = [count * ((peer + 2 * rank) % 3) // 2 for peer in range(size)]
                x, out = make(sum(sent)), make(sum(received))
                return comm.alltoall(x, out, send_counts=sent, recv_counts=received, **codec)
            case "gather":
                return comm.gather(make(count), make(size * count), root)
            case "scatter":
                return comm.scatter(make(size * count), make(count), root)
        raise ValueError(self.name)

    def run(self, comm):
        """Return this rank's digest."""
        feedback = lpcoll.ErrorFeedback() if self.calls > 1 else None
        digests = []
        for call in range(self.calls):
            result = self._call(comm, 7 * call, feedback)
            digests.append(digest(result, comm.stats().algorithm, *_residuals(feedback)))
        return digest(*digests)


MIXED = (
    Array("int8", "float32", 20_001),
    Array("exact", "float64", 100),
    Array("adaptive:bits=4.5", "bfloat16", 17_000),
    Array("e4m3:scale=aps", "float32", 0),
    Array("e5m2:scale=aps:rounding=stochastic", "float16", 5000),
    Array("exact", "float16", 333),
    Array("e4m3:scale=aps", "float64", 4000, "tiny"),
    Array("int5:block=16", "complex64", 1234),
)
LISTS = {
    "mixed list": MIXED,
    "mixed list with tol": (*MIXED, Array("adaptive:tol=0.1", "float64", 9000)),
    "list of 16-bit arrays": (Array("adaptive:tol=1e-6", "float16"), Array("fp16", "bfloat16")),
    "tiny arrays": tuple(Array("adaptive:bits=8", count=i % 37) for i in range(100)),
    "mixed tiny arrays": tuple(Array(KINDS[i % 4], FLOATS[i % 5], i) for i in range(60)),
}


def allreduce_cases():
    """Every codec under every algorithm. Other traits take turns, so that each meets them all."""
    for codec, algorithm in itertools.product(CODECS, ALGORITHMS):
        yield Allreduce((Array(codec),), algorithm)
    turns = itertools.cycle(itertools.product(("avg", "sum"), ALGORITHMS))
    for codec in CODECS:
        for dtype in FLOATS[:5]:
            op, algorithm = next(turns)
            yield Allreduce((Array(codec, dtype, 17_001),), algorithm, op)
        next(turns)
    for codec, algorithm in itertools.product(KINDS, ALGORITHMS):
        yield Allreduce((Array(codec, "complex128", 9000),), algorithm, "avg", form="out")
        yield Allreduce((Array(codec, "float16", 9000, "huge"),), algorithm, "avg")
    for codec, algorithm in itertools.product(("exact", "adaptive:bits=8"), (*ALGORITHMS, "auto")):
        for count in (0, 1, 65, 1000, LARGE):
            yield Allreduce((Array(codec, count=count),), algorithm, "avg")
    for codec, form in itertools.product(KINDS, ("out", "request", "strided")):
        op, algorithm = next(turns)
        yield Allreduce((Array(codec),), algorithm, op, form=form)
    for codec, algorithm in zip(KINDS, ALGORITHMS, strict=True):
        yield Allreduce(
            (Array(codec, "bfloat16" if codec == "exact" else "float32", LARGE),), algorithm
        )
    for codec, dtype in itertools.product(KINDS, ("float32", "float64")):
        for values in ("tiny", "huge", "non-finite"):
            op, algorithm = next(turns)
            yield Allreduce((Array(codec, dtype, 21_000, values),), algorithm, op)
    for dtype, op in itertools.product(("int8", "uint64", "float16"), ("min", "max", "prod")):
        yield Allreduce((Array("exact", dtype, 5000),), next(turns)[1], op)
    for algorithm in (*ALGORITHMS, "auto"):
        for name, arrays in LISTS.items():
            yield Allreduce(arrays, algorithm, next(turns)[0], name=name)
        yield Allreduce(MIXED, algorithm, "avg", calls=3, name="mixed list")
        for codec, dtype in zip((*KINDS[:4], "int4:refine=1"), FLOATS, strict=False):
            yield Allreduce((Array(codec, dtype, 17_001),), algorithm, calls=3)
        yield Allreduce((Array("mxfp4", values="non-finite"),), algorithm, "avg", calls=2)
    yield Allreduce((Array("adaptive:bits=2", count=LARGE),), "direct", "avg", calls=2)
    yield Allreduce((Array("int16", "float16"),), "direct", calls=2)
    yield Allreduce((Array("exact", "int32", 100), *MIXED), "direct", name="list with integers")


def other_cases():
    """The communicator's default codec is int8."""
    for name in ("reduce", "reduce_scatter", "allgather", "broadcast", "alltoall", "alltoallv"):
        ops = itertools.cycle(("sum", "avg") if name.startswith("reduce") else ("",))
        for codec in KINDS:
            for dtype, count in (("float32", 17_001), ("bfloat16", 900), ("float64", 2000)):
                yield Collective(name, Array(codec, dtype, count), next(ops))
        for count in (0, 4095, 4096, LARGE if name in ("reduce", "broadcast") else LARGE // 5):
            yield Collective(name, Array(None, count=count), next(ops))
    for name, count in itertools.product(("reduce", "reduce_scatter"), (900, 50_001)):
        yield Collective(name, Array("adaptive:bits=4.5", count=count), "avg", calls=3)
    for name, dtype in itertools.product(("gather", "scatter"), ("float32", "int16")):
        yield Collective(name, Array(None, dtype))
    for count, op in itertools.product((4095, 4096), ("sum", "max")):
        yield Collective("allreduce", Array(None, count=count), op)


def on_rank(store, rank, size, options):
    """Return this rank's digest of each case."""
    with lpcoll.Communicator.from_store(store, rank, size, codec="int8", **options) as comm:
        return [(case.key, case.run(comm)) for case in (*allreduce_cases(), *other_cases())]


def simulated(hosts):
    """Yield the all-reduces of `on_rank`, from the simulator."""
    calls = 0
    for case in allreduce_cases():
        yield case.key, case.simulate(hosts, calls)
        calls += case.calls


def simulated_only(hosts):
    """Yield what real ranks cannot do: large jobs, and narrow accumulators."""
    for codec, algorithm in itertools.product(KINDS, ALGORITHMS):
        case = Allreduce((Array(codec, count=3000),), algorithm, "avg")
        yield case.key, case.simulate(hosts, 5)
    for codec, accumulate in itertools.product(("bf16", "e4m3:scale=aps"), ("low", "kahan")):
        for algorithm in ("ring", "direct", "hierarchical"):
            case = Allreduce((Array(codec, count=500),), algorithm)
            yield f"{case.key} {accumulate}", case.simulate(hosts, 0, accumulate)


def without_a_network(function):
    """Yield a digest of `function(x, codec)` for each codec and dtype."""
    for codec, dtype in itertools.product(CODECS, FLOATS[:5]):
        array = Array(codec, dtype, 17_001)
        arrays = [array, *(array._replace(count=count) for count in (0, 1, 255))]
        arrays += [array._replace(count=500, values=values) for values in ("tiny", "huge")]
        yield _key([array], codec, dtype), digest(*(function(a.make(0), codec) for a in arrays))


def choices_of_auto(count):
    """Yield the algorithm that `auto` takes for an array of this many values."""
    x = np.zeros(count, np.float32)
    jobs = ((2, 1), (2, 2), (5, 1), (5, 3), (8, 8), (16, 4), (64, 1), (100, 100), (130, 130))
    codecs = ("exact", "int8", "adaptive:bits=4.5", "adaptive:tol=0.1")
    for (size, hosts), codec in itertools.product(jobs, codecs):
        for link in (None, "200mbit:100ms", "100gbit") if hosts > 1 else (None,):
            key = f"{size} ranks on {hosts} hosts, {codec}, link {link}"
            if size * count <= 2_000_000:
                _, stats = lpcoll.simulate([x] * size, codec, hosts=hosts, link=link, stats=True)
                yield key, stats.algorithm

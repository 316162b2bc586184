"""The soak's calls."""

import random

import numpy as np
from oracle import ALGORITHMS

OTHERS = ["reduce", "broadcast", "reduce_scatter", "allgather", "alltoall", "gather", "scatter"]
LARGEST = 200_000

# The most that one rounding may be off, as a share of the largest value.
CODECS = {
    "exact": 0,
    "bf16": 2**-8,
    "fp16": 2**-10,
    "int8": 2**-7,
    "int6:rounding=stochastic": 2**-4,
    "e4m3": 2**-4,
    "e5m10:scale=aps": 2**-10,
    "adaptive:bits=8": 2**-4,
}


class Workload:
    """Random calls, the same on every rank, on whole numbers whose sums are exact."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pool = np.random.default_rng(seed).integers(-100, 101, 8 * LARGEST).astype(np.float32)

    def call(self, comm):
        choose, rank, size = self.random.choice, comm.rank, comm.size
        count = int(LARGEST ** (self.random.random() ** 2)) - 1  # mostly small, and some zero
        codec, root = choose(list(CODECS)), self.random.randrange(size)
        name = choose(["allreduce"] * len(OTHERS) + OTHERS)
        length = count * (size if name in ("reduce_scatter", "alltoall", "scatter") else 1)
        starts = [self.random.randrange(len(self.pool) - length) for _ in range(size)]
        inputs = [self.pool[start : start + length] for start in starts]
        x, own = inputs[rank].copy(), slice(rank * count, (rank + 1) * count)
        one, every = np.empty(count, np.float32), np.empty(count * size, np.float32)

        options = {"codec": codec}
        if name == "allreduce":
            args, result, expected = [x], x, sum(inputs)
            options["algorithm"] = choose(["auto", *ALGORITHMS])
        elif name == "reduce":
            args, result, expected = [x, root], x, sum(inputs) if rank == root else inputs[rank]
        elif name == "broadcast":
            args, result, expected = [x, root], x, inputs[root]
        elif name == "reduce_scatter":
            args, result, expected = [x, one], one, sum(inputs)[own]
        elif name == "allgather":
            args, result, expected = [x, every], every, np.concatenate(inputs)
        elif name == "alltoall":
            args, result, expected = [x, every], every, np.concatenate([i[own] for i in inputs])
        elif name == "scatter":
            args, result, expected, options = [x, one, root], one, inputs[root][own], {}
        else:
            args, options = [x, every, root], {}
            result, expected = (
                (every, np.concatenate(inputs)) if rank == root else (x, inputs[rank])
            )

        if choose([True, False, False]):
            getattr(comm, f"i{name}")(*args, **options).wait()
        else:
            getattr(comm, name)(*args, **options)
        error = np.abs(result - expected).max(initial=0)
        allowed = 100 * size * size * CODECS[options.get("codec", "exact")]
        assert error <= allowed, f"{name} of {count}, {options}, is off by {error}"

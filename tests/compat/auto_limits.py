"""The very lengths at which `auto` changes its algorithm, also for jobs too large to run.

Any change to a price in the cost model, or to a codec's expected size or speed, moves some of them.
"""

import itertools

from lpcoll.bench._model import Link, Model

LINKS = ["200mbit:100ms", "10gbit", "400gbit:4us"]
JOBS = [(2, 1), (4, 1), (8, 8), (8, 1), (32, 8), (64, 64), (200, 1)]  # ranks, and those on a host
CODECS = ["exact", "bf16", "e4m3", "mxfp4", "int8", "int4:refine=1"]
CODECS += ["adaptive:bits=8", "adaptive:bits=4", "adaptive:tol=0.01"]
LENGTHS = [16**power for power in range(9)]


def limits(link):
    """Yield, for each job and codec, the algorithms with the length from which each is taken."""
    for (ranks, per_host), codec in itertools.product(JOBS, CODECS):
        yield f"{ranks} ranks, {per_host} a host, {codec}", _changes(ranks, per_host, codec, link)


def _changes(ranks, per_host, codec, link):
    model, link = Model(ranks, per_host, 1, "auto", False), Link.parse(link)

    def choice(length):
        model._job["count"] = length
        return model.predict(link, codec)[1]

    words = [choice(1)]
    for low, end in itertools.pairwise(LENGTHS):
        while choice(end) != words[-1]:
            high = end
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if choice(middle) == words[-1] else (low, middle)
            words += [str(high), choice(high)]
            low = high
    return " ".join(words)

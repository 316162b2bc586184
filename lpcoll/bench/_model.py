"""The core's cost model, the one behind `auto`, for jobs that do not exist."""

import math
from collections.abc import Callable
from typing import NamedTuple

from _lpcoll import ffi, lib

from lpcoll._arguments import c_string
from lpcoll._codec import codec_text
from lpcoll._errors import check

SLOWEST, FASTEST = 1e3, 1e14  # bits a second


class Link(NamedTuple):
    """One host's link."""

    bits_per_second: float
    round_trip: float

    @classmethod
    def parse(cls, text: str) -> "Link":
        """Read it as `link=` is written."""
        numbers = ffi.new("double[2]")
        check(lib.lp_read_link(c_string("link", text), numbers, numbers + 1))
        return cls(*numbers)

    def __str__(self) -> str:
        return f"{format_rate(self.bits_per_second)}:{_rounded(self.round_trip * 1e3)}ms"


# The seconds of an all-reduce over a link, and its algorithm if that is lpcoll's.
Estimate = Callable[[Link], tuple[float, str | None]]


def format_rate(bits_per_second: float) -> str:
    """Write a rate as `link=` reads it."""
    power = min(max(int(math.log10(bits_per_second)) // 3, 1), 4)
    return f"{_rounded(bits_per_second / 1000**power)}{' kmgt'[power]}bit"


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):f}".rstrip("0").rstrip(".")


class Model:
    """An all-reduce of `count` float32 values, on ranks that fill one host after another."""

    def __init__(
        self, ranks: int, ranks_per_host: int, count: int, algorithm: str, over_rdma: bool
    ) -> None:
        created = ffi.new("struct lp_model **")
        hosts = [rank // ranks_per_host for rank in range(ranks)]
        result = lib.lp_predictor_create(ranks, hosts, created)
        self._model = ffi.gc(created[0], lib.free)
        check(result)
        self._count = count
        self._algorithm = c_string("algorithm", algorithm)
        self._over_rdma = over_rdma

    def predict(self, link: Link, codec: str, offloaded: bool = False) -> tuple[float, str]:
        """Return the seconds that it takes, and the algorithm that runs.

        If `offloaded`, the seconds leave out the arithmetic, which a GPU does.
        """
        algorithm, seconds = ffi.new("const char **", self._algorithm), ffi.new("double *")
        arguments = self._over_rdma, offloaded, self._count, codec_text(codec), algorithm, seconds
        check(lib.lp_predict(self._model, *link, *arguments))
        return seconds[0], ffi.string(algorithm[0]).decode()


def pays_below(round_trip: float, case: Estimate, baseline: Estimate) -> float:
    """Return the rate up to which `case` beats `baseline`: 0 for none, and FASTEST for all."""

    def pays(rate: float) -> bool:
        link = Link(rate, round_trip)
        return case(link)[0] < baseline(link)[0]

    low, high = SLOWEST, FASTEST
    if not pays(low):
        return 0.0
    if pays(high):
        return FASTEST
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if pays(middle) else (low, middle)
    return low

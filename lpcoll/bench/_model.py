"""The core's cost model, the one behind `auto`, for jobs that do not exist."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from _lpcoll import ffi, lib

from lpcoll._arguments import c_string
from lpcoll._codec import codec_text
from lpcoll._errors import check

SLOWEST, FASTEST = 1e3, 1e14  # bits a second


class Link(NamedTuple):
    """One link of a host."""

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


class Hardware(NamedTuple):
    """What a host has besides its link."""

    threads: int = 1  # of each rank, with a core for each
    rails: int = 1  # links
    memory_bandwidth: float = 200e9  # bytes a second, read and written together


_LIMITS = {
    lib.LP_LIMIT_LINK: "link",
    lib.LP_LIMIT_LATENCY: "latency",
    lib.LP_LIMIT_CORES: "cores",
    lib.LP_LIMIT_NETWORK_THREAD: "network thread",
    lib.LP_LIMIT_MEMORY: "memory",
}


class Model:
    """An all-reduce of `count` values, on ranks that fill one host after another."""

    def __init__(
        self,
        ranks: int,
        ranks_per_host: int,
        count: int,
        algorithm: str,
        over_rdma: bool,
        hardware: Hardware | None = None,
        dtype: str = "float32",
    ) -> None:
        created = ffi.new("struct lp_model **")
        hosts = [rank // ranks_per_host for rank in range(ranks)]
        result = lib.lp_predictor_create(ranks, hosts, created)
        self._model = ffi.gc(created[0], lib.free)
        check(result)
        self._algorithm = c_string("algorithm", algorithm)
        self._job = (hardware or Hardware())._asdict() | {
            "count": count,
            "dtype": getattr(lib, f"LPCOLL_{dtype.upper()}"),
            "over_rdma": over_rdma,
        }

    def predict(self, link: Link, codec: str, offloaded: bool = False) -> tuple[float, str]:
        """Return the seconds that it takes, and the algorithm that runs.

        If `offloaded`, the seconds leave out the arithmetic, which a GPU does.
        """
        prediction = self._predict(link, codec, offloaded)
        return prediction.seconds, ffi.string(prediction.algorithm).decode()

    def limits(self, link: Link, codec: str) -> dict[str, float]:
        """Return the seconds that each resource would need, were it the only limit."""
        prediction = self._predict(link, codec, False)
        return {name: prediction.limits[index] for index, name in _LIMITS.items()}

    def _predict(self, link: Link, codec: str, offloaded: bool) -> Any:
        fields = self._job | link._asdict() | {"offloaded": offloaded}
        job = ffi.new("struct lp_job_description *", fields)
        prediction = ffi.new("struct lp_prediction *")
        check(lib.lp_predict(self._model, job, codec_text(codec), self._algorithm, prediction))
        return prediction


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

"""The time of an all-reduce of gradients on GPUs, by each of lpcoll's paths and by NCCL alone.

On both of lpcoll's paths, as under `compress`, NCCL reduce-scatters and all-gathers within each
host, and in between each rank reduces its shard with one rank of every other host.
"""

import math
from typing import Any, NamedTuple

from _lpcoll import ffi, lib

from lpcoll._codec import codec_text
from lpcoll._errors import check
from lpcoll.bench._model import Hardware, Link, Model

_FLOAT32, _BF16 = 4, 2  # bytes


class Assumptions(NamedTuple):
    """Estimates on paper for an H100. Rates are bytes a second, for one rank and one direction."""

    kernel: float = 500e9  # of float32, in one pass that encodes or decodes
    adaptive_kernel: float = 250e9
    memory: float = 3000e9  # bytes read and written together
    nvlink: float = 370e9
    pcie: float = 50e9
    nccl_socket: float = 2.5e9  # what one core moves through TCP, as in the core's model
    launch_seconds: float = 20e-6  # of a kernel, a copy or a collective

    def __str__(self) -> str:
        rates = {
            "kernels": self.kernel,
            "adaptive's kernel": self.adaptive_kernel,
            "GPU memory": self.memory,
            "NVLink": self.nvlink,
            "PCIe": self.pcie,
            "NCCL over TCP": self.nccl_socket,
        }
        listed = ", ".join(f"{name} {rate / 1e9:g}" for name, rate in rates.items())
        return f"{self.launch_seconds * 1e6:g} us a launch, and these GB/s for each rank: {listed}"


ASSUMED = Assumptions()


def codec_cost(codec: str) -> Any:
    """Return the core's `struct lp_codec_cost`."""
    cost = ffi.new("struct lp_codec_cost *")
    check(lib.lp_predictor_codec_cost(codec_text(codec), lib.LPCOLL_FLOAT32, cost))
    return cost


class GpuModel:
    """Takes the arguments of `Model`. Each method is an `Estimate`, once it is given its codec."""

    def __init__(
        self,
        ranks: int,
        ranks_per_host: int,
        count: int,
        algorithm: str,
        over_rdma: bool,
        hardware: Hardware,
    ) -> None:
        self._hosts = math.ceil(ranks / ranks_per_host)
        self._local = min(ranks, ranks_per_host)
        self._count = count
        self._shard = math.ceil(count / self._local)
        self._rails = hardware.rails
        own = hardware._replace(memory_bandwidth=hardware.memory_bandwidth / self._local)
        self._shard_model = Model(self._hosts, 1, self._shard, algorithm, over_rdma, own)
        self._fastest_rank = ASSUMED.pcie if over_rdma else ASSUMED.nccl_socket

    def nccl(self, link: Link, value_bytes: int = _FLOAT32) -> tuple[float, None]:
        """NCCL works within and between hosts at once, with the latency of a tree."""
        moving = max(self._within_host(value_bytes), self._between_hosts(link, value_bytes))
        latency = math.ceil(math.log2(self._hosts)) * link.round_trip
        return ASSUMED.launch_seconds + moving + latency, None

    def nccl_bf16(self, link: Link) -> tuple[float, None]:
        """PyTorch's bf16 hook casts before and after."""
        cast = ASSUMED.launch_seconds + self._count * (_FLOAT32 + _BF16) / ASSUMED.memory
        return 2 * cast + self.nccl(link, _BF16)[0], None

    def process_group(self, link: Link, codec: str) -> tuple[float, str]:
        """Three kernels and two collectives follow each other, with payloads at their bound."""
        cost = codec_cost(codec)
        moving = self._between_hosts(link, cost.most_bytes) + link.round_trip * (self._hosts > 1)
        return self._local_steps() + self._kernels(cost) + moving + self._launches(5), "direct"

    def own_transport(self, link: Link, codec: str) -> tuple[float, str]:
        """Kernels, PCIe and the network form a pipeline. A codec with no kernel is staged."""
        cost = codec_cost(codec)
        own_share = Link(link.bits_per_second / self._local, link.round_trip)
        network, algorithm = self._shard_model.predict(own_share, codec, cost.has_kernel)
        if cost.has_kernel:
            stages = network, self._kernels(cost), self._sent(cost.expected_bytes) / ASSUMED.pcie
        else:
            stages = network, 0.0, self._shard * _FLOAT32 / ASSUMED.pcie
        # The first piece passes three kernels and four copies before the pipeline is full.
        return self._local_steps() + max(stages) + self._launches(7), algorithm

    def _local_steps(self) -> float:
        return self._within_host(_FLOAT32) + self._launches(2) if self._local > 1 else 0.0

    def _within_host(self, value_bytes: float) -> float:
        return 2 * (self._count - self._shard) * value_bytes / ASSUMED.nvlink

    def _between_hosts(self, link: Link, value_bytes: float) -> float:
        own_share = lib.lp_payload_share * self._rails * link.bits_per_second / 8 / self._local
        return self._sent(value_bytes) / float(min(own_share, self._fastest_rank))

    def _sent(self, value_bytes: float) -> float:
        return 2 * (self._hosts - 1) / self._hosts * self._shard * value_bytes

    def _kernels(self, cost: Any) -> float:
        """A rank encodes its shard once, and decodes all that it receives."""
        rate = ASSUMED.adaptive_kernel if cost.plans_widths else ASSUMED.kernel
        return (self._shard * _FLOAT32 + self._sent(_FLOAT32)) / rate

    @staticmethod
    def _launches(count: int) -> float:
        return count * ASSUMED.launch_seconds

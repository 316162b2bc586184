"""lpcoll with PyTorch's process group as its transport, as `compress` has it. Imports torch."""

import itertools
from functools import partial
from typing import Any

import lpcoll
from lpcoll import _exchange
from lpcoll.bench._cases import PROCESS_GROUP, Call, Case, Outcome
from lpcoll.bench._collectives import Collective, Place
from lpcoll.bench._dtypes import Dtype
from lpcoll.bench._job import Job
from lpcoll.bench._torch_group import TorchGroup
from lpcoll.torch._hooks import calls
from lpcoll.torch._hooks.connect import open_routes
from lpcoll.torch._hooks.routes import Route


def open_route(job: Job, group: TorchGroup, threads: int | str | None) -> Route:
    """Return a route on which all ranks exchange payloads, even those of one host."""
    options = job.options(transport=PROCESS_GROUP, threads=threads)
    world = group.torch.distributed.group.WORLD
    return open_routes([world], group.device, options, local_step=False)[0]


def refusal(job: Job, codec: str, dtype: Dtype, gpu: int | None) -> str | None:
    """Return, on every rank, why one of them cannot use a codec on this path."""
    return next(filter(None, job.allgather(_exchange.refusal(codec, dtype.name, gpu))), None)


class OverProcessGroup(Case):
    """Its calls only enqueue their work, if the group is NCCL."""

    library = "lpcoll"
    transport = PROCESS_GROUP

    def __init__(
        self, group: TorchGroup, route: Route, codec: str, algorithm: str, threads: int | str | None
    ) -> None:
        self._group, self._route = group, route
        self._codecs = [lpcoll.Codec(codec)]
        self._nonces = itertools.count(1)
        self.codec, self.algorithm, self.threads = codec, algorithm, threads

    def adopt(self, array: Any) -> Any:
        return self._group.tensor(array)

    def bind(self, collective: Collective, place: Place, x: Any, out: Any) -> Call:
        return partial(self._run, collective.name, x, None if collective.in_place else out)

    def _run(self, collective: Any, x: Any, out: Any) -> None:
        call = calls.Call(collective, "", next(self._nonces), [x], self._codecs, [None], out=out)
        self._latest = call, self._route.run([call])

    def barrier(self) -> None:
        self._group.torch.distributed.barrier()

    def synchronize(self) -> None:
        self._group.synchronize()

    def outcome(self, collective: Collective) -> Outcome:
        call, outcome = self._latest
        bytes_sent = outcome.stats()[0].bytes_sent
        exact_bytes = self._route.baseline(call).exact_bytes
        bits = 8 * call.inputs[0].itemsize * bytes_sent / exact_bytes if exact_bytes else 0.0
        return Outcome("direct", PROCESS_GROUP, bits, bytes_sent)

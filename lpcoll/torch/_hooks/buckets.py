"""Reduces DDP's buckets.

The bits of a result depend on which arrays share a call, and DDP rebuilds its buckets after a
run's first steps, also in a resumed run. So calls do not follow buckets: they are fixed batches of
parameters, and each starts as soon as the buckets have brought all of its gradients. The batches
that one bucket completes go to the route together.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lpcoll._precision.monitor import Tracked
from lpcoll.torch._common.cuda import gpus_of
from lpcoll.torch._common.rider import Rider
from lpcoll.torch._hooks.calls import Call, Transfer
from lpcoll.torch._hooks.counters import Baseline
from lpcoll.torch._hooks.gradients import Gradients, in_backward
from lpcoll.torch._hooks.routes import Route

# Enough to hide a call's latency, and well below a bucket, whose last batch may have to wait for
# the next bucket. The first is as small as DDP's first bucket, so that the link gets busy early.
# Changing either changes the bits of resumed runs.
_BATCH_VALUES = 1 << 21
_FIRST_BATCH_VALUES = 1 << 18


class _BucketFuture(torch.futures.Future):  # type: ignore[misc]
    """Completes with the step's last bucket."""

    def wait(self) -> torch.Tensor:
        if not self.done():
            raise RuntimeError(
                "lpcoll.torch.hook's futures complete with the last bucket, so waiting for one "
                "inside a hook would hang; chain on it with then()"
            )
        return super().wait()


class BucketReducer:
    """Starts calls as buckets arrive, and finishes them all in the last bucket's hook.

    DDP would wait right after that anyway. Any wait here, on the thread of `backward()`, lets
    Ctrl-C and lpcoll's own exceptions through, and no future ever has to carry an error.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        parameters: Mapping[str, torch.Tensor],
        route: Route,
        gradients: Gradients,
    ) -> None:
        self._model = weakref.proxy(model)  # its reducer holds us where the collector cannot see
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._route = route
        self._gradients = gradients
        self._indices: dict[str, int] = {}  # in the monitor
        for name, parameter in parameters.items():
            values, dtype = _real_count(parameter), parameter.dtype.to_real()
            gradients.expect(name, values, route.share)
            # Where NCCL sums within hosts first, the variance is measured between the hosts' means.
            tracked = Tracked(name, values, 8 * dtype.itemsize, route.transport.size)
            self._indices[name] = gradients.monitor.track(tracked)
            if parameter.requires_grad:
                gradients.require(name, functools.partial(route.check, dtype=dtype))
        self._batches: list[list[str]] = []  # known once a step has shown what DDP reduces

        self._unstarted: list[int] = []
        self._arrived: dict[str, torch.Tensor] = {}
        self._transfers: list[tuple[Transfer, list[Baseline], list[int]]] = []
        self._rider: Rider | None = None
        self._futures: list[tuple[_BucketFuture, torch.Tensor]] = []
        self._join_factor = 1.0

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        """Average a bucket over the ranks."""
        if bucket.index() == 0:
            self._begin_step(bucket.buffer())
        if self._join_factor != 1:
            bucket.buffer().mul_(self._join_factor)
        future = self._reduce_sparse(bucket) if bucket.buffer().is_sparse else self._add(bucket)
        if bucket.is_last() and not self._batches:
            self._batches = _batch(reversed(self._names.values()), self._arrived)
            self._unstarted = list(range(len(self._batches)))
        self._start_ready_batches()
        if bucket.is_last():
            self._end_step()
        return future

    def _begin_step(self, buffer: torch.Tensor) -> None:
        abandoned, self._transfers = self._transfers, []  # by a backward pass that raised
        for transfer, *_ in abandoned:
            transfer.abandon()
        self._arrived, self._futures, self._rider = {}, [], None
        self._unstarted = list(range(len(self._batches)))
        like = buffer._values() if buffer.is_sparse else buffer
        self._gradients.begin_step(like)
        self._join_factor = self._route.size / self._ranks_to_average(like)

    def _ranks_to_average(self, like: torch.Tensor) -> int:
        """DDP leaves `join(divide_by_initial_world_size=False)` to the hook."""
        model = self._model
        if not model._join_config.enable or model._divide_by_initial_world_size:
            return self._route.size
        is_active = like.new_full(
            (), in_backward(), dtype=torch.int64
        )  # one that has joined is not
        return int(self._route.total(is_active))

    def _reduce_sparse(self, bucket: dist.GradBucket) -> torch.futures.Future:
        """Sparse gradients are small already, and stay with the model's process group."""
        share = bucket.buffer().div_(self._route.size)
        work = dist.all_reduce(share, group=self._model.process_group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def _add(self, bucket: dist.GradBucket) -> _BucketFuture:
        # Not bucket.gradients(), which covers only half of a complex parameter's values.
        parameters, buffer = bucket.parameters(), bucket.buffer()
        gradients = buffer.view(buffer.dtype.to_real()).split([*map(_real_count, parameters)])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter not in self._names:
                raise ValueError("this HookState was made for another model; give each its own")
            self._arrived[self._names[parameter]] = gradient
        future = _BucketFuture(devices=gpus_of([buffer]))  # so that callbacks wait for our stream
        self._futures.append((future, buffer))
        return future

    def _start_ready_batches(self) -> None:
        # All ranks have the same buckets, and so start the batches in the same order.
        ready = [
            i for i in self._unstarted if all(map(self._arrived.__contains__, self._batches[i]))
        ]
        if ready:
            self._unstarted = [index for index in self._unstarted if index not in ready]
            batches = [self._batches[index] for index in ready]
            calls = self._calls(batches)
            if not self._unstarted:  # by now, a GPU has had most time to finish the previous step
                self._rider = Rider.of(self._gradients.monitor)
                calls[-1] = calls[-1]._replace(rider=self._rider)
            baselines = [*map(self._route.baseline, calls)]
            indices = [self._indices[name] for names in batches for name in names]
            self._transfers.append((self._route.start(calls), baselines, indices))

    def _calls(self, batches: Sequence[list[str]]) -> list[Call]:
        share, gradients = self._route.share, self._gradients
        arrays = {name: self._arrived.pop(name) for names in batches for name in names}
        codecs = {
            name: gradients.monitor.codec_for(self._indices[name], gradients.setting_for(name))
            for name in arrays
        }
        feedback = gradients.feedback_for(
            {share.mark(name): (share.of(x.numel()), codecs[name]) for name, x in arrays.items()},
            like=arrays[batches[0][0]],
        )
        return [
            Call(
                "allreduce",
                key=(key := share.mark(names[0])),
                nonce=gradients.nonce(key),
                inputs=[arrays[name] for name in names],
                codecs=[codecs[name] for name in names],
                feedback=[feedback[share.mark(name)] for name in names],
                op="avg",
            )
            for names in batches
        ]

    def _end_step(self) -> None:
        gradients, overflows = self._gradients, None
        transfers, self._transfers = self._transfers, []
        for transfer, baselines, indices in transfers:
            gradients.monitor.record(indices, gradients.counters.add(transfer.finish(), baselines))
        if self._rider:
            gradients.monitor.receive(self._rider.sums())
        futures, self._futures = self._futures, []
        if gradients.error_feedback and futures:
            results = [buffer.view(buffer.dtype.to_real()) for _, buffer in futures]
            gradients.feedback.note_results(results)
            overflows = gradients.feedback.overflows(like=results[0])
        gradients.end_step(overflows)
        for future, buffer in futures:
            future.set_result(buffer)


def _real_count(parameter: torch.Tensor) -> int:
    return int(parameter.numel()) * (2 if parameter.is_complex() else 1)


def _batch(order: Iterable[str], gradients: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Cut the names that have gradients into runs, each of which ends once it is large enough."""
    batches: list[list[str]] = []
    room = 0
    for name in filter(gradients.__contains__, order):
        if room <= 0:
            room = _BATCH_VALUES if batches else _FIRST_BATCH_VALUES
            batches.append([])
        batches[-1].append(name)
        room -= gradients[name].numel()
    return batches

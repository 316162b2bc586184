"""Reduces DDP's buckets.

The bits of a result depend on which arrays share a call, and DDP rebuilds its buckets after a
run's first steps, also in a resumed run. So calls do not follow buckets: they are fixed batches of
parameters, and each starts as soon as the buckets have brought all of its gradients.
"""

import weakref
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lpcoll.torch._common.cuda import gpus_of
from lpcoll.torch._common.policy import EXACT
from lpcoll.torch._hooks.gradients import Gradients, in_backward, overflows
from lpcoll.torch._hooks.routes import Route, Transfer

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
    """Starts calls as buckets arrive, and waits for them all in the last bucket's hook.

    DDP would wait right after that anyway. Waiting here, on the thread of `backward()`, lets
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
        for name, parameter in parameters.items():
            gradients.expect(name, _real_count(parameter), route.share)
        self._batches: list[list[str]] = []  # known once a step has shown what DDP reduces

        self._unstarted: list[int] = []
        self._arrived: dict[str, torch.Tensor] = {}
        self._calls: list[tuple[Transfer, bool]] = []  # and whether each is coded
        self._futures: list[tuple[_BucketFuture, torch.Tensor]] = []
        self._join_factor = 1.0

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        """Average a bucket over the ranks."""
        if bucket.index() == 0:
            self._begin_step()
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

    def _begin_step(self) -> None:
        abandoned, self._calls = self._calls, []  # by a backward pass that raised
        for transfer, _ in abandoned:
            transfer.request.wait()
        self._arrived, self._futures = {}, []
        self._unstarted = list(range(len(self._batches)))
        self._gradients.begin_step()
        self._join_factor = self._route.size / self._ranks_to_average()

    def _ranks_to_average(self) -> int:
        """DDP leaves `join(divide_by_initial_world_size=False)` to the hook."""
        model = self._model
        if not model._join_config.enable or model._divide_by_initial_world_size:
            return self._route.size
        return self._route.count(in_backward())  # a rank that has joined is not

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
        for index in list(self._unstarted):
            if all(name in self._arrived for name in self._batches[index]):
                self._unstarted.remove(index)
                self._start(index)

    def _start(self, index: int) -> None:
        names, route, gradients = self._batches[index], self._route, self._gradients
        arrays = [self._arrived.pop(name) for name in names]
        codecs = [gradients.codec_for(name) for name in names]
        keys = [route.share.mark(name) for name in names]
        feedback = list(map(gradients.feedback_for, keys, codecs))
        gradients.seed_next_call(route.comm, keys[0])
        transfer = route.start_allreduce(arrays, "avg", codec=codecs, feedback=feedback)
        self._calls.append((transfer, any(codec != EXACT for codec in codecs)))

    def _end_step(self) -> None:
        calls, self._calls = self._calls, []
        for transfer, coded in calls:
            self._gradients.counters.add_gradients(transfer.finish(), transfer.exact_bytes, coded)
        futures, self._futures = self._futures, []
        self._gradients.end_step(
            bool(self._gradients.residuals) and any(overflows(buffer) for _, buffer in futures)
        )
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

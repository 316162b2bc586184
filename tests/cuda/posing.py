"""Has the gradients of a model on the CPU pose as the stand-in's, wherever lpcoll sees them."""

import contextlib
from types import SimpleNamespace

from torch_ranks import torch

from lpcoll.torch import hook
from lpcoll.torch._hooks import fsdp, routes


def note_the_devices_of_futures():
    """The CPU build of torch refuses them. Return the list of what each future was given."""
    given, create = [], torch.futures.Future.__init__

    def note(future, *, devices=None):
        given.append(devices)
        create(future)

    torch.futures.Future.__init__ = note
    return given


def hook_on(standin, around=contextlib.nullcontext):
    """Return a hook for DDP, each call of which is within `around()`."""

    def on_the_gpu(state, bucket):
        methods = {name: getattr(bucket, name) for name in ("index", "is_last", "parameters")}
        buffer = standin.tensor(bucket.buffer())
        with around():
            return hook(state, SimpleNamespace(buffer=lambda: buffer, **methods))

    return on_the_gpu


def pose_fsdp(standin, around=contextlib.nullcontext):
    """The same for each collective of every FSDP2 model in this process."""

    def pose(x):
        return standin.tensor(x) if torch.is_tensor(x) else x

    def posing(method):
        def call(*arguments, **keywords):
            arguments, keywords = [*map(pose, arguments)], {k: pose(x) for k, x in keywords.items()}
            with around():
                return method(*arguments, **keywords)

        return call

    def create_as_on_a_gpu(route, *arguments, create=routes.Route.__init__):
        create(route, *arguments)
        route.overlaps_on_cpu = False

    routes.Route.__init__ = create_as_on_a_gpu
    fsdp._Reduction.reduce = posing(fsdp._Reduction.reduce)
    fsdp._AllGather.__call__ = posing(fsdp._AllGather.__call__)


class PosingScaler:
    """A `GradScaler` whose scale is on the GPU."""

    def __init__(self, standin, scaler):
        self._standin, self._scaler = standin, scaler

    @property
    def _scale(self):
        return self._standin.tensor(self._scaler._scale)

    def get_scale(self):
        return self._scale.item()

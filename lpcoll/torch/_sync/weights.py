"""Weights that updates are applied to: a worker's, or the root's copy of the last version."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from _lpcoll import ffi, lib
from numpy.typing import NDArray

from lpcoll._arrays.overlap import any_overlap, repeats_elements
from lpcoll._atomic import Step, run_until_error
from lpcoll._errors import check
from lpcoll.torch._common.cuda import gpus_of
from lpcoll.torch._sync.chunks import Chunks, new_staging
from lpcoll.torch._sync.layout import differences, layout_of, mismatch
from lpcoll.torch._sync.tensors import Tensors, is_sharded, tied_names
from lpcoll.torch._sync.update import Update, corrupt, digest_of


class Weights:
    """Tensors that can be written in place.

    Attributes:
        layout: their dtypes and shapes.
        chunks: by name. Tied names have the same object.
    """

    def __init__(self, tensors: Tensors) -> None:
        for name, x in tensors.items():
            if is_sharded(x):
                raise ValueError(f"{name} is sharded, which only the trainer's tensors may be")
            if x.is_conj() or x.is_neg():
                raise ValueError(f"{name} is a conjugated view, which cannot be updated in place")
        self.layout = layout_of(tensors)
        self._tensors = list(tensors.values())
        self._gpus = gpus_of(self._tensors)
        staging = new_staging(pinned=bool(self._gpus))
        self.chunks: dict[str, Chunks] = {}
        distinct: Tensors = {}
        for names in tied_names(tensors):
            chunks = Chunks(tensors[names[0]], staging)
            self.chunks |= dict.fromkeys(names, chunks)
            distinct[names[0]] = chunks.values
        _check_apart(distinct)

    def wait_for_gpus(self) -> None:
        """Let all kernels finish that may use the weights, on any stream."""
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    def digest(self) -> bytes:
        """Read all values, and return their digest."""
        fingerprints = {
            chunks: [chunks.read(index).fingerprint() for index in range(len(chunks))]
            for chunks in dict.fromkeys(self.chunks.values())
        }
        return digest_of({name: fingerprints[chunks] for name, chunks in self.chunks.items()})

    def check_layout(self, update: Update) -> None:
        """Raise ValueError if the update is for other names, shapes or dtypes."""
        if lines := differences(update.layout, "on the trainer", self.layout, "in this model"):
            raise ValueError(mismatch(lines))

    def check(self, update: Update) -> None:
        """Raise ValueError unless `apply` would succeed. It reads no value, nor a digest."""
        for chunks, index, payload in self._changes(update):
            data, (_, length, dtype, _) = ffi.from_buffer(payload), chunks.place(index)
            check(lib.lp_payload_check(data, len(data), ffi.NULL, length, dtype))

    def apply(self, update: Update, before: Sequence[Step], after: Sequence[Step]) -> None:
        """Write a checked update, between two more lists of steps. No signal comes between them."""
        steps = list(before)
        for chunks, index, payload in self._changes(update):
            data, (pointer, length, dtype, _) = ffi.from_buffer(payload), chunks.place(index)
            steps += chunks.copy_in(index) if update.base else []
            steps += [partial(lib.lp_payload_apply, data, len(data), pointer, length, dtype)]
            steps += chunks.copy_out(index)
        torch.autograd.graph.increment_version(self._tensors)
        # A mode, such as that of set_default_device, would run Python within each copy.
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            check(run_until_error([*steps, *after]))

    def _changes(self, update: Update) -> Iterator[tuple[Chunks, int, memoryview]]:
        """Yield each chunk that the update changes, once, with its payload."""
        self.check_layout(update)
        counts = [len(self.chunks[entry.names[0]]) for entry in update.entries]
        if sum(counts) != len(update.payloads) or not (update.base or all(update.payloads)):
            raise corrupt("its payloads do not match its tensors")
        remaining = iter(update.payloads)
        seen: dict[Chunks, tuple[str, list[memoryview]]] = {}
        for entry, count in zip(update.entries, counts, strict=True):
            payloads = list(itertools.islice(remaining, count))
            for name in entry.names:
                first, earlier = seen.setdefault(self.chunks[name], (name, payloads))
                if earlier is not payloads and earlier != payloads:
                    raise ValueError(
                        f"{first} and {name} are tied in the model, but differ on the trainer"
                    )
        for chunks, (_, payloads) in seen.items():
            yield from ((chunks, index, each) for index, each in enumerate(payloads) if each)


def _check_apart(tensors: Tensors) -> None:
    """A difference that reached one element twice would be applied to its own result."""
    footprints: dict[torch.device, dict[str, NDArray[Any]]] = {}
    for name, x in tensors.items():
        if x.numel():
            footprint = footprints.setdefault(x.device, {})[name] = _footprint(x)
            if repeats_elements(footprint):
                raise ValueError(f"{name} repeats elements, so it cannot be updated in place")
    for arrays in footprints.values():
        if any_overlap(arrays.values()):
            pairs = itertools.combinations(arrays, 2)
            a, b = next(pair for pair in pairs if any_overlap(arrays[name] for name in pair))
            raise ValueError(f"{a} and {b} overlap without being tied; pass only one of them")


def _footprint(x: torch.Tensor) -> NDArray[Any]:
    """Return an array with the addresses of a tensor on any device. It must never be read."""
    size = x.element_size()
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"<u{size}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * size for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

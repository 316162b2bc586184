"""The root's copy of the last version, in host memory and in the workers' dtypes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from _lpcoll import ffi, lib

from lpcoll._errors import check
from lpcoll.torch._common.cuda import gpus_of
from lpcoll.torch._sync.chunks import Chunk, Chunks, new_staging
from lpcoll.torch._sync.layout import Layout
from lpcoll.torch._sync.shards import Trainer, WholeTensors
from lpcoll.torch._sync.tensors import Tensors, tied_names
from lpcoll.torch._sync.update import Entry, State, Update, Writer, digest_of
from lpcoll.torch._sync.weights import Weights

_CODEC = b"lossless"


def entries_of(trainer: Trainer, layout: Layout) -> list[Entry]:
    """Return the tensors of an update. Tied names share one, if workers hold them in one dtype."""
    return [
        Entry([name for name in names if layout[name] == spec], spec)
        for names in tied_names(trainer.tensors)
        for spec in dict.fromkeys(layout[name] for name in names)
    ]


class Snapshot:
    """It starts with no values, and takes those of each update that was made from it.

    Attributes:
        entries: its tensors.
        state: its version and digest, once it has values.
    """

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.state: State | None = None
        tensors: Tensors = {}
        for names, (dtype, shape) in entries:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            tensors |= dict.fromkeys(names, tensor)
        self._weights = Weights(tensors)

    def encode(
        self, trainer: Trainer, tensors: WholeTensors, version: int, *, full: bool = False
    ) -> memoryview:
        """Return the update that leads to the trainer's weights. Nothing here changes."""
        base = None if full else self.state
        writer, encoder = Writer(self.entries), _Encoder()
        fingerprints: dict[str, list[int]] = {}
        for entry, new, old in self._beside(trainer, tensors):
            numbers = []
            for index in range(len(new)):
                chunk = new.read(index)
                numbers.append(chunk.fingerprint())
                writer.add(encoder.encode(chunk, old.place(index) if base else None))
            fingerprints |= dict.fromkeys(entry.names, numbers)
        return writer.finish(State(version, digest_of(fingerprints)), base)

    def advance(self, update: Update) -> None:
        """Take the values of an update from `encode`."""
        set_state = partial(setattr, self, "state")
        self._weights.apply(update, [partial(set_state, None)], [partial(set_state, update.state)])

    def full_copy(self) -> memoryview:
        """Return an update that needs no base."""
        assert self.state is not None
        writer, encoder = Writer(self.entries), _Encoder()
        for entry in self.entries:
            chunks = self._weights.chunks[entry.names[0]]
            for index in range(len(chunks)):
                writer.add(encoder.encode(chunks.place(index), None))
        return writer.finish(self.state, None)

    def _beside(
        self, trainer: Trainer, tensors: WholeTensors
    ) -> Iterator[tuple[Entry, Chunks, Chunks]]:
        """Yield each entry with the trainer's chunks, and this copy's."""
        staging = new_staging(pinned=bool(gpus_of(trainer.tensors.values())))
        entries = {entry.names[0]: entry for entry in self.entries}
        for names, tensor in tensors:
            for entry in (entries[name] for name in names if name in entries):
                new = Chunks(tensor, staging, getattr(torch, entry.spec.dtype))
                yield entry, new, self._weights.chunks[entry.names[0]]


class _Encoder:
    """Encodes chunks into one buffer."""

    def __init__(self) -> None:
        self._room = np.empty(0, np.uint8)
        self._size = ffi.new("size_t *")

    def encode(self, chunk: Chunk, base: Chunk | None) -> bytes | memoryview:
        """Return a payload, which lasts until the next call, or nothing if nothing has changed."""
        if base and base.buffer() == chunk.buffer():
            return b""
        values, size = (chunk.length, chunk.dtype, _CODEC), self._size
        check(lib.lpcoll_encode_bound(*values, size))
        if size[0] > len(self._room):
            self._room = np.empty(size[0], np.uint8)
        room, earlier = ffi.from_buffer(self._room), base.pointer if base else ffi.NULL
        check(lib.lpcoll_encode_ex(chunk.pointer, earlier, *values, room, len(room), size))
        return self._room[: size[0]].data

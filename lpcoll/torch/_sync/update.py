"""An update: one version of the weights, whole or as a difference. See docs/update-format.md."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lpcoll.torch._sync.layout import Layout, Spec

_MAGIC = b"LPCW"
_FORMAT_VERSION = 1
_HEADER = struct.Struct("<4sHHQQQ16s16s")
_UINT32 = struct.Struct("<I")
_MOST_TABLE_BYTES = 1 << 28


class State(NamedTuple):
    """The weights at one version."""

    version: int
    digest: bytes


class Entry(NamedTuple):
    """One tensor, with all names that are tied to it."""

    names: list[str]
    spec: Spec


class Update(NamedTuple):
    """An update whose checksum is right."""

    state: State
    base: State | None  # None for a full copy
    entries: list[Entry]
    payloads: list[memoryview]  # of each entry's chunks in turn; empty for one that is unchanged

    @property
    def layout(self) -> Layout:
        """The layout of the weights."""
        return {name: entry.spec for entry in self.entries for name in entry.names}


def digest_of(fingerprints: Mapping[str, list[int]]) -> bytes:
    """Return the digest of some weights, given the fingerprints of each name's chunks."""
    numbers = [number for name in sorted(fingerprints) for number in fingerprints[name]]
    return hashlib.sha256(struct.pack(f"<{len(numbers)}Q", *numbers)).digest()[:16]


class Writer:
    """Puts an update together, without a second copy of it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        rows = [{"names": names, **spec._asdict()} for names, spec in entries]
        self._data = bytearray(_HEADER.size)
        self.add(zlib.compress(json.dumps(rows).encode()))

    def add(self, record: bytes | memoryview) -> None:
        """Append the next chunk's payload."""
        self._data += _UINT32.pack(len(record))
        self._data += record

    def finish(self, state: State, base: State | None) -> memoryview:
        """Return the update's bytes."""
        data, before = self._data, base or State(0, b"")
        kind, size = base is not None, len(data) + _UINT32.size
        fields = (kind, size, state.version, before.version, state.digest, before.digest)
        _HEADER.pack_into(data, 0, _MAGIC, _FORMAT_VERSION, *fields)
        data += _UINT32.pack(zlib.crc32(data))
        return memoryview(data)


def parse(data: memoryview) -> Update:
    """Return an update that refers to `data`, or raise ValueError."""
    if data[: len(_MAGIC)] != _MAGIC[: len(data)]:
        raise ValueError("it was not written by WeightSync")
    if len(data) < _HEADER.size + _UINT32.size:
        raise ValueError(f"it is cut off after {len(data)} bytes")
    _, format_version, kind, size, version, before, digest, base_digest = _HEADER.unpack_from(data)
    if format_version != _FORMAT_VERSION:
        raise ValueError(
            f"its format is version {format_version}, and this lpcoll reads {_FORMAT_VERSION}; "
            "it is corrupt, or from a later release"
        )
    if len(data) < size:
        raise ValueError(f"it is cut off after {len(data)} of {size} bytes")
    body, checksum = data[: -_UINT32.size], data[-_UINT32.size :]
    if len(data) > size or checksum != _UINT32.pack(zlib.crc32(body)):
        raise corrupt("its checksum or its length is wrong")
    if kind > 1:
        raise corrupt("it is neither a difference nor a full copy")
    table, *payloads = _records(body[_HEADER.size :])
    base = State(before, base_digest) if kind else None
    return Update(State(version, digest), base, _entries(table), payloads)


def corrupt(reason: str) -> ValueError:
    """Return the error for an update that is damaged."""
    return ValueError(f"it is corrupt: {reason}")


def _records(data: memoryview) -> list[memoryview]:
    records: list[memoryview] = []
    while data or not records:
        end = _UINT32.size + int.from_bytes(data[: _UINT32.size], "little")
        if end > len(data):
            raise corrupt("a record goes past its end")
        records.append(data[_UINT32.size : end])
        data = data[end:]
    return records


def _entries(table: memoryview) -> list[Entry]:
    try:
        rows = json.loads(zlib.decompressobj().decompress(table, _MOST_TABLE_BYTES))
        entries = [Entry(row["names"], Spec(row["dtype"], tuple(row["shape"]))) for row in rows]
        names = [name for entry in entries for name in entry.names]
        if all(entry.names for entry in entries) and len(set(names)) == len(names):
            return entries
    except (zlib.error, ValueError, TypeError, KeyError, RecursionError):
        pass
    raise corrupt("its table of tensors is malformed")

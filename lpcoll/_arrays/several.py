"""Several arrays as one argument: in a list, in any other iterable, or under keys in a mapping."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lpcoll._arrays.cuda.array import DeviceArray
from lpcoll._arrays.host import is_torch_tensor


class Several(NamedTuple):
    """The entries of such an argument, in its own order, and their keys if it has any."""

    entries: list[Any]
    keys: list[Any] | None

    @classmethod
    def read(cls, what: str, x: Any) -> "Several":
        """Go through `x` once. Pairs of a name and an array count as a mapping."""
        if isinstance(x, set | frozenset):
            raise TypeError(f"{what} is a set, whose order differs from rank to rank; pass a list")
        if hasattr(x, "items"):  # torch's ParameterDict is no Mapping
            pairs = list(x.items())
        else:
            pairs = list(x)
            if not pairs or not all(map(_is_named, pairs)):
                return cls(pairs, None)
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{what} has the name {max(keys, key=keys.count)!r} more than once")
        return cls([entry for _, entry in pairs], keys)

    def label(self, index: int) -> str:
        """Return an entry's subscript, for messages."""
        return f"[{index if self.keys is None else self.keys[index]!r}]"

    def shared_order(self) -> list[int]:
        """Return the indices in an order that ranks with equal keys share."""
        keys, indices = self.keys, range(len(self.entries))
        return [*indices] if keys is None else sorted(indices, key=lambda i: _spelling(keys[i]))

    def digest(self, repeats: list[tuple[int, int]]) -> int:
        """Hash the keys, and the pairs of places that hold one array. 0 if there are neither."""
        if not self.keys and not repeats:
            return 0
        text = ascii((sorted(map(_spelling, self.keys or [])), repeats))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")

    def match(self, what: str, other: Any) -> list[Any]:
        """Return what another argument has for each entry: by key, or else by position."""
        if not is_several(other):
            return [other] * len(self.entries)
        entries, keys = self.read(what, other)
        if keys is None:
            if len(entries) != len(self.entries):
                raise ValueError(
                    f"{what} has {len(entries)} entries for {len(self.entries)} arrays; give one "
                    "for each"
                )
            return entries
        if self.keys is None:
            raise TypeError(f"{what} has keys, and x has none; pass both alike")
        if odd := set(keys) ^ set(self.keys):
            listed = ", ".join(map(repr, sorted(odd, key=_spelling)[:5])) + ", ..." * (len(odd) > 5)
            raise ValueError(f"{what} and x must have the same keys, and only one has {listed}")
        by_key = dict(zip(keys, entries, strict=True))
        return [by_key[key] for key in self.keys]


def is_several(x: object) -> bool:
    """Tell such an argument from one array, although most arrays are iterable too."""
    if isinstance(x, list | tuple):
        return True
    if isinstance(x, np.ndarray | np.generic | DeviceArray | str) or is_torch_tensor(x):
        return False
    if not isinstance(x, Iterable) or hasattr(x, "__dlpack__"):
        return False
    try:
        memoryview(x).release()  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return not hasattr(x, "__cuda_array_interface__")
    return False


def _is_named(entry: object) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)


def _spelling(key: object) -> tuple[str, bool]:
    return str(key), isinstance(key, str)

"""Finds the ranks, and each one's tensors, in saved gradients."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpcoll.bench import _files
from lpcoll.bench._flags import UsageError

Array = NDArray[Any]
Tensors = dict[str, Array | None]  # by name, with "/" between the keys of nested dicts and lists

_GRADIENTS_KEY = re.compile(r"(grad|gradient)s?(/|$)", re.IGNORECASE)
_INNER_GRADIENTS_KEY = re.compile(r"[/._](grad|gradient)s?(/|$)", re.IGNORECASE)
_CHECKPOINT_KEY = re.compile(r"(optimizer|state_dict|\w+_state_dict)/")
_RANK_LABEL = re.compile(r"(?:^|[/._-])(?:rank|worker)[ _=-]?(\d+)(?=$|[/._:-])", re.IGNORECASE)
# Layers have some of these names too, so they count only as a whole key, and the outermost one.
_SAMPLE_WORD = r"(?:r|g|gpu|device|node|replica|client|grad|gradient|(?:micro)?batch|step|sample)"
_BEFORE_KEY = rf"(?:[^/]*(?:rank|grad)[^/]*/|{_SAMPLE_WORD}(?:e?s)?[ _=:/-]?)?(?=\d+(?:$|/))"
_BEFORE_PREFIX = r"(?:gpu|replica|(?:micro)?batch)[_-]?(?=\d+[._])"  # as in gpu0.weight
_FIRST_INDEX = re.compile(rf"^(?:{_BEFORE_KEY}|{_BEFORE_PREFIX})(\d+)", re.IGNORECASE)
_LAST_INDEX = re.compile(r"/(\d+)$")
_NARROWEST_LAYER = 32  # a shorter first axis that all tensors share is taken to be the ranks


@dataclass(frozen=True)
class Gradients:
    """What some files hold."""

    rows: Array  # [ranks, n]
    tensors: list[tuple[str, slice]]  # the name and place of each in a row, if there are several
    notes: list[str]  # what was left out or filled in


def files_of(names: Sequence[str]) -> list[str]:
    """Return the files that --input names: singly, with commas, or by their folder."""
    files = []
    for name in names:
        if Path(name).is_dir():
            suffixes = (".npy", ".npz", ".pt", ".pth", ".safetensors")
            found = [str(p) for p in Path(name).glob("[!.]*") if p.suffix.lower() in suffixes]
            if not found:
                raise UsageError(f"the folder {name} has no {', '.join(suffixes)} file")
            files += sorted(found, key=_natural_order)
        else:
            files += [name] if Path(name).exists() else [part.strip() for part in name.split(",")]
    return files


def read(paths: Sequence[str], stacked: bool | None = None) -> Gradients:
    """Read a file for each rank, or one for all. `stacked` says whether a file holds several."""
    notes: list[str] = []
    if stacked is None and len(paths) > 1:
        stacked = False
    ranks: dict[str, Tensors] = {}
    for path in paths:
        content = _files.load(path, notes)
        if isinstance(content, np.ndarray) and len(paths) == 1 and stacked is not False:
            rows = _rows_of_array(path, content)
            if stacked is None and len(rows) >= _NARROWEST_LAYER:
                _note_stacked(len(rows), notes)
            return Gradients(rows, [], notes)
        tensors = _floats(path, content, notes)
        found = [tensors] if stacked is False else _split(path, tensors, stacked, notes)
        for rank, each in enumerate(found):
            where = path if len(found) == 1 else f"rank {rank} of {path}"
            if where in ranks:
                raise UsageError(f"--input names {path} twice")
            ranks[where] = each
    return _joined(ranks, notes)


def _rows_of_array(path: str, array: Array) -> Array:
    if array.dtype.kind != "f" or array.ndim < 2 or array.size == 0:
        hint = ": give a file for each rank, or use x[None] to give every rank the same row"
        raise UsageError(
            f"{path} holds {array.dtype} with shape {list(array.shape)}, and must hold floats with "
            f"shape [ranks, n]{hint if array.ndim == 1 else ''}"
        )
    return array.reshape(len(array), -1)


def _leaves(item: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Array | None]]:
    if isinstance(item, list) and item and all(map(_is_named, item)):
        item = dict(item)  # as from named_parameters()
    if isinstance(item, Mapping | list):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _leaves(value, (*keys, str(key)))
    elif item is None or isinstance(item, np.ndarray):
        yield "/".join(keys), item


def _is_named(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)


def _floats(path: str, content: Any, notes: list[str]) -> Tensors:
    """Return what can be gradients, without the counters and the like that are saved with them."""
    leaves = dict(_leaves(content))
    names = [name for name in leaves if _GRADIENTS_KEY.match(name)]
    inner = [name for name in leaves if _INNER_GRADIENTS_KEY.search(name)]
    if not any(x.ndim for x in _sized({name: leaves[name] for name in inner}).values()):
        inner = []  # such as max_grad
    if not names and not inner and any(map(_CHECKPOINT_KEY.match, leaves)):
        raise UsageError(f"{path} is a checkpoint of weights: save each parameter's .grad instead")
    tensors: Tensors = {}
    for name in names or inner or leaves:
        array = leaves[name]
        if array is not None and array.dtype.kind == "c":
            raise UsageError(f"{name} in {path} is complex: save its real and imaginary parts")
        if array is None or array.dtype.kind == "f":
            tensors[name] = array
    if not _sized(tensors):
        kinds = sorted({"None" if x is None else str(x.dtype) for x in leaves.values()})
        raise UsageError(
            f"{path} holds no floating-point values, only {', '.join(kinds) or 'other things'}: "
            "save each parameter's .grad after backward(), and before zero_grad()"
        )
    _note_left_out([name for name in _sized(leaves) if name not in tensors], notes)
    return {_GRADIENTS_KEY.sub("", name, 1) if names else name: x for name, x in tensors.items()}


def _sized(tensors: Tensors) -> dict[str, Array]:
    return {name: x for name, x in tensors.items() if x is not None and x.size}


def _split(path: str, tensors: Tensors, stacked: bool | None, notes: list[str]) -> list[Tensors]:
    """Return each rank's tensors, of a file that may hold any number of ranks."""
    arrays = {name: x for name, x in _sized(tensors).items() if x.ndim} or _sized(tensors)
    ranks = _by_label(tensors, arrays, _RANK_LABEL)
    if ranks is None and not all(map(_FIRST_INDEX.fullmatch, arrays)):
        ranks = _by_label(tensors, arrays, _FIRST_INDEX) or _by_label(tensors, arrays, _LAST_INDEX)
    elif ranks is None and len({x.shape for x in arrays.values()}) == 1 < len(arrays):
        ranks = _by_label(tensors, arrays, _FIRST_INDEX)  # a list of unlike arrays is one rank's
    if ranks is not None:
        labels = (_RANK_LABEL, _FIRST_INDEX, _LAST_INDEX)
        _note_left_out([n for n in _sized(tensors) if not any(p.search(n) for p in labels)], notes)
        return ranks

    if len({match[1] for name in arrays if (match := _RANK_LABEL.search(name))}) > 1:
        stray = next(name for name in arrays if not _RANK_LABEL.search(name))
        raise UsageError(
            f"{path} names ranks, and {stray} belongs to none: leave it out, or give --no-stacked "
            "if the file holds one rank"
        )
    if not _is_stacked(path, list(arrays.values()), stacked):
        return [tensors]
    if stacked is None:
        _note_stacked(len(next(iter(arrays.values()))), notes)
    _note_left_out([name for name in _sized(tensors) if name not in arrays], notes)
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def _by_label(
    tensors: Tensors, arrays: Mapping[str, Array], label: re.Pattern[str]
) -> list[Tensors] | None:
    """Group the tensors by the number in their names, if all of `arrays` have one."""
    if not all(map(label.search, arrays)):
        return None
    ranks: dict[int, Tensors] = {}
    for name, array in tensors.items():
        if match := label.search(name):
            ranks.setdefault(int(match[1]), {})[label.sub("", name, 1).strip("/._:-")] = array
    return [ranks[rank] for rank in sorted(ranks)]


def _is_stacked(path: str, arrays: Sequence[Array], stacked: bool | None) -> bool:
    """Say whether the first axis of every array is the ranks."""
    lengths = {x.shape[:1] for x in arrays}
    if len(lengths) > 1 or lengths == {()}:
        if stacked:
            raise UsageError(f"--stacked: the tensors of {path} do not share their first axis")
        return False
    length, axes = len(arrays[0]), {x.ndim for x in arrays}
    if stacked or (min(axes) > 1 and (length < _NARROWEST_LAYER or {2, 3} <= axes)):
        return True
    if axes == {1}:
        return False
    raise UsageError(
        f"every tensor of {path} has a first axis of {length}: give --stacked if that is the "
        "ranks, or --no-stacked if the file holds one rank"
    )


def _joined(ranks: Mapping[str, Tensors], notes: list[str]) -> Gradients:
    """Lay each rank's tensors end to end, in an order that does not depend on the file's format."""
    present = {where: _sized(tensors) for where, tensors in ranks.items()}
    first = next(iter(present))
    owners: dict[str, str] = {}
    for where, arrays in present.items():
        if not arrays:
            raise UsageError(f"{where} holds no gradients")
        if not arrays.keys() & ranks[first].keys():
            examples = (next(iter(each)) or "an unnamed array" for each in (present[first], arrays))
            raise UsageError(
                f"{first} and {where} have no tensor in common ({' against '.join(examples)}): "
                "every rank needs the whole gradient, under the same names"
            )
        for name, array in arrays.items():
            shape = present[owners.setdefault(name, where)][name].shape
            if array.shape != shape:
                raise UsageError(
                    f"{name or 'the array'} has shape {list(shape)} in {owners[name]}, and "
                    f"{list(array.shape)} in {where}: every rank needs the whole gradient"
                )

    names = sorted(owners, key=_natural_order)
    edges = [0, *itertools.accumulate(present[owners[name]][name].size for name in names)]
    places = dict(zip(names, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
    dtypes = {x.dtype for arrays in present.values() for x in arrays.values()}
    rows = np.zeros((len(present), edges[-1]), np.result_type(*dtypes))
    for row, arrays in zip(rows, present.values(), strict=True):
        for name, array in arrays.items():
            row[places[name]] = array.ravel()
    if partial := [name for name in names if not all(name in each for each in present.values())]:
        notes.append(f"Zeros stand in where a rank has no gradient: {_some(partial)}.")
    return Gradients(rows, list(places.items()) if len(names) > 1 else [], [*dict.fromkeys(notes)])


def _note_left_out(names: Sequence[str], notes: list[str]) -> None:
    if names:
        notes.append(f"Left out, as no rank's gradient: {_some(names)}.")


def _note_stacked(ranks: int, notes: list[str]) -> None:
    notes.append(
        f"The first axis is read as {ranks} ranks. If the file holds one, give --no-stacked."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _natural_order(text: str) -> list[str | int]:
    """Put rank2 before rank10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]

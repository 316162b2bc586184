"""Reads the files of NumPy, PyTorch and safetensors as NumPy arrays, and runs no code of theirs."""

import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpcoll.bench._flags import UsageError, require

WANTED = "a .npy file of floats with shape [ranks, n], or a .npz, .pt or .safetensors file"

# NumPy has no bfloat16, and saves that of ml_dtypes as two raw bytes.
_BFLOAT16 = "V2"
_SAFETENSORS_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": _BFLOAT16}


def load(path: str, notes: list[str]) -> Any:
    """Return an array, or dicts and lists of them. Add to `notes` what the user should know."""
    try:
        return _reader(path)(path, notes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is not {WANTED} ({error})") from None


def _reader(path: str) -> Callable[[str, list[str]], Any]:
    """Choose by the first bytes, since torch.save's files go by many names."""
    with open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            pickled = any(name.endswith("/data.pkl") for name in archive.namelist())
        return _torch if pickled else _npz
    if start.endswith(b"\0\0\0\0{"):  # the header's length in 8 bytes, and then its JSON
        return _safetensors
    if start.startswith(pickle.PROTO):
        return _torch
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy
    raise ValueError("it begins as none of them does" if start else "it is empty")


def _npy(path: str, notes: list[str]) -> NDArray[Any]:
    try:
        return _widened(np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
    raise ValueError("it holds pickled objects: save a dict with np.savez(file, **gradients)")


def _npz(path: str, notes: list[str]) -> dict[str, NDArray[Any]]:
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive:
            try:
                array = archive[name]
            except ValueError as error:
                raise UsageError(
                    f"cannot read {name} in {path} ({error}). NumPy pickles None, dicts and ragged "
                    "lists: save only arrays, with np.savez(file, **gradients)"
                ) from None
            if not isinstance(array, np.ndarray):
                raise UsageError(f"{path} is a zip file that holds {name}: unpack it first")
            arrays[re.sub(r"^arr_(?=\d+$)", "", name)] = _widened(array)  # np.savez(file, *arrays)
    return arrays


def _safetensors(path: str, notes: list[str]) -> dict[str, NDArray[Any]]:
    safetensors = require("safetensors", path, "safetensors (`pip install safetensors`)")
    try:
        entries = safetensors.deserialize(Path(path).read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] in _SAFETENSORS_FLOATS:
            values = np.frombuffer(entry["data"], _SAFETENSORS_FLOATS[entry["dtype"]])
            arrays[name] = _widened(values).reshape(entry["shape"])
        elif entry["dtype"].startswith(("I", "U", "BOOL")):
            arrays[name] = np.broadcast_to(0, entry["shape"])  # no gradient, so never looked at
        else:
            raise UsageError(f"{name} in {path} is {entry['dtype']}: save it as float32")
    return arrays


def _torch(path: str, notes: list[str]) -> Any:
    torch = require("torch", path, "PyTorch (`pip install torch`)")
    try:
        # Given a name, torch.load would choose the format by its suffix.
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are addressed to programmers
            with torch.sparse.check_sparse_tensor_invariants():
                content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UsageError(
            f"{path} holds pickled objects{f' ({named[1]})' if named else ''}, and reading those "
            "could run code: save only tensors in plain dicts and lists, with torch.save"
        ) from None
    except Exception as error:  # a damaged file can raise anything
        raise ValueError(str(error).partition("\n")[0]) from None

    def converted(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: converted(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [converted(value) for value in item]
        if not isinstance(item, torch.Tensor):
            return item
        if isinstance(item, torch.nn.Parameter):
            notes.append("The input holds Parameters, whose .grad is never saved: is it weights?")
        try:
            dense = item.detach().to_dense()
            narrow = dense.is_floating_point() and dense.itemsize < 4
            return (dense.float() if narrow else dense).numpy(force=True)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"{path} holds a tensor without plain values ({error})") from None

    return converted(content)


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype != _BFLOAT16:
        return array
    return np.asarray(array.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)

"""DLPack's layout, and the capsules that lpcoll must not read by it."""

import ctypes
import datetime
import importlib.util
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from launcher import require, run

import lpcoll

pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def producer(give):
    return SimpleNamespace(__dlpack__=lambda **_: give(), __dlpack_device__=lambda: (1, 0))


def capsule_of_version(x, major, minor):
    capsule = x.__dlpack__(max_version=(1, 0))
    (ctypes.c_uint32 * 2).from_address(pointer_of(capsule, b"dltensor_versioned"))[:] = major, minor
    return capsule


def test_the_declarations_match_the_header_that_torch_ships():
    require("cc")
    if not (torch := importlib.util.find_spec("torch")):
        pytest.skip("PyTorch is not installed")
    headers, source = (
        Path(torch.origin).with_name("include"),
        Path(__file__).parent / "dlpack_abi.c",
    )
    run("cc", "-fsyntax-only", f"-I{headers}", source)


def test_a_later_minor_version_is_read():
    x = np.linspace(-1, 1, 99, dtype=np.float32)
    later = producer(lambda: capsule_of_version(x, 1, 99))
    assert np.array_equal(lpcoll.quantize(later, "int4"), lpcoll.quantize(x, "int4"))


@pytest.mark.parametrize("major", [0, 2])
def test_another_major_version_is_refused_and_released(major):
    arrays = [np.ones(9, np.float32)]
    alive = weakref.ref(arrays[0])
    with pytest.raises(TypeError, match=f"version {major} of DLPack"):
        lpcoll.encode(producer(lambda: capsule_of_version(arrays.pop(), major, 0)), "int4")
    assert alive() is None


def test_anything_but_an_unused_tensor_is_refused():
    capsule = np.ones(9, np.float32).__dlpack__()
    consumer = np.from_dlpack(producer(lambda: capsule))
    assert consumer.sum() == 9
    for given, words in [
        (lambda: capsule, "used_dltensor"),
        (lambda: datetime.datetime_CAPI, "datetime_CAPI"),
        (lambda: None, "NoneType, not a capsule"),
    ]:
        with pytest.raises(TypeError, match=words):
            lpcoll.encode(producer(given), "int4")

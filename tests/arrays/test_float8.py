"""Arrays of 8-bit floats are moved bit for bit, and refused by all that computes."""

import ctypes
from functools import partial
from operator import methodcaller

import ml_dtypes
import numpy as np
import pytest
from _lpcoll import ffi
from harness import run_ranks
from moves import DLPACK_CODES, check_moves

import lpcoll

IN_DLPACK = [name for name in DLPACK_CODES if name.startswith("float8")]
FORMATS = [name for name in (*IN_DLPACK, "float8_e5m3fnu") if hasattr(ml_dtypes, name)]
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2

pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@pytest.fixture(scope="module")
def comm():
    with lpcoll.Communicator() as alone:
        yield alone


class Exporter:
    """Has only DLPack: NumPy's capsule of bytes, with other `fields`."""

    def __init__(self, bits, **fields):
        self.bits, self.fields = bits, fields

    def __getitem__(self, index):
        return Exporter(self.bits[index], **self.fields)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self):
        capsule = self.bits.__dlpack__()
        tensor = ffi.cast("struct dl_tensor *", pointer_of(capsule, b"dltensor"))
        for field, value in self.fields.items():
            setattr(tensor, field, value)
        return capsule


def connect(store, rank, size, **options):
    return lpcoll.Communicator.from_store(store, rank, size, **options)


def viewed_as(dtype):
    return methodcaller("view", dtype)


def numpy_and_dlpack(store, rank, size):
    with connect(store, rank, size, codec="int4") as comm:
        for name in FORMATS:
            check_moves(comm, viewed_as(name), viewed_as(np.uint8))
        check_moves(comm, viewed_as(E4M3), viewed_as(np.uint8), codec="exact")
        check_moves(
            comm, partial(Exporter, type_code=DLPACK_CODES["float8_e5m2"]), lambda x: x.bits
        )

        scalar = comm.broadcast(E5M2(rank + 1), root=1)
        assert (type(scalar), scalar) == (E5M2, 2)
        mixed = [np.full(5000, rank + 1, dtype) for dtype in (E4M3, np.float32, E5M2)]
        comm.broadcast(mixed, root=1)
        assert set(mixed[0]) == set(mixed[2]) == {2}
        assert np.allclose(mixed[1], 2, rtol=0.1)


def test_numpy_and_dlpack_are_moved_exactly_under_a_lossy_default():
    run_ranks(numpy_and_dlpack, 3)


@pytest.mark.parametrize("name", IN_DLPACK)
def test_each_code_of_dlpack_is_its_own_format(comm, name):
    x = Exporter(np.arange(256, dtype=np.uint8), type_code=DLPACK_CODES[name])
    assert comm.allgather(x, np.empty(256, name)).tobytes() == bytes(range(256))


@pytest.mark.parametrize("fields", [{"type_bits": 4}, {"type_lanes": 2}])
def test_dlpack_of_another_width_is_refused(comm, fields):
    with pytest.raises(TypeError, match="DLPack type 12 are not supported"):
        comm.broadcast(Exporter(np.zeros(8, np.uint8), type_code=12, **fields))


@pytest.mark.parametrize("other", [E5M2, np.uint8])
@pytest.mark.parametrize("call", ["allgather", "alltoall", "gather", "scatter"])
def test_out_must_have_the_same_format(comm, call, other):
    with pytest.raises(TypeError, match=f"out is {np.dtype(other)}; it must be float8_e4m3fn"):
        getattr(comm, call)(np.zeros(8, E4M3), np.zeros(8, other))


def differing_formats(store, rank, size):
    x = np.zeros(8, ["float8_e4m3b11fnuz", E5M2][rank])  # the longest name of any dtype
    both = pytest.raises(lpcoll.MismatchError, match=r"e4m3b11fnuz.*e5m2|e5m2.*e4m3b11fnuz")
    with connect(store, rank, size) as comm, both:
        comm.allgather(x, np.tile(x, size))
    with connect(store, rank, size, generation=1) as comm:
        if rank == 0:
            comm.isend(x, 1)
        else:
            with both:
                comm.recv(x, 0)
        store.barrier("received", rank, size)


def test_ranks_must_have_the_same_format():
    run_ranks(differing_formats, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_arithmetic_is_refused_with_advice(comm, name):
    x = np.ones(8, name)
    for call in [
        *(lambda op=op: comm.allreduce(x, op=op) for op in ("sum", "avg", "min", "max", "prod")),
        lambda: comm.iallreduce(x, codec="int8"),
        lambda: comm.allreduce([np.ones(8), x]),
        lambda: comm.allreduce(x[0]),
        lambda: comm.allreduce(x[:0]),
        lambda: comm.reduce(x),
        lambda: comm.reduce_scatter(x, x),
        lambda: lpcoll.simulate([x, x]),
        lambda: lpcoll.encode(x, "exact"),
        lambda: lpcoll.encode(x, "e4m3"),
        lambda: lpcoll.quantize(x, "int4"),
    ]:
        with pytest.raises(ValueError, match=f"{name} can be moved, but not .*convert it to"):
            call()
    with pytest.raises(ValueError, match="floats of 16 bits or more"):
        comm.allreduce(x, feedback=lpcoll.ErrorFeedback())
    with pytest.raises(ValueError, match=f"does not take {name}.*use exact"):
        comm.broadcast(x, codec="int4")
    with pytest.raises(ValueError, match=f"uint8, but the output has 8 of {name}"):
        lpcoll.decode(lpcoll.encode(x.view(np.uint8), "exact"), x)
    assert (comm.broadcast(x) == 1).all()

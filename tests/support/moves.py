"""Every call that only moves data, on arrays of one-byte elements, with the bytes to expect."""

import itertools

import numpy as np

# The types that NumPy lacks, as DLPack's header numbers them.
DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
COUNT = 4099  # enough for a default codec, and for every byte to occur, NaNs' too


def _bytes_of(rank, size):
    return np.random.default_rng(rank).integers(0, 256, (size, COUNT), np.uint8)


def check_moves(comm, convert, read, **codec):
    """`convert` turns NumPy's uint8 into an array under test, and `read` does the reverse."""

    def dense(bits):
        return convert(bits.copy())

    def strided(bits):
        return convert(bits.repeat(2, -1))[..., ::2]

    for make, blocking in itertools.product((dense, strided), (True, False)):
        _check_calls(comm, make, read, blocking, codec)


def _check_calls(comm, make, read, blocking, codec):
    rank, size = comm.rank, comm.size
    everyones = np.array([_bytes_of(peer, size) for peer in range(size)])
    mine, root = everyones[rank], size - 1
    one, each = np.zeros_like(mine[0]), np.zeros_like(mine)

    def check(name, inputs, before, expected, **options):
        out = make(before)
        arrays = [*map(make, inputs), out]
        if blocking:
            returned = getattr(comm, name)(*arrays, **options)
        else:
            returned = getattr(comm, f"i{name}")(*arrays, **options).wait()
        assert returned is out, name
        assert np.array_equal(read(out), expected), name

    check("broadcast", [], mine, everyones[root], root=root, **codec)
    check("allgather", [mine[0]], each, everyones[:, 0], **codec)
    check("alltoall", [mine], each, everyones[:, rank], **codec)
    check("gather", [mine[0]], each, everyones[:, 0] if rank == root else each, root=root)
    check("scatter", [mine], one, everyones[root, rank], root=root)

    # Rank r sends r + 1 elements to each.
    counts = {"send_counts": [rank + 1] * size, "recv_counts": list(range(1, size + 1))}
    uneven = np.concatenate([everyones[peer, rank, : peer + 1] for peer in range(size)])
    check("alltoall", [mine[:, : rank + 1]], np.zeros_like(uneven), uneven, **counts, **codec)

    received, before, after = make(each), (rank - 1) % size, (rank + 1) % size
    if blocking:
        comm.send(make(mine), after)  # small enough not to wait
        comm.recv(received, before)
    else:
        for request in [comm.irecv(received, before), comm.isend(make(mine), after)]:
            request.wait()
    assert np.array_equal(read(received), everyones[before])

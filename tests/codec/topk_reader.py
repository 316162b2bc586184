"""A second decoder for `topk`, which follows docs/payload-format.md and nothing else."""

import struct

import numpy as np

TILE = 16384


def most_kept(density, count):
    return max(int(density * count + 0.5), 1)


class Stream:
    def __init__(self, data):
        self.bits, self.at = "".join(f"{byte:08b}"[::-1] for byte in data), 0

    def take(self, width):
        self.at += width
        assert self.at <= len(self.bits)
        return int("0" + self.bits[self.at - width : self.at][::-1], 2)

    def take_zeros(self):
        start, self.at = self.at, self.bits.index("1", self.at) + 1
        return self.at - 1 - start


def as_float(bits):
    return np.uint32(bits).view(np.float32)


def read_block(stream, out, density, bits, block):
    mode = stream.take(4)
    if mode >= 14:
        out[:] = 0 if mode == 14 else np.nan
        return
    kept = stream.take((most_kept(density, block) - 1).bit_length()) + 1
    assert kept <= most_kept(density, len(out))
    if bits != 32:
        base, step = as_float(stream.take(16) << 16), as_float(stream.take(16) << 16)
    position = -1
    for _ in range(kept):
        position += 1 + (stream.take_zeros() << mode) + stream.take(mode)
        code, sign = stream.take(bits - 1), stream.take(1)
        with np.errstate(over="ignore"):
            magnitude = as_float(code) if bits == 32 else base + np.float32(code) * step
        out[position] += (-1) ** sign * min(magnitude, np.finfo(np.float32).max)


def read(payload):
    """Return the values of a float32 payload that has no plain tile."""
    _, version, _, name_bytes, count = struct.unpack_from("<4sHBBQ", payload)
    name, *fields = payload[32 : 32 + name_bytes].decode().split(":")
    assert (version, name) == (5, "topk")
    options = dict(field.split("=") for field in fields)
    density, bits = float(options["density"]), int(options["bits"])
    block = int(options.get("block", 4096))
    body, out = payload[32 + name_bytes : -4], np.zeros(count, np.float32)
    for tile in range(0, count, TILE):
        size, tag = int.from_bytes(body[:3], "little"), body[3]
        assert tag == 0
        stream, body = Stream(body[4 : 4 + size]), body[4 + size :]
        for first in range(tile, min(tile + TILE, count), block):
            read_block(stream, out[first : first + block], density, bits, block)
        assert stream.bits[stream.at :] == "0" * (-stream.at % 8)
    assert not body
    return out

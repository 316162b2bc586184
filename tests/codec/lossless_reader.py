"""A second decoder for version 4, which follows docs/payload-format.md and nothing else."""

import struct
import zlib

import numpy as np


def mix(h, v):
    z = ((h ^ v) + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return ((z ^ z >> 31) + 2 * h) % 2**64


def fingerprint(data):
    total = 0
    for number, start in enumerate(range(0, len(data), 16384)):
        chunk = data[start : start + 16384]
        states, sums = np.full(32, len(chunk), np.uint32), np.zeros(32, np.uint32)
        for row in np.frombuffer(chunk + bytes(-len(chunk) % 128), "<u4").reshape(-1, 32):
            z = (states + row) * np.uint32(0x9E3779B1)
            states = z ^ z >> 15
            sums += states
        for lane in range(32):
            key = mix(0, number) * (2 * lane + 1) % 2**64
            total += mix(key, int(sums[lane]) << 32 | int(states[lane]))
    return total % 2**64


def unfold(z):
    return z // 2 - z % 2 * z


class Reader:
    """Bytes to read in order. `forms` gathers the parts of the format that were met."""

    def __init__(self, data, forms):
        self.data, self.forms = data, forms

    def take(self, count):
        assert count <= len(self.data)
        taken, self.data = self.data[:count], self.data[count:]
        return taken

    def byte(self):
        return self.take(1)[0]

    def array(self, count):
        return np.frombuffer(self.take(count), np.uint8).astype(int)

    def varint(self):
        byte = self.byte()
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def unary(self, count):
        bits = np.unpackbits(np.frombuffer(self.data, np.uint8), bitorder="little")
        ones = np.flatnonzero(bits)[:count]
        assert bits[: 8 * len(self.take(ones[-1] // 8 + 1))].sum() == count
        return (np.diff(ones, prepend=-1) - 1) % 256

    def bit_column(self, m):
        c, i = (m + 7) // 8, np.arange(m)
        return self.array(c)[i % c] >> i // c & 1

    def plane(self, m):
        k = self.byte() - 1
        if k >= 0:
            self.forms.add("rice")
            centres = self.array((m + 255) // 256).repeat(256)[:m]
            low = sum(self.bit_column(m) << bit for bit in range(k))
            return (centres + unfold((self.unary(m) * 2**k + low) % 256)) % 256
        varying = self.byte()
        self.forms.add("bytes" if varying == 255 else "bit columns")
        if varying == 255:
            return self.array(m)
        plane = np.full(m, self.byte())
        for bit in range(8):
            if varying >> bit & 1:
                plane |= self.bit_column(m) << bit
        return plane

    def planes(self, m, size):
        transform = self.byte()
        self.forms.add(f"transform {transform}")
        planes = np.stack([self.plane(m) for _ in range(size)], axis=1)
        t = planes.astype(np.uint8).view(f"<u{size}").ravel()
        middle = np.frombuffer(b"\x80" * size, t.dtype)
        return [t, t >> 1 | t << 8 * size - 1, t - middle][transform]

    def pairs(self):
        count = self.varint()
        if count == 0:
            return []
        second_k, first_k = divmod(self.varint(), 16)
        ks, classes = [first_k] * count + [second_k] * count, self.unary(2 * count).tolist()
        numbers, bit = [], 0
        for k, own in zip(ks, classes, strict=True):
            *below, width = (k + max(c - 3, 0) for c in range(own + 1))
            offset = int.from_bytes(self.data[bit // 8 : bit // 8 + 9], "little") >> bit % 8
            numbers.append((offset % 2**width + sum(2**w for w in below)) % 2**64)
            bit += width
        self.take((bit + 7) // 8)
        return list(zip(numbers[:count], numbers[count:], strict=True))

    def tile(self, n, size, base):
        kind, after = self.byte(), 0
        self.forms.add(f"kind {kind}")
        if kind == 0:
            return np.frombuffer(self.take(n * size), f"<u{size}")
        if kind == 1:
            return self.planes(n, size)
        if kind == 2:
            values, kept = np.zeros(n, f"<u{size}"), []
            for a, b in self.pairs():
                kept += range(after + a, after + a + b + 1)
                after += a + b + 2
            if kept:
                values[kept] = self.planes(len(kept), size)
            return values
        assert kind == 3
        values = base.copy()
        for a, b in self.pairs():
            values[after + a] = (int(base[after + a]) + unfold((b + 1) % 2**64)) % 256**size
            after += a + 1
        return values


def decode(payload, dtype, base, forms):
    """Return the bytes of the values. `base` is bytes, or None."""
    magic, version, _, length, count, body_length, shift, has_base = struct.unpack_from(
        "<4sHBBQQiI", payload
    )
    assert (magic, version, shift, has_base) == (b"LPCQ", 4, 0, base is not None)
    assert payload[32 : 32 + length] == b"lossless"
    assert payload[32 + length + body_length :] == struct.pack("<I", zlib.crc32(payload[:-4]))
    parts = 2 if np.dtype(dtype).kind == "c" else 1
    count, size = count * parts, np.dtype(dtype).itemsize // parts
    body, tiles = Reader(payload[32 + length : -4], forms), []
    if has_base:
        assert body.take(8) == struct.pack("<Q", fingerprint(base))
    earlier = np.frombuffer(base or b"", f"<u{size}")
    for start in range(0, count, 16384):
        tile = Reader(body.take(body.varint()), forms)
        tiles.append(tile.tile(min(count - start, 16384), size, earlier[start : start + 16384]))
        assert not tile.data
    assert not body.data
    return b"".join(tile.tobytes() for tile in tiles)

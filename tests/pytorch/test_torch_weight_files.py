"""WeightSync's files, and what needs no second rank."""

import hashlib
import json
import os
import signal
import struct
import zlib

import pytest
from synced_weights import SAMPLES, bits, nudge, odd_weights, plain_weights, rounded, sample_weights
from torch_ranks import on_ranks, torch

import lpcoll
from lpcoll._codec import fingerprint
from lpcoll.torch import WeightSync

X = torch.zeros(4, 4)
UNSIGNED = {1: torch.uint8, 8: torch.uint64}


@pytest.fixture
def history(tmp_path):
    """The bits of versions 1 to 3 of some small weights, which are in files of those names."""
    weights, versions = small(0), {}
    sync = WeightSync(weights)
    for version in (1, 2, 3):
        nudge(weights, version)
        assert sync.save(tmp_path / str(version)).version == version
        versions[version] = bits(weights)
    return versions


def small(seed):
    values = torch.randn(34, generator=torch.Generator().manual_seed(seed))
    return {"left": values[:24].bfloat16().view(6, 4), "right": values[24:]}


def assert_refused(sync, weights, path, message):
    before = bits(weights), sync.version
    with pytest.raises(ValueError, match=message) as caught:
        sync.load(path)
    assert str(path) in str(caught.value)
    assert (bits(weights), sync.version) == before


def resealed(data):
    """Return an edited update, with its length and checksum right again."""
    body = data[:8] + struct.pack("<Q", len(data)) + data[16:-4]
    return body + struct.pack("<I", zlib.crc32(body))


def test_files_carry_any_tensors_and_a_late_reader_starts_at_a_full_copy(tmp_path):
    weights, early, late = odd_weights(0), odd_weights(1), odd_weights(3)
    writer, readers = WeightSync(weights, version=10), [(WeightSync(early), early)]
    for version in (11, 12, 13, 14):
        nudge(weights, version)
        path = tmp_path / str(version)
        result = writer.save(str(path), full=version == 13)
        assert result == (version, path.stat().st_size)
        assert (result.bytes_sent > 100_000) == (version in (11, 13))
        readers += [(WeightSync(late), late)] * (version == 13)
        for reader, theirs in readers:
            assert reader.load(path) == result
            assert bits(theirs) == bits(weights)
    assert sorted(os.listdir(tmp_path)) == ["11", "12", "13", "14"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, {"weight": torch.bfloat16}])
def test_the_trainer_rounds_as_torch_does(dtype, tmp_path):
    weights = plain_weights(0, torch.float32)
    weights["weight"] = weights["weight"].T
    by_name = dtype if isinstance(dtype, dict) else dict.fromkeys(weights, dtype)
    expected = {name: x.to(by_name.get(name, x.dtype)) for name, x in weights.items()}
    theirs = {name: torch.zeros_like(x) for name, x in expected.items()}
    WeightSync(weights, dtype=dtype).save(tmp_path / "1")
    WeightSync(theirs).load(tmp_path / "1")
    assert bits(theirs) == bits(expected)


def test_the_wrong_order_and_the_wrong_base_are_refused(history, tmp_path):
    sync = WeightSync(weights := small(1))
    assert_refused(sync, weights, tmp_path / "2", "from version 1 to 2, but these .* not that")
    sync.load(tmp_path / "1")
    assert_refused(sync, weights, tmp_path / "3", "from version 2 to 3, but these .* version 1;")
    for _ in range(2):
        assert (sync.load(tmp_path / "2").version, bits(weights)) == (2, history[2])
    weights["left"].view(torch.int16)[0, 0] ^= 1
    assert_refused(sync, weights, tmp_path / "3", "have changed since version 2")
    weights["left"] = weights["left"].view(4, 6)
    assert_refused(sync, weights, tmp_path / "1", r"left is \[6, 4\] on the trainer, but \[4, 6\]")


def test_every_cut_and_every_damaged_byte_is_refused(history, tmp_path):
    sync, path = WeightSync(weights := small(1)), tmp_path / "damaged"
    sync.load(tmp_path / "1")
    data = (tmp_path / "2").read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at])
        assert_refused(sync, weights, path, "cut off")
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        assert_refused(sync, weights, path, "corrupt|cut off|not written by WeightSync")
    for message, damaged in {
        "length is wrong": data + b"\0",
        "format is version 2": resealed(data[:4] + b"\2" + data[5:]),
        "table of tensors": resealed(data[:70] + b"\xff\xff" + data[72:]),
        "past its end": resealed(data[:-5] + data[-4:]),
        "payloads do not match": resealed(data[:-4] + bytes(8)),
        # The last payload is damaged, and the first must not be applied.
        "checksum": resealed(data[:-10] + bytes([data[-10] ^ 1]) + data[-9:]),
    }.items():
        path.write_bytes(damaged)
        assert_refused(sync, weights, path, message)
    assert (sync.load(tmp_path / "2").version, bits(weights)) == (2, history[2])


def test_a_failed_save_loses_neither_the_file_nor_the_base(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    writer, reader = WeightSync(weights := small(0)), WeightSync(theirs := small(1))
    path = tmp_path / "latest"
    writer.save(path)
    nudge(weights, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_full)
        with pytest.raises(OSError, match=r"No space left.*latest"):
            writer.save(path)
    assert os.listdir(tmp_path) == ["latest"]
    assert reader.load(path).version == 1
    nudge(weights, 2)
    writer.save(path)
    assert (reader.load(path).version, bits(theirs)) == (2, bits(weights))


def test_tied_tensors_need_equal_values_on_the_trainer(tmp_path):
    weights, shared = {"a": torch.ones(9), "b": torch.ones(9)}, torch.zeros(9)
    writer, reader = WeightSync(weights), WeightSync(theirs := {"a": shared, "b": shared})
    for _ in range(2):
        weights["a"][0] = weights["b"][0] = weights["a"][0] + 1
        writer.save(tmp_path / "equal")
        reader.load(tmp_path / "equal")
        assert bits(theirs) == bits(weights)
    weights["b"][1] = 5
    writer.save(tmp_path / "unequal")
    assert_refused(reader, theirs, tmp_path / "unequal", "a and b are tied in the model")


@on_ranks(1)
def test_an_interrupt_at_any_moment_leaves_one_whole_version(tmp_path):
    weights = {str(i): torch.randn(64, 64) for i in range(40)}
    theirs = {
        name: torch.zeros(64, 64).T if int(name) % 2 else x * 0 for name, x in weights.items()
    }
    writer, reader = WeightSync(weights), WeightSync(theirs)
    versions = {}
    for version in (1, 2):
        nudge(weights, version)
        writer.save(tmp_path / str(version))
        versions[version] = torch.stack(list(weights.values()))

    def whole_version():
        return torch.equal(torch.stack(list(theirs.values())), versions[reader.version])

    # A handler may raise wherever it runs, so the weights must be whole each time that it does.
    def look(*_):
        seen.append(reader.version and whole_version())
        if not done:
            signal.setitimer(signal.ITIMER_REAL, 5e-5)

    reader.load(tmp_path / "1")
    seen, done = [], False
    signal.signal(signal.SIGALRM, look)
    with torch.device("cpu"):  # a mode, which has torch call back into Python
        look()
        for version in "2121":
            reader.load(tmp_path / version)
    done = True
    assert len(seen) > 20
    assert all(seen)


def test_autograd_notices_an_update(history, tmp_path):
    weights = {name: x.requires_grad_() for name, x in small(1).items()}
    loss = weights["left"].square().sum()
    WeightSync(weights).load(tmp_path / "1")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def copying_module():
    def hand_out_a_copy(module, state, *_):
        state["weight"] = state["weight"].clone()

    module = torch.nn.Linear(2, 2)
    module.register_state_dict_post_hook(hand_out_a_copy)
    return module


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ([X], {}, TypeError, "a module or a dict of named tensors, not list"),
        ({}, {}, ValueError, "no tensors"),
        ({1: X}, {}, TypeError, "name must be a string"),
        ({"a": X.numpy()}, {}, TypeError, "a must be a tensor, not ndarray"),
        ({"a": X.to("meta")}, {}, ValueError, "a has no values yet"),
        (torch.nn.LazyLinear(2), {}, ValueError, "weight has no values yet"),
        ({"a": X.to_sparse()}, {}, TypeError, "a is sparse"),
        ({"a": X, "_orig_mod.a": X}, {}, ValueError, "are one name"),
        ({"a": X, "b": X.T}, {}, ValueError, "a and b overlap"),
        ({"a": X[:3], "b": X[2:]}, {}, ValueError, "a and b overlap"),
        ({"a": X[0].expand(2, 4)}, {}, ValueError, "a repeats elements"),
        ({"a": X.cfloat().conj()}, {}, ValueError, "a is a conjugated view"),
        (copying_module(), {}, ValueError, "gives a copy of weight"),
        ({"a": X}, {"comm": "world"}, TypeError, "must be an lpcoll.Communicator"),
        ({"a": X}, {"root": 0.5}, TypeError, "root"),
        ({"a": X}, {"version": -1}, ValueError, "give 0 or more"),
        ({"a": X}, {"dtype": "bfloat16"}, TypeError, "must be a torch.dtype"),
        ({"a": X}, {"dtype": torch.int8}, ValueError, "not to torch.int8"),
        ({"a": X}, {"dtype": {"b": torch.bfloat16}}, ValueError, "dtype names b"),
        ({"a": X.int()}, {"dtype": {"a": torch.bfloat16}}, ValueError, "only float32 is rounded"),
    ],
)
def test_bad_arguments(model, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        WeightSync(model, **options).load(tmp_path / "never read")


def test_calls_out_of_place():
    sync = WeightSync({"a": X})
    for call in (sync.broadcast, sync.fetch):
        with pytest.raises(ValueError, match="no communicator"):
            call()
    for call in (sync.ready, sync.apply):
        with pytest.raises(ValueError, match=r"call fetch\(\) first"):
            call()
    with lpcoll.Communicator.from_address("127.0.0.1:1", 0, 1) as alone:
        with pytest.raises(ValueError, match="the ranks are 0 to 0"):
            sync.reconnect(alone, root=1)
        sync.reconnect(alone)
        assert [sync.broadcast(), sync.broadcast()] == [(1, 0), (2, 0)]


def test_the_stored_samples_open():
    weights = {name: torch.ones_like(x) for name, x in sample_weights(1).items()}
    sync = WeightSync(weights)
    for version, name in enumerate(["full.v1", "difference.v1"], 1):
        assert sync.load(SAMPLES / name).version == version
        assert bits(weights) == bits(sample_weights(version))


def test_a_reader_written_from_the_specification(tmp_path):
    writer = WeightSync(weights := sample_weights(1), dtype=torch.bfloat16)
    mine = {name: torch.ones_like(x) for name, x in rounded(weights).items()}

    def chunks(name):
        values = mine[name].view(-1)
        values = values if values.is_floating_point() else values.view(UNSIGNED[values.itemsize])
        return values.split(2**20 // values.itemsize) if values.numel() else []

    def digest():
        numbers = [fingerprint(chunk) for name in sorted(mine) for chunk in chunks(name)]
        return hashlib.sha256(b"".join(n.to_bytes(8, "little") for n in numbers)).digest()[:16]

    for version in (1, 2):
        weights |= sample_weights(version)
        writer.save(tmp_path / "update")
        data = (tmp_path / "update").read_bytes()
        header = b"LPCW", 1, version - 1, len(data), version, version - 1
        assert struct.unpack("<4sHHQQQ", data[:32]) == header
        assert data[48:64] == (digest() if version == 2 else bytes(16))
        assert data[-4:] == zlib.crc32(data[:-4]).to_bytes(4, "little")
        at, records = 64, []
        while at < len(data) - 4:
            end = at + 4 + int.from_bytes(data[at : at + 4], "little")
            records.append(data[at + 4 : end])
            at = end
        for row in json.loads(zlib.decompress(records.pop(0))):
            first = mine[row["names"][0]]
            assert (getattr(torch, row["dtype"]), row["shape"]) == (first.dtype, [*first.shape])
            for same in zip(*map(chunks, row["names"]), strict=True):
                if payload := records.pop(0):
                    for chunk in same:
                        lpcoll.decode(payload, chunk, base=chunk)
        assert (records, data[32:48], bits(mine)) == ([], digest(), bits(rounded(weights)))

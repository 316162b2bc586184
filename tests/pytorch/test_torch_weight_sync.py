"""WeightSync over a communicator. Gloo carries what the tests compare."""

import os
import signal
import sys
import tracemalloc
from functools import partial
from unittest import mock

import pytest
from harness import torchrun
from synced_weights import bits, connect, nudge, odd_weights, plain_weights, rounded, size_of
from torch_ranks import dist, from_all_ranks, on_ranks, torch

import lpcoll
from lpcoll.torch import WeightSync
from lpcoll.torch._sync import protocol
from lpcoll.torch._sync.update import Writer

slow = pytest.mark.torch_slow


def assert_all_have(weights, root=0):
    everyones = from_all_ranks(bits(weights))
    assert all(theirs == everyones[root] for theirs in everyones)


def in_step(comm, weights=None):
    """Return weights and their WeightSync, at version 1 on all ranks."""
    weights = weights or plain_weights(comm.rank)
    sync = WeightSync(weights, comm)
    assert sync.broadcast().version == sync.version == 1
    return weights, sync


def count_bytes(comm):
    """Return a list that gets the size of everything that this rank sends from now on."""
    sizes = []
    for name in ("send", "isend"):

        def counted(x, *arguments, send=getattr(comm, name)):  # noqa: B008
            sizes.append(memoryview(x).nbytes)
            return send(x, *arguments)

        setattr(comm, name, counted)
    return sizes


class Network(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = torch.nn.Embedding(301, 64), torch.nn.Linear(64, 301)
        self.head.weight = self.embedding.weight
        self.inner = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        self.gain = torch.nn.Parameter(torch.ones(1))  # some ranks' shards of it are empty
        self.register_buffer("cache", torch.full((3,), seed), persistent=False)

    def forward(self, tokens):
        return self.head(self.inner(self.embedding(tokens))) * self.gain


def train(model, rate=1e-5):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    tokens = torch.arange(16)
    torch.nn.functional.cross_entropy(model(tokens), tokens + 1).backward()
    optimizer.step()


@on_ranks(4)
def test_any_dtypes_strides_and_ties_from_any_root():
    comm, root = connect(), 3
    weights = odd_weights(comm.rank)
    if comm.rank == 1:
        weights = dict(reversed(weights.items()))
    addresses = [x.data_ptr() for x in weights.values()]
    sync = WeightSync(weights, comm, root=root)
    for version in (1, 2, 3):
        if comm.rank == root:
            nudge(weights, version)
        before = bits(weights)
        result = sync.broadcast()
        assert_all_have(weights, root)
        assert bits(weights) == before or comm.rank != root
        assert result.version == version
        # The tied tensor, which is half of all, travels once.
        assert 0 < result.bytes_sent < size_of(weights) * (0.51 if version == 1 else 0.02)
    assert [x.data_ptr() for x in weights.values()] == addresses
    assert sync.broadcast() == (4, 0)


@on_ranks(3)
def test_a_float32_trainer_in_wrappers_and_bfloat16_workers():
    comm, model, alone = connect(), Network(dist.get_rank()), dist.new_group([0])
    if comm.rank == 0:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=alone)
        wrapped = torch.compile(wrapped, backend="eager")
    else:
        model.bfloat16().inner[1].float()
        wrapped = model if comm.rank == 1 else torch.compile(model, backend="eager").state_dict()
    sync = WeightSync(wrapped, comm)
    sent = []
    for _ in range(2):
        if comm.rank == 0:
            train(model)
        sent.append(sync.broadcast().bytes_sent)
        state = model.state_dict()
        norm = {name: x for name, x in state.items() if name.startswith("inner.1")}
        assert_all_have(rounded(state) | norm)
    assert sent[1] < sent[0] / 4
    assert model.cache.tolist() == [comm.rank] * 3


@on_ranks(3)
def test_mismatches_are_listed_on_all_ranks_and_the_communicator_goes_on():
    comm = connect()
    right = {name: torch.full((2, 3), float(comm.rank)) for name in "abcd"}
    weights = dict(right)
    sync = WeightSync(weights, comm)

    def assert_refused(*lines):
        before = bits(weights)
        with pytest.raises(ValueError, match="do not match") as caught:
            sync.broadcast()
        assert [line.strip() for line in str(caught.value).splitlines()[1:]] == list(lines)
        assert (bits(weights), sync.version) == (before, 0)
        weights.clear()
        weights.update(right)

    if comm.rank == 2:
        weights |= {"e": weights.pop("a"), "b": torch.zeros(3, 2), "c": right["c"].half()}
    assert_refused(
        "a is on the root, but not on rank 2",
        "e is on rank 2, but not on the root",
        "b is [2, 3] on the root, but [3, 2] on rank 2",
        "c is float32 on the root, but float16 on rank 2",
    )
    if comm.rank == 0:
        weights["d"] = right["d"].bfloat16()
    assert_refused("d is bfloat16 on the root, but float32 on ranks 1, 2")
    if comm.rank == 1:
        weights["d"] = right["d"].bfloat16()
    assert_refused("d is bfloat16 on rank 1, but float32 on rank 2")
    assert sync.broadcast().version == 1
    assert_all_have(weights)


@on_ranks(5)
def test_stale_workers_get_a_full_copy_and_the_root_sends_each_update_once():
    comm = connect()
    weights, sync = in_step(comm)
    sizes = count_bytes(comm)
    for version, stale in [(2, []), (3, [1, 3]), (4, [])]:
        if comm.rank == 0:
            nudge(weights, version)
        elif stale and comm.rank == 1:
            weights["weight"].data[-1, -1] += 1
        elif stale and comm.rank == 3:
            weights = plain_weights(99)
            sync = WeightSync(weights, comm)
        sizes.clear()
        result = sync.broadcast()
        assert result.version == version
        assert_all_have(weights)
        root, *workers = from_all_ranks(result.bytes_sent)
        large = [rank for rank, size in enumerate(workers, 1) if size > size_of(weights) / 20]
        assert large == stale
        assert root == sum(set(workers))
        assert sum(sizes) < result.bytes_sent + 1000
        assert comm.rank != 0 or sum(sizes) > root


@on_ranks(3)
def test_workers_fetch_while_they_work_and_apply_later():
    comm = connect()
    with torch.inference_mode():
        weights, sync = in_step(comm, odd_weights(3 * comm.rank))
        old = bits(weights)
        if comm.rank:
            sync.fetch()
            assert not sync.ready()
            for call in (sync.fetch, sync.broadcast, lambda: sync.reconnect(comm)):
                with pytest.raises(ValueError, match=r"apply\(\) it first"):
                    call()
        assert comm.allreduce(1) == 3
        if comm.rank == 0:
            nudge(weights, 1)
            sync.broadcast()
        else:
            sync._fetch.result()
            assert (sync.ready(), sync.version, bits(weights)) == (True, 1, old)

    with torch.inference_mode(comm.rank != 1):
        if comm.rank == 1:
            assert sync.apply().version == 2
        elif comm.rank == 2:
            weights["scalar"] += 1
            changed = bits(weights)
            with pytest.raises(ValueError, match=r"changed since fetch\(\)"):
                sync.apply()
            assert (sync.version, bits(weights)) == (1, changed)
    everyones = from_all_ranks(bits(weights))
    assert everyones[1] == everyones[0] != old
    assert sync.broadcast().version == 3
    assert_all_have(weights)


@on_ranks(3)
def test_several_models_take_turns_on_one_communicator():
    comm = connect()
    models = [{"x": torch.zeros(50_000)} for _ in range(3)]
    syncs = [WeightSync(model, comm) for model in models]
    for step in range(1, 4):
        if comm.rank == 0:
            for model, sync, value in zip(models, syncs, (1, 10, 100), strict=True):
                model["x"] += value
                sync.broadcast()
        else:
            syncs[0].fetch()
            syncs[1].fetch()
            syncs[2].broadcast()
            syncs[1].apply()
            syncs[0].apply()
        assert [model["x"].unique().item() for model in models] == [step, 10 * step, 100 * step]


@slow
@on_ranks(2)
def test_a_worker_allocates_the_difference_and_no_copy_of_a_tensor():
    comm = connect()
    weights = {"wide": torch.randn(2000, 4000).bfloat16(), "strided": torch.randn(2000, 2000).T}
    weights, sync = in_step(comm, weights)
    if comm.rank == 0:
        nudge(weights, 1)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = sync.broadcast()
        _, peak = tracemalloc.get_traced_memory()
    if comm.rank:
        assert result.bytes_sent < peak < result.bytes_sent + 200_000
        assert sum(max(each.self_cpu_memory_usage, 0) for each in profile.events()) <= 1 << 20
    assert_all_have(weights)


@pytest.mark.parametrize(
    ("mesh", "members"),
    [((2,), [0, 1, 2]), pytest.param((2, 2), [4, 1], marks=slow)],
    ids=["all in the communicator", "only the root in it"],
)
def test_a_trainer_under_fsdp2(mesh, members, tmp_path):
    under_fsdp2(shape=mesh, members=members, folder=tmp_path, size=max(members) + 1)


@on_ranks(None)
def under_fsdp2(shape, members, folder, size):
    trains, root = dist.get_rank() < size - 1, members.index(1)
    ranks, names = torch.arange(size - 1).view(shape), ("replicate", "shard")[-len(shape) :]
    mesh = dist.device_mesh.DeviceMesh("cpu", ranks, mesh_dim_names=names)
    model = Network(0 if trains else 1)
    if trains:
        for module in (model.inner, model):
            dist.fsdp.fully_shard(module, mesh=mesh)
    else:
        model.bfloat16()
    comm = connect(ranks=members)
    sync = WeightSync(model, comm, root)

    def assert_same():
        state = model.state_dict().items()
        whole = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in state}
        assert_all_have(rounded(whole))

    for version in (1, 2):
        if trains:
            train(model)
            model(torch.arange(16))  # which leaves the outermost unit unsharded
        result = sync.broadcast()
        assert from_all_ranks(result) == [(version, result.bytes_sent)] * size
        assert_same()
    assert result.bytes_sent < 10_000

    # What fails on the root fails on all of the trainer's ranks, which stay in step.
    if not trains:
        model.extra = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(ValueError, match="extra is on rank"):
        sync.broadcast()
    if trains:
        train(model)
        with pytest.raises(FileNotFoundError):
            sync.save(folder / "missing" / "3")
        assert sync.save(folder / "3").version == 3
    dist.barrier()
    if not trains:
        del model.extra
        assert sync.load(folder / "3").bytes_sent < 10_000
    assert_same()

    if comm and not trains:
        comm.abort()
    if trains:
        with pytest.raises(lpcoll.PeerError):
            sync.broadcast()
        with pytest.raises(ValueError, match="is sharded, which only"):
            WeightSync(model).load(folder / "3")
        WeightSync(model, dtype=torch.bfloat16).save(folder / "alone")
    dist.barrier()
    if not trains:
        model = Network(2).bfloat16()
        WeightSync(model).load(folder / "alone")
    assert_same()


@slow
@pytest.mark.parametrize("method", ["broadcast", "save"])
def test_a_root_that_cannot_encode_leaves_the_trainers_ranks_in_step(method, tmp_path):
    cannot_encode(method=method, path=tmp_path / "1")


@on_ranks(2)
def cannot_encode(method, path):
    model = dist.fsdp.fully_shard(Network(0), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    sync = WeightSync(model, connect(ranks=[0]))
    call = sync.broadcast if method == "broadcast" else partial(sync.save, path)
    failing = mock.patch.object(Writer, "add", side_effect=[None, None, MemoryError("on the root")])
    with failing, pytest.raises(MemoryError, match="on the root"):
        call()
    assert sync.version == 0
    sync.save(path)
    dist.barrier()
    WeightSync(copy := Network(1)).load(path)
    assert bits(copy) == bits(Network(0))


@on_ranks(2)
def test_a_broadcast_saves_the_difference_that_it_sends(tmp_path):
    comm = connect()
    weights = plain_weights(comm.rank, torch.bfloat16 if comm.rank else torch.float32)
    sync, reader = WeightSync(weights, comm), WeightSync(copy := plain_weights(5))
    for version in "12":
        if comm.rank == 0:
            weights["bias"] += 1
        result = sync.broadcast(save=tmp_path / version)
        dist.barrier()
        assert reader.load(tmp_path / version) == result
        assert bits(copy) == bits(rounded(weights))
    if comm.rank:
        with pytest.raises(ValueError, match="only the trainer saves"):
            sync.save(tmp_path / "3")
        sync.broadcast()
    else:
        with pytest.raises(ValueError, match="the root cannot fetch"):
            sync.fetch()
        with pytest.raises(FileNotFoundError):
            sync.broadcast(save=tmp_path / "missing" / "3")
    assert sync.version == 3


@slow
@on_ranks(3)
def test_ranks_that_disagree_on_the_root_fail_at_once():
    comm = connect()
    with pytest.raises((ValueError, lpcoll.PeerError), match=r"root is . on this rank|abort"):
        WeightSync(plain_weights(0), comm, root=comm.rank % 2).broadcast()


@slow
@on_ranks(3, killed=[0])
def test_a_root_that_dies_half_way_leaves_workers_at_the_old_version():
    comm = connect()
    weights, sync = in_step(comm)
    old = bits(weights)
    if comm.rank == 0:
        weights |= plain_weights(7)
        cut = protocol._pieces

        def some_pieces(data):
            for piece in cut(data)[:-1]:
                comm.send(piece, 1, protocol._TAG)
            os.kill(os.getpid(), signal.SIGKILL)

        protocol._pieces = some_pieces
    if comm.rank == 2:
        sync.fetch()
    with pytest.raises(lpcoll.PeerError):
        sync.apply() if comm.rank == 2 else sync.broadcast()
    assert (sync.version, bits(weights)) == (1, old)


@slow
@on_ranks(4, killed=[2])
def test_a_replaced_worker_and_a_restarted_trainer_join_on_new_communicators():
    rank, comm = dist.get_rank(), connect(ranks=[0, 1, 2])
    weights = plain_weights(rank)
    if comm:
        _, sync = in_step(comm, weights)
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            nudge(weights, 1)
            with pytest.raises(lpcoll.PeerError):
                sync.broadcast()
        else:
            sync.fetch()  # which it never applies

    comm = connect(1, ranks=[3, 0, 1])
    if rank == 3:
        sync = WeightSync(weights, comm, root=1)
    else:
        sync.reconnect(comm, root=1)
    result = sync.broadcast()
    expected = plain_weights(0)
    nudge(expected, 1)
    assert (result.version, bits(weights)) == (2, bits(expected))
    assert (result.bytes_sent < size_of(weights) / 20) == (rank == 1)

    if rank == 0:
        sync = WeightSync(weights, comm, root=1)
    assert sync.broadcast() == (3, 0)


@slow
@on_ranks(20)
def test_many_workers_of_which_some_leave_while_others_get_a_full_copy():
    comm, weights = connect(), {"x": torch.arange(200_000.0)}
    sync = WeightSync(weights, comm)
    assert sync.broadcast() == (1, 0)
    if comm.rank % 3 == 0:
        weights["x"][comm.rank] = -1
    sync.broadcast()
    comm.close()
    assert_all_have(weights)


@slow
def test_a_worker_can_exit_during_a_fetch():
    program = """if True:
        import sys, torch, lpcoll.torch
        comm = lpcoll.Communicator()
        if comm.rank:
            lpcoll.torch.WeightSync({"x": torch.zeros(1 << 24)[::2]}, comm).fetch()
            sys.exit()
        try:
            comm.barrier()
        except lpcoll.PeerError:
            print("it has left")
    """
    done = torchrun(2, sys.executable, "-c", program)
    assert (done.returncode, done.stdout) == (0, "it has left\n"), done.stderr

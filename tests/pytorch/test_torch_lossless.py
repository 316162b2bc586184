"""`lossless` in the hooks and the backend, and a broadcast of a model's tensors."""

import math

import pytest
from torch_models import local_values, mlp, sharded, train
from torch_ranks import dist, flat, on_ranks, torch, treat_gloo_as_nccl

from lpcoll.torch import compress

nn = torch.nn
DDP = nn.parallel.DistributedDataParallel


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def check_trains_like_exact(make, values, keywords, **options):
    """Return the state under `lossless`."""
    runs = []
    for codec in ("exact", "lossless"):
        model = make()
        state = compress(model, **dict.fromkeys(keywords, codec), **options)
        train(model, range(3))
        runs.append((bits(values(model)), state))
    (expected, exact), (got, state) = runs
    assert torch.equal(got, expected)
    assert state.stats().relative_error == 0
    assert state.stats().bytes_sent < 0.95 * exact.stats().bytes_sent
    return state


def check_ddp(**options):
    def values(model):
        return flat(model.parameters())

    return check_trains_like_exact(lambda: DDP(mlp(layers=1)), values, ["codec"], **options)


@pytest.mark.torch_slow
@on_ranks(None, hosts="abcd")
def test_training_has_the_bits_of_exact():
    def in_bf16():
        return sharded(mp_policy=dist.fsdp.MixedPrecisionPolicy(torch.bfloat16))

    state = check_ddp(error_feedback=True)
    weight = next(iter(state.report()))
    assert (weight.codec, weight.error, math.isnan(weight.bits)) == ("lossless", 0, True)
    check_trains_like_exact(in_bf16, local_values, ["codec", "weight_codec"])

    for keyword in ("codec", "weight_codec"):
        with pytest.raises(ValueError, match=r'lossless depends on the values.*transport="auto"'):
            compress(sharded(), **{keyword: "lossless"}, transport="process_group")

    treat_gloo_as_nccl()  # `exact` now takes the process group, and `lossless` cannot
    check_ddp(link="100gbit")  # on which lpcoll's own choice would be `doubling`
    check_trains_like_exact(in_bf16, local_values, ["codec", "weight_codec"])


def model_of(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(50, 16), nn.BatchNorm1d(16), nn.Conv2d(2, 3, 2), nn.Linear(16, 50)
    )
    model[3].weight = model[0].weight
    model[1].num_batches_tracked += seed
    model[2].to(torch.bfloat16, memory_format=torch.channels_last)
    model.register_buffer("mask", torch.rand(40) < 0.5)
    model.register_buffer("nothing", torch.empty(0, 4))
    return model


def is_like(tensors, others):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(tensors, others, strict=True))


@on_ranks(2, backend="lpcoll")
def test_a_model_is_broadcast_and_a_group_compresses_every_collective():
    rank, roots = dist.get_rank(), model_of(1)
    group = dist.new_group(pg_options={"codec": "lossless"})
    comm = group.comm

    for tensors in (nn.Module.parameters, nn.Module.named_parameters):
        comm.broadcast(tensors(model := model_of(rank)), 1)
        assert is_like(model.parameters(), roots.parameters())
        assert all(p.requires_grad and p.is_leaf for p in model.parameters())
    comm.broadcast((model := model_of(rank)).state_dict(), 1)
    assert is_like(model.state_dict().values(), roots.state_dict().values())

    with torch.no_grad():
        roots[0].weight[3] += 1
    comm.broadcast((roots if rank else model).state_dict(), 1, base=model.state_dict())
    assert rank == 1 or is_like(model.state_dict().values(), roots.state_dict().values())
    assert comm.stats().bits_per_value < 4

    def mine():
        return torch.full((8192,), rank + 1.0)

    def each():
        return [mine(), mine()]

    for call, expected in (
        (lambda x: dist.all_reduce(x[0], dist.ReduceOp.MAX, group), [2, rank + 1]),
        (lambda x: dist.broadcast(x[0], 1, group), [2, rank + 1]),
        (lambda x: dist.all_gather(x, mine(), group), [1, 2]),
        (lambda x: dist.all_to_all(x, each(), group), [1, 2]),
        (lambda x: dist.scatter(x[0], each() if rank else None, 1, group), [2, rank + 1]),
    ):
        call(x := each())
        assert [part.unique().item() for part in x] == expected
        assert 0 < comm.stats().bits_per_value < 30

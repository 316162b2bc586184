"""Groups of the "lpcoll" backend whose codec applies to all-gather and all-to-all."""

import copy

import pytest
from torch_ranks import dist, identical_on_all_ranks, on_ranks, relative_error, torch

import lpcoll

nn = torch.nn
MOVES = {"codec": "int8", "lossy": ["all_gather", "all_to_all"]}
EVERYTHING = {"codec": "int8", "lossy": ["all_reduce", "reduce_scatter", *MOVES["lossy"]]}
COUNT = 8192


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rounded(x):
    return torch.from_numpy(lpcoll.decode(lpcoll.encode(x.numpy(), "int8")))


def bytes_sent_by(group, function):
    before = group.comm.stats().total_bytes_sent
    return function(), group.comm.stats().total_bytes_sent - before


def each_call(group, make):
    """Return, by collective, what it gives and what an exact one would. `make(seed, count)`."""
    rank, size, c10d = dist.get_rank(), dist.get_world_size(), {"group": group}
    mine, parts = make(rank), [make(peer) for peer in range(size)]
    whole, out = torch.cat(parts), {}

    def blank(count=size):
        return [torch.zeros_like(mine) for _ in range(count)]

    dist.all_gather(listed := blank(), mine, **c10d)
    dist.all_gather_into_tensor(single := torch.cat(blank()), mine, async_op=True, **c10d).wait()
    out["all_gather"] = [(torch.cat(listed), whole), (single, whole)]

    sent = [make(10 * rank + peer) for peer in range(size)]
    expected = torch.cat([make(10 * peer + rank) for peer in range(size)])
    dist.all_to_all(listed := blank(), sent, **c10d)
    dist.all_to_all_single(single := torch.cat(blank()), torch.cat(sent), **c10d)
    out["all_to_all"] = [(torch.cat(listed), expected), (single, expected)]

    dist.broadcast(shared := mine.clone(), 1, **c10d)
    dist.scatter(part := mine.clone(), parts if rank == 0 else None, 0, **c10d)
    out["others"] = [(shared, parts[1]), (part, mine)]
    if mine.itemsize > 1:
        dist.all_reduce(total := mine.clone(), **c10d)
        out["all_reduce"] = [(total, sum(parts))]
        dist.reduce_scatter(share := mine.clone(), sent, **c10d)
        out["reduce_scatter"] = [(share, expected.view(size, -1).sum(0))]
    return out


def lossy_ones(group, make):
    found = set()
    for name, pairs in each_call(group, make).items():
        errors = [relative_error(actual, expected) for actual, expected in pairs]
        assert max(errors) < 0.02, name
        assert all(errors) or not any(errors), name
        found |= {name} if any(errors) else set()
    return found


@on_ranks(2, backend="lpcoll")
def test_the_codec_applies_to_the_collectives_that_are_named():
    def large(seed):
        return noise(seed, COUNT)

    for options, expected in (
        ({"codec": "int8"}, {"all_reduce", "reduce_scatter"}),
        ({"codec": "int8", "lossy": []}, set()),
        ({"codec": "int8", "lossy": {"all_to_all"}}, {"all_to_all"}),
        ({"codec": "int8", "lossy": ("all_gather",)}, {"all_gather"}),
        (EVERYTHING, set(EVERYTHING["lossy"])),
    ):
        group = dist.new_group(pg_options=options)
        assert lossy_ones(group, large) == expected

    for make in (
        lambda seed: noise(seed, 2000),
        lambda seed: (1e6 * large(seed)).long(),
        lambda seed: large(seed).to(torch.float8_e4m3fn),
        lambda seed: large(seed).to(torch.float8_e5m2),
    ):
        assert lossy_ones(group, make) == set()
    for opts, expected in ((None, rounded(large(1))), ({}, large(1))):  # inherited, or its own
        parts = [torch.zeros(COUNT), torch.zeros(COUNT)]
        group.split_group([0, 1], opts=opts).allgather(parts, large(dist.get_rank())).wait()
        assert torch.equal(parts[1], expected)
    objects = [None, None]
    dist.all_gather_object(objects, large(dist.get_rank()), group)
    torch.testing.assert_close(objects, [large(0), large(1)], rtol=0, atol=0)

    for options, error, message in (
        ({"lossy": ["all_gather"]}, ValueError, "needs a codec"),
        (MOVES | {"lossy": ["broadcast"]}, ValueError, "'broadcast'; it takes all_reduce, "),
        (MOVES | {"lossy": "all_gather"}, TypeError, "must be a list"),
        (MOVES | {"lossy": True}, TypeError, "must be a list"),
        ({"losy": []}, TypeError, "did you mean 'lossy'"),
    ):
        with pytest.raises(error, match=message):
            dist.new_group(pg_options=options)


@on_ranks(3, backend="lpcoll")
def test_all_ranks_gather_the_same_bits_and_small_parts_stay_exact():
    group, rank = dist.new_group(pg_options=MOVES), dist.get_rank()
    for counts in ([COUNT] * 3, [COUNT, 10, 2 * COUNT]):
        inputs = [noise(peer, count) for peer, count in enumerate(counts)]
        mine, parts = inputs[rank].clone(), [torch.zeros(count) for count in counts]
        dist.all_gather(parts, mine, group)
        assert identical_on_all_ranks(parts)
        assert torch.equal(mine, inputs[rank])
        for part, x in zip(parts, inputs, strict=True):
            assert torch.equal(part, rounded(x) if len(x) >= COUNT else x)


@on_ranks(3, backend="lpcoll")
def test_both_ends_of_each_part_agree_on_whether_it_is_rounded():
    group, rank = dist.new_group(pg_options=MOVES), dist.get_rank()
    counts = [[COUNT, 0, 4096], [4095, 0, 0], [COUNT, 0, 7]]  # by source and by target
    sent = [noise(10 * rank + peer, count) for peer, count in enumerate(counts[rank])]
    parts = [torch.zeros(row[rank]) for row in counts]
    dist.all_to_all(parts, sent, group)
    for peer, part in enumerate(parts):
        x = noise(10 * peer + rank, len(part))
        assert torch.equal(part, rounded(x) if len(x) >= 4096 and peer != rank else x)


@on_ranks(3, backend="lpcoll")
def test_experts_get_their_tokens_and_gradients_in_a_third_of_the_bytes():
    from torch.distributed._functional_collectives import all_to_all_single_autograd

    rank, width = dist.get_rank(), 256
    experts = [noise(100 + peer, width, width) / 16 for peer in range(3)]
    routed = [[300, 1, 90], [0, 40, 200], [120, 250, 30]]  # tokens, by source and by expert
    sent, received = routed[rank], [row[rank] for row in routed]

    def step(layer):
        tokens = noise(rank, sum(sent), width).requires_grad_()
        output = layer(tokens)
        return output.detach(), *torch.autograd.grad(output.square().sum(), tokens)

    def in_this_process(tokens):
        return torch.cat([(x @ e).tanh() for x, e in zip(tokens.split(sent), experts, strict=True)])

    def over(group):
        def layer(tokens):
            counts = torch.zeros(3, dtype=torch.int64)
            dist.all_to_all_single(counts, torch.tensor(sent), group=group)
            assert counts.tolist() == received
            mine = all_to_all_single_autograd(tokens, received, sent, group)
            return all_to_all_single_autograd((mine @ experts[rank]).tanh(), sent, received, group)

        return bytes_sent_by(group, lambda: [x + 0 for x in step(layer)])

    expected = step(in_this_process)
    exact, exact_bytes = over(dist.new_group(pg_options={"codec": "int8"}))
    lossy, lossy_bytes = over(dist.new_group(pg_options=MOVES))
    for exact_one, lossy_one, expected_one in zip(exact, lossy, expected, strict=True):
        assert relative_error(exact_one, expected_one) < 1e-5
        assert 1e-3 < relative_error(lossy_one, expected_one) < 0.03
    assert lossy_bytes < exact_bytes / 3


@on_ranks(2, backend="lpcoll")
def test_a_tensor_parallel_model_on_a_mesh_with_a_codec():
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
    batch = noise(0, 256, 128).requires_grad_()
    output = model(batch)
    gradients = torch.autograd.grad(output.square().sum(), [batch, model[0].weight])
    expected = [x.detach().chunk(2)[dist.get_rank()] for x in (output, *gradients)]

    def errors_and_bytes(name, options):
        """Each rank has half the sequence, so the layers gather it and scatter their sums."""
        mesh = dist.device_mesh.init_device_mesh(
            "cpu", (2,), mesh_dim_names=(name,), backend_override={name: ("lpcoll", options)}
        )
        plan = {
            "0": ColwiseParallel(input_layouts=Shard(0)),
            "2": RowwiseParallel(output_layouts=Shard(0)),
        }
        parallel = parallelize_module(copy.deepcopy(model), mesh, plan)
        x = batch.detach().chunk(2)[dist.get_rank()].requires_grad_()

        def step():
            y = parallel(x)
            y.square().sum().backward()
            return y.detach(), x.grad + 0, parallel[0].weight.grad.to_local()

        results, sent = bytes_sent_by(mesh.get_group(), step)
        return [relative_error(*pair) for pair in zip(results, expected, strict=True)], sent

    exact_errors, exact_bytes = errors_and_bytes("exact", {"threads": 1})
    _, summed_bytes = errors_and_bytes("sums", {"codec": "int8"})
    errors, sent = errors_and_bytes("all", EVERYTHING)
    assert max(exact_errors) < 1e-5
    assert all(1e-3 < error < 0.03 for error in errors)
    assert sent < exact_bytes / 3 < summed_bytes < exact_bytes * 2 / 3


@on_ranks(2, backend="gloo")
def test_one_dimension_of_a_mesh_has_a_codec_and_a_timeout_under_another_default_backend():
    override = {"tp": ("lpcoll", {"codec": "int8", "timeout": 777})}
    mesh = dist.device_mesh.init_device_mesh(
        "cpu", (1, 2), mesh_dim_names=("dp", "tp"), backend_override=override
    )
    flattened = mesh._flatten("all", ("lpcoll", MOVES))
    direct = dist.DeviceMesh("cpu", [0, 1], backend_override=(("lpcoll", MOVES),))
    assert [mesh.get_group(name).name() for name in ("dp", "tp")] == ["gloo", "lpcoll"]
    assert mesh.get_group("tp").timeout == 777
    for group, expected in (
        (mesh.get_group("tp"), {"all_reduce", "reduce_scatter"}),
        (direct.get_group(), {"all_gather", "all_to_all"}),
        (flattened.get_group(), {"all_gather", "all_to_all"}),
    ):
        assert lossy_ones(group, lambda seed: noise(seed, COUNT)) == expected


@on_ranks(2, backend="lpcoll")
def test_a_tensor_stays_on_its_mesh_beside_one_that_differs_only_in_its_codec():
    from torch.distributed.tensor import DTensor, Partial

    def mesh(options):
        override = {"tp": ("lpcoll", options)}
        return dist.device_mesh.init_device_mesh(
            "cpu", (1, 2), mesh_dim_names=("dp", "tp"), backend_override=override
        )["tp"]

    def is_exact(mesh, x):
        return torch.equal((2 * DTensor.from_local(x, mesh, [Partial()])).full_tensor(), 4 * x)

    exact, lossy = mesh({}), mesh({"codec": "int8"})
    for count, order in ((COUNT, (lossy, exact)), (2 * COUNT, (exact, lossy))):
        assert [is_exact(m, noise(0, count)) for m in order] == [m is exact for m in order]
    assert (exact, lossy) == (mesh({"threads": 1}), mesh({"codec": "int8"}))
    assert lossy not in (exact, mesh(MOVES), mesh({"codec": "int4"}), None)

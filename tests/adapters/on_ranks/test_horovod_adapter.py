import contextlib
import io

import horovod.torch as hvd
import pytest
import torch
from stored_states import STATES, check_sample, horovod_job, private_paths
from synthetic_gradients import VALUES, added_variance, gradient
from torch import nn

import lpcoll
import lpcoll.horovod

hvd.init(process_sets="dynamic")
RANK, SIZE = hvd.rank(), hvd.size()
WIDTH = 96


class Branches(nn.Module):
    """Each rank runs the branches in its own order, so their hooks fire in its own order too."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(64, WIDTH, sparse=sparse)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.sometimes = nn.Linear(WIDTH, WIDTH)

    def forward(self, step):
        generator = torch.Generator().manual_seed(100 * step + RANK)
        x = self.table(torch.randint(64, (8,), generator=generator).to(self.table.weight.device))
        for turn in range(3):
            x = self.branches[(turn + RANK) % 3](x).tanh()
        return (self.sometimes(x) if step % SIZE == RANK else x).square().mean()


def distribute(wrap, model, **options):
    sgd = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0 if model.table.sparse else 0.9)
    return wrap(sgd, named_parameters=model.named_parameters(), **options)


def train(model, optimizer, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        for _ in range(optimizer.backward_passes_per_step):
            model(step).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def trained(wrap, sparse=False, **options):
    model = Branches(sparse)
    return train(model, distribute(wrap, model, **options))


def assert_like_horovod(ours, stock, tolerance=1e-6):
    """Two ranks have one order of addition; three have several."""
    torch.testing.assert_close(ours, stock, rtol=0, atol=0 if SIZE == 2 else tolerance)


def assert_same_on_all_ranks(x):
    assert torch.equal(x, hvd.broadcast(x, 0, name="first rank's"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"op": hvd.Sum},
        {"backward_passes_per_step": 2},
        {"gradient_predivide_factor": 2.0},
        {"sparse": True},
        {"sparse": True, "sparse_as_dense": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("groups", [None, 9])
def test_exact_gives_horovods_weights(options, groups):
    ours = trained(lpcoll.horovod.DistributedOptimizer, groups=groups, **options)
    assert_like_horovod(ours, trained(hvd.DistributedOptimizer, **options))


def test_horovods_compression_still_applies():
    ours = trained(lpcoll.horovod.DistributedOptimizer, compression=hvd.Compression.fp16)
    exact = trained(hvd.DistributedOptimizer)
    assert 1e-6 < (ours - exact).abs().max() < 1e-3


def test_ranks_may_list_their_parameters_in_different_orders():
    model = Branches()
    parameters = list(model.parameters())
    sgd = torch.optim.SGD(parameters[RANK:] + parameters[:RANK], lr=0.5, momentum=0.9)
    groups = [list(branch.parameters()) for branch in model.branches]
    optimizer = lpcoll.horovod.DistributedOptimizer(sgd, model.named_parameters(), groups=groups)
    assert_like_horovod(train(model, optimizer), trained(hvd.DistributedOptimizer))


def test_a_codec_saves_bytes_and_keeps_the_ranks_identical():
    weights, sent = {}, {}
    for codec in ("exact", "int8"):
        model = Branches()
        optimizer = distribute(lpcoll.horovod.DistributedOptimizer, model, codec=codec)
        weights[codec] = train(model, optimizer)
        sent[codec] = optimizer.communicator.stats().total_bytes_sent
    assert_same_on_all_ranks(weights["int8"])
    assert sent["int8"] < 0.3 * sent["exact"]
    assert 0 < (weights["int8"] - weights["exact"]).abs().max() < 1e-3


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_on_every_device_that_there_is(device):
    model = Branches().to(device)
    optimizer = distribute(
        lpcoll.horovod.DistributedOptimizer, model, codec="int16", error_feedback=True
    )
    ours = train(model, optimizer).cpu()
    torch.testing.assert_close(ours, trained(hvd.DistributedOptimizer), rtol=0, atol=1e-3)
    assert_same_on_all_ranks(ours)
    total = lpcoll.horovod.allreduce(torch.ones(5000, device=device), op=hvd.Sum, codec="bf16")
    assert (total.device.type, total.unique().tolist()) == (device, [SIZE])


def test_buckets_travel_during_backward():
    model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024, bias=False))
    optimizer = lpcoll.horovod.DistributedOptimizer(torch.optim.SGD(model.parameters()))
    comm, seen = optimizer.communicator, []
    hidden = model[0](torch.full((1, 8), float(RANK)))

    def look(_):
        comm.barrier()  # returns after the calls before it
        seen.append(comm.stats().total_bytes_sent)

    model[0].weight.register_hook(look)
    model[1](hidden).sum().backward()
    optimizer.step()
    assert seen[0] >= model[1].weight.nbytes


def test_clipping_between_synchronize_and_step():
    results = []
    for wrap in (lpcoll.horovod.DistributedOptimizer, hvd.DistributedOptimizer):
        model = Branches()
        optimizer = distribute(wrap, model)
        hvd.broadcast_optimizer_state(optimizer, 0)
        model(0).backward()
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with optimizer.skip_synchronize():
            optimizer.step()
        results.append(train(model, optimizer))
    assert_like_horovod(*results)


def test_residuals_resume_on_their_own_rank_only():
    def start():
        model = Branches()
        options = {"codec": "int4", "error_feedback": True}
        return model, distribute(lpcoll.horovod.DistributedOptimizer, model, **options)

    def resumed(checkpoint):
        model, optimizer = start()
        state = torch.load(io.BytesIO(checkpoint), weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        return train(model, optimizer, range(2, 4))

    model, optimizer = start()
    train(model, optimizer, range(2))
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f := io.BytesIO()
    )
    uninterrupted = train(model, optimizer, range(2, 4))
    assert torch.equal(resumed(f.getvalue()), uninterrupted)

    first_ranks = hvd.broadcast_object(f.getvalue(), name="checkpoint")
    with pytest.warns(match="rank 0 of") if RANK else contextlib.nullcontext():
        weights = resumed(first_ranks)
    assert_same_on_all_ranks(weights)
    assert not torch.equal(weights, uninterrupted)


def test_a_stored_state_resumes_on_as_many_ranks_as_wrote_it():
    if SIZE == 2:
        optimizer = check_sample(horovod_job, "horovod", RANK)
    else:
        optimizer, _ = horovod_job(RANK)
        with pytest.warns(match="rank 0 of 2"):
            optimizer.load_state_dict(torch.load(STATES / "horovod-v1-rank0.pt")["state"])
    state = optimizer.state_dict()
    with pytest.raises(ValueError, match=r"version 2.*upgrade lpcoll"):
        optimizer.load_state_dict(state | {"lpcoll": state["lpcoll"] | {"version": 2}})


def test_pickled_functions_load():
    functions = torch.load(STATES / "horovod-functions.pt", weights_only=False)
    assert functions == [lpcoll.horovod.DistributedOptimizer, lpcoll.horovod.allreduce]
    assert private_paths(functions) == set()


def test_a_misspelt_keyword_names_what_was_called():
    with pytest.raises(TypeError, match=r"horovod\.DistributedOptimizer\(\) .*mean 'codec'"):
        distribute(lpcoll.horovod.DistributedOptimizer, Branches(), codex="int8")


def test_process_sets():
    members = hvd.add_process_set(range(1, SIZE))
    ours = trained(lpcoll.horovod.DistributedOptimizer, process_set=members)
    assert torch.equal(ours, trained(hvd.DistributedOptimizer, process_set=members))
    if members.included():
        total = lpcoll.horovod.allreduce(torch.ones(3), op=hvd.Sum, process_set=members)
        assert total.tolist() == [SIZE - 1] * 3
    else:
        with pytest.raises(ValueError, match="rank 0 is not in"):
            lpcoll.horovod.allreduce(torch.ones(3), process_set=members)


@pytest.mark.parametrize(
    "options",
    [{}, {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 4.0}, {"op": hvd.Max}],
    ids=str,
)
def test_allreduce_and_its_gradient_are_horovods(options):
    values = torch.arange(1.0 + RANK, 6 + RANK)
    x = values.clone().requires_grad_()
    y = lpcoll.horovod.allreduce(x, **options)
    y.backward(-values)
    assert torch.equal(x, values)
    assert_like_horovod(y, hvd.allreduce(values, name="y", **options))
    assert_like_horovod(x.grad, hvd.allreduce(-values, name="gradient", **options))


def test_allreduce_with_a_codec_and_of_integers():
    inputs = [torch.linspace(-1 - rank, 2, 500) for rank in range(SIZE)]
    mean = lpcoll.horovod.allreduce(inputs[RANK], codec="int4")
    assert torch.equal(mean, lpcoll.simulate(inputs, "int4", op="avg"))
    count = torch.tensor([6 * RANK])
    assert lpcoll.horovod.allreduce(count, name="count") == 3 * (SIZE - 1)


def test_ranks_that_train_different_parameters_are_told():
    model = Branches()
    model.sometimes.requires_grad_(RANK == 0)
    with pytest.raises(ValueError, match="sometimes.bias" if RANK else "same names"):
        distribute(lpcoll.horovod.DistributedOptimizer, model)


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match="Adasum"):
        trained(lpcoll.horovod.DistributedOptimizer, op=hvd.Adasum)
    with pytest.raises(ValueError, match="Adasum"):
        lpcoll.horovod.allreduce(torch.ones(3), op=hvd.Adasum)
    with pytest.raises(ValueError, match="groups"):
        trained(lpcoll.horovod.DistributedOptimizer, groups=-1)
    trained(lpcoll.horovod.DistributedOptimizer)
    with pytest.raises(RuntimeError, match=r"hvd.join\(\)"):
        hvd.join()
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    with pytest.raises(ValueError, match="elastic"):
        trained(lpcoll.horovod.DistributedOptimizer)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_auto_keeps_its_budget_and_resumes_from_every_ranks_state_or_the_first_ones(op):
    def start():
        named = [(name, nn.Parameter(torch.zeros(VALUES))) for name in "ab"]
        sgd = torch.optim.SGD([p for _, p in named], lr=0.5)
        return lpcoll.horovod.DistributedOptimizer(sgd, named, op=op, groups=2, codec="auto")

    def steps(optimizer, numbers):
        a, b = optimizer.param_groups[0]["params"]
        for step in numbers:
            optimizer.zero_grad()
            (a @ gradient(step, RANK) + b @ gradient(step, RANK, 1 / 16)).backward()
            optimizer.step()
        return b.grad / (SIZE if op == hvd.Sum else 1)

    optimizer, resumed, from_first = start(), start(), start()
    steps(optimizer, range(3))
    resumed.load_state_dict(optimizer.state_dict())
    if RANK == 0:
        from_first.load_state_dict(optimizer.state_dict())
    mean = steps(optimizer, range(3, 9))
    assert 0.007 < added_variance([gradient(8, r, 1 / 16) for r in range(SIZE)], mean) < 0.02
    assert optimizer.report()["a"].bits + 1 < optimizer.report()["b"].bits < 8
    assert 0.004 < optimizer.stats().added_variance < 0.02
    assert torch.equal(steps(resumed, range(3, 9)), mean)
    assert_same_on_all_ranks(steps(from_first, [3]))
    assert from_first.report()["a"].bits == 10


def test_allreduce_refuses_auto():
    with pytest.raises(ValueError, match="training adapters"):
        lpcoll.horovod.allreduce(torch.ones(3), codec="auto")

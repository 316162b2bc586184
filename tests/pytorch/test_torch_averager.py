"""The averager on a given communicator: its check, overlap, SparseLoCo and FSDP2."""

import io
import time
from functools import partial

import pytest
from averaged_weights import (
    OUTER,
    SIZES,
    TOPK,
    agreed,
    assert_all_have,
    bytes_sent,
    diloco,
    model,
    noise,
    outcome,
    train,
    update,
    values,
)
from harness import ROOT
from torch_ranks import dist, from_all_ranks, identical_on_all_ranks, on_ranks, run_forked, torch

import lpcoll
from lpcoll import Communicator
from lpcoll.torch import Averager


def restart_with_newcomers(store, rank, size, newcomers):
    weights = model(0 if rank not in newcomers else 5)
    founders = [each for each in range(size) if each not in newcomers]
    state = None
    if rank in founders:
        comm = Communicator.from_store(store, founders.index(rank), len(founders))
        averager = Averager(weights, outer_optimizer=OUTER, communicator=comm)
        train(weights, rank, 0)
        averager.average()
        state = averager.state_dict()
        del state["rounds"]  # as earlier releases stored it
    comm = Communicator.from_store(store, rank, size, generation=1)
    averager = Averager(weights, outer_optimizer=OUTER, communicator=comm)
    if state:
        averager.load_state_dict(state)
        for tensor, saved in zip(weights, state["weights"], strict=True):
            tensor.detach().copy_(saved)
    for turn in 1, 2:
        train(weights, rank, turn)
        averager.average()
    assert not dist.is_initialized()
    return outcome(weights, averager)


@pytest.mark.parametrize(("founders", "newcomers"), [([0, 1], [2]), ([2], [0, 1])])
def test_ranks_that_load_no_state_get_the_weights_and_the_momentum(founders, newcomers):
    outcomes = run_forked(restart_with_newcomers, 3, newcomers)
    assert_all_have(outcomes, diloco([founders, range(3), range(3)]))


def damage(store, rank, size):
    outcomes = []
    comm = Communicator.from_store(store, rank, size)
    for what in "weight", "momentum", "rate":
        weights = model()
        averager = Averager(weights, outer_optimizer=OUTER, communicator=comm)
        for turn in range(2):
            if rank == 0 and turn == 1:
                group = averager.outer_optimizer.param_groups[0]
                first = group["params"][0]
                if what == "weight":
                    first[3] += 1
                    weights[0].detach()[3] += 1
                elif what == "momentum":
                    averager.outer_optimizer.state[first]["momentum_buffer"][3] += 1
                else:
                    group["lr"] = 0.1
            train(weights, rank, turn)
            averager.average()
        outcomes.append(outcome(weights, averager))
    return outcomes


def test_the_rank_that_differs_is_repaired_even_if_it_is_the_first():
    for outcomes in zip(*run_forked(damage, 3), strict=True):
        assert_all_have(outcomes, diloco([range(3)] * 2))


def load_the_model_alone(store, rank, size, overlaps):
    """All ranks load the model after they have made their averager, and only rank 0 loads that."""
    comm, options = Communicator.from_store(store, rank, size), {"fragments": 1 + overlaps}
    trained, weights = model(), model(5)
    state = Averager(trained, communicator=comm, **options).state_dict()
    averager = Averager(weights, communicator=comm, **options)
    for tensor, saved in zip(weights, trained, strict=True):
        tensor.detach().copy_(saved)
    if rank == 0:
        averager.load_state_dict(state)
    train(weights, rank, 0)
    if overlaps:
        averager.start()
    averager.average()
    return outcome(weights, averager)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_loaded_model_is_not_taken_for_progress(overlaps):
    expected = noise(0) + (update(0, 0) + update(1, 0)) / 2
    assert_all_have(run_forked(load_the_model_alone, 2, overlaps), expected.numpy())


def first_weights(store, rank, size):
    comm = Communicator.from_store(store, rank, size)
    Averager(model(), communicator=comm)
    assert sum(bytes_sent(comm)) < 2000

    weights = model()
    if rank == 2:
        weights[1].detach().zero_()
    Averager(weights, communicator=comm).close()
    assert torch.equal(values(weights), noise(0))
    assert comm.allreduce(1) == size  # it is still the caller's
    return bytes_sent(comm)


def test_first_weights_go_only_to_the_ranks_that_lack_them():
    first, *others = run_forked(first_weights, 3)
    assert 2 * SIZES[1] < first[2] < 4 * SIZES[1] + 4000
    assert max(first[1], *others[0], *others[1]) < 4000


def round_at_random(store, rank, size):
    codec, weights = "int4:rounding=stochastic", noise(0)
    averager = Averager(
        [weights], codec, False, communicator=Communicator.from_store(store, rank, size)
    )
    plain, expected = Communicator.from_store(store, rank, size), noise(0)
    plain.broadcast(expected)
    for turn in range(3):
        weights += update(rank, turn)
        expected -= plain.allreduce(expected - weights, op="avg", codec=codec)
        averager.average()
        assert torch.equal(weights, expected)


def test_the_check_leaves_the_bits_of_stochastic_rounding_as_released():
    run_forked(round_at_random, 2)


def odd_state(store, rank, size):
    torch.manual_seed(rank)
    layer = torch.nn.Conv2d(9, 67, 3).to(torch.bfloat16, memory_format=torch.channels_last)

    def outer(tensors):
        return torch.optim.Adam([{"params": tensors, "on_step": print}], betas=(0.5, 0.75))

    comm = Communicator.from_store(store, rank, size)
    averager = Averager(layer.parameters(), outer_optimizer=outer, communicator=comm)
    sent = []
    for turn in range(4):
        if (rank, turn) == (1, 1):
            averager.outer_optimizer.state.clear()
        layer.weight.detach().add_(torch.randn_like(layer.weight))
        before = sum(bytes_sent(comm))
        averager.average()
        sent.append(sum(bytes_sent(comm)) - before)
    assert max(sent[2:]) < sent[0] + 200  # one repair was enough
    group = averager.outer_optimizer.param_groups[0]
    assert (group["betas"], group["on_step"]) == ((0.5, 0.75), print)
    assert averager.outer_optimizer.state[group["params"][0]]["step"] == 4
    return values(averager.state_dict()["weights"]).numpy().tobytes()


def test_adams_state_for_strided_bfloat16_weights_is_repaired_once():
    assert len(set(run_forked(odd_state, 2))) == 1


def mismatches(store, rank, size):
    comm = Communicator.from_store(store, rank, size)
    with pytest.raises(lpcoll.MismatchError, match="shapes"):
        Averager([torch.ones(2 + rank, 3 - rank)], communicator=comm)
    with pytest.raises(lpcoll.MismatchError, match="outer_optimizer="):
        Averager(model(), outer_optimizer=OUTER if rank else None, communicator=comm)
    averager = Averager(model(), communicator=comm, fragments=2)
    (averager.start if rank else int)()
    with pytest.raises(lpcoll.MismatchError, match=r"start\(\)"):
        averager.average()

    with pytest.raises(TypeError, match="timeout= is for making"):
        Averager(model(), communicator=comm, timeout=3)
    with pytest.raises(TypeError, match="pass it as communicator="):
        Averager(model(), process_group=comm)
    with pytest.raises(TypeError, match=r"must be an lpcoll\.Communicator"):
        Averager(model(), communicator="node1:29400")
    for fragments in 0, 4:
        with pytest.raises(ValueError, match="from 1 to the 3 tensors"):
            Averager(model(), communicator=comm, fragments=fragments)
    averager.start()
    with pytest.raises(ValueError, match=r"call finish\(\) before state_dict"):
        averager.state_dict()
    averager.close()
    assert averager.rounds == 1
    with pytest.raises(ValueError, match="closed"):
        averager.average()


def test_ranks_that_do_not_fit_and_bad_arguments():
    run_forked(mismatches, 2)


def streaming_diloco(sites, turns):
    """Each site's weights, if turn t trains, applies fragment t - 1, and sends fragment t."""
    shared = [tensor.detach() for tensor in model()]
    optimizer, models, sent = OUTER(shared), [model() for _ in range(sites)], {}
    for turn in range(turns):
        for site, weights in enumerate(models):
            train(weights, site, turn)
        for i, snapshots in sent.items():
            shared[i].grad = shared[i] - sum(snapshots) / sites
        optimizer.step()
        optimizer.zero_grad()
        for i, snapshots in sent.items():
            for weights, snapshot in zip(models, snapshots, strict=True):
                weights[i].detach().add_(shared[i] - snapshot)
        fragment = [[0], [1, 2]][turn % 2]
        sent = {i: [weights[i].detach().clone() for weights in models] for i in fragment}
    return [values(weights).numpy() for weights in models]


def overlap(store, rank, size):
    comm = Communicator.from_store(store, rank, size)
    results = []
    for slow in range(size):
        weights = model()
        averager = Averager(weights, outer_optimizer=OUTER, communicator=comm, fragments=2)
        for turn in range(5):
            train(weights, rank, turn)
            time.sleep(0.01 * (rank == slow))
            if rank == slow and turn == 0:
                store.get(f"{slow} is awaited")  # so start() cannot have waited for this rank
            averager.start()
            store.set(f"{slow} is awaited", b"")
        results.append(values(weights).numpy())
        averager.finish()
    return results


def test_overlap_is_streaming_diloco_whichever_rank_is_slow():
    for (one, other), expected in zip(run_forked(overlap, 2), streaming_diloco(2, 5), strict=True):
        assert one.tobytes() == other.tobytes()
        torch.testing.assert_close(one, expected)


def schedule_in_place(store, rank, size):
    """Rank 1 begins at a wrong rate, which is repaired."""
    weights, outer = model(), partial(torch.optim.SGD, lr=torch.tensor(1.0))
    comm = Communicator.from_store(store, rank, size)
    averager = Averager(weights, outer_optimizer=outer, communicator=comm)
    averager.outer_optimizer.param_groups[0]["lr"].add_(rank)
    averager.average()
    assert averager.outer_optimizer.param_groups[0]["lr"] == 1
    for turn in range(2):
        train(weights, rank, turn)
        averager.start()
        averager.outer_optimizer.param_groups[0]["lr"].mul_(0.5)  # as PyTorch's schedulers do
        averager.finish()
    return outcome(weights, averager)


def test_a_rate_that_is_a_tensor_counts_as_it_was_at_the_start():
    steps = (0.5**turn * update(site, turn) / 2 for site in range(2) for turn in range(2))
    assert_all_have(run_forked(schedule_in_place, 2), (noise(0) + sum(steps)).numpy())


def overlap_with_a_repair(store, rank, size):
    weights = model()
    averager = Averager(
        weights, communicator=Communicator.from_store(store, rank, size), fragments=3
    )
    if rank == 1:  # rank 0 is then at another fragment, with other weights
        state = averager.state_dict()
        state["rounds"]["count"], state["weights"] = 7, [w + 1 for w in state["weights"]]
        averager.load_state_dict(state)
        for tensor in weights:
            tensor.detach().add_(1)
    for turn in range(4):
        train(weights, rank, turn)
        averager.start()
    train(weights, rank, 4)
    averager.average()
    assert averager.rounds == 12
    return outcome(weights, averager)


def test_no_local_update_is_lost():
    total = sum(update(site, turn) for site in range(2) for turn in range(5))
    assert_all_have(run_forked(overlap_with_a_repair, 2), (noise(0) + 1 + total / 2).numpy())


def resume(store, rank, size):
    comm = Communicator.from_store(store, rank, size)

    def run(weights, turns, state=None):
        averager = Averager(weights, TOPK, outer_optimizer=OUTER, communicator=comm, fragments=2)
        if state:
            averager.load_state_dict(state["averager"])
            for tensor, saved in zip(weights, state["model"], strict=True):
                tensor.detach().copy_(saved)
        file = io.BytesIO()
        for turn in turns:
            averager.start()
            train(weights, rank, turn)
            averager.finish()
            if turn == 2:
                torch.save({"model": weights, "averager": averager.state_dict()}, file)
        return file.getvalue(), values(weights).numpy().tobytes(), agreed(averager)

    saved, *uninterrupted = run(model(), range(6))
    _, *resumed = run(model(3), range(3, 6), torch.load(io.BytesIO(saved), weights_only=True))
    assert resumed == uninterrupted


def test_overlap_with_topk_resumes_bit_for_bit():
    run_forked(resume, 2)


def stored_state(store, rank, size):
    state = torch.load(ROOT / "tests/data/states/averager-rounds-v1.pt", weights_only=True)
    weights = [torch.zeros(2), torch.zeros(3)]
    outer = partial(torch.optim.SGD, lr=0.5, momentum=0.5)
    comm = Communicator.from_store(store, rank, size)
    averager = Averager(weights, outer_optimizer=outer, communicator=comm, fragments=2)
    averager.load_state_dict(state)
    assert averager.state_dict()["rounds"] == state["rounds"] == {"version": 1, "count": 3}
    weights[0].copy_(state["weights"][0])
    averager.start()
    averager.finish()
    assert weights[0].tolist() == [1.5, 1.5]  # the smaller fragment's turn, and its momentum
    with pytest.raises(ValueError, match="format version 2"):
        averager.load_state_dict(state | {"rounds": {"version": 2}})


def test_a_stored_count_of_rounds_resumes():
    run_forked(stored_state, 1)


def sparseloco(store, rank, size):
    weights, buffer = model(), torch.zeros(3)
    comm, outer = Communicator.from_store(store, rank, size), partial(torch.optim.SGD, lr=0.5)
    averager = Averager([*weights, buffer], TOPK, outer_optimizer=outer, communicator=comm)
    for turn in range(3):
        train(weights, rank, turn)
        buffer += rank
        averager.average()
    assert buffer.tolist() == [1.5] * 3
    assert averager.stats().bits_per_value < 0.3
    return outcome(weights, averager)


def test_topk_is_sparseloco():
    expected, errors = noise(0), [torch.zeros(sum(SIZES)) for _ in range(2)]
    for turn in range(3):
        step = 0
        for site, error in enumerate(errors):
            error.mul_(0.95).add_(expected - (expected + update(site, turn)))
            sent = values(lpcoll.quantize(part, TOPK) for part in error.split(SIZES))
            error -= sent
            step += sent / 2
        expected = expected - 0.5 * step
    assert_all_have(run_forked(sparseloco, 2), expected.numpy())


@on_ranks(4)
def test_each_shard_of_fsdp2_averages_with_the_same_shard_of_other_sites():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "shard"))
    torch.manual_seed(mesh["site"].get_local_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(128, 129), torch.nn.Linear(129, 1))
    fully_shard(layers, mesh=mesh["shard"])  # the last layer leaves one shard empty

    def whole():
        return values(p.full_tensor() for p in layers.parameters())

    with pytest.raises(lpcoll.MismatchError, match="shards"):
        Averager(layers.parameters(), process_group=dist.group.WORLD)
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    alone = Communicator.from_store(store, rank, 4).split([0, 1, 0, 2][rank])
    with pytest.raises(lpcoll.MismatchError, match="different sites"):
        Averager(layers.parameters(), communicator=alone)

    first = from_all_ranks(whole())[0]
    averager = Averager(layers.parameters(), process_group=mesh.get_group("site"), fragments=2)
    assert torch.equal(whole(), first)
    optimizer, total = torch.optim.SGD(layers.parameters(), lr=0.1), 0
    for _ in range(3):
        averager.start()
        before = whole()
        layers(torch.randn(4, 128)).square().mean().backward()
        optimizer.step()
        total += whole() - before
    averager.average()
    assert total.norm() > 0.1
    torch.testing.assert_close(whole(), first + sum(from_all_ranks(total)) / 4)
    assert identical_on_all_ranks([whole()])

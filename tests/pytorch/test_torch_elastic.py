"""The elastic averager, with ranks that die, stop, come late, leave and join."""

import dataclasses
import os
import signal
import time

import pytest
from averaged_weights import (
    OUTER,
    TOPK,
    agreed,
    assert_all_have,
    diloco,
    model,
    noise,
    outcome,
    train,
    update,
    values,
)
from torch_ranks import dist, run_forked, torch

import lpcoll
from lpcoll import Communicator
from lpcoll.torch import Averager
from lpcoll.torch._averager import transfer


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def elastic(weights, comm, codec="exact", **options):
    options = {"outer_optimizer": OUTER, **options}
    return Averager(weights, codec, communicator=comm, elastic=True, **options)


def found(store, rank, size, weights, codec="exact", timeout=30, **options):
    comm = Communicator.from_store(store, rank, size, timeout=timeout)
    store.set(f"address of {rank}", comm.address)
    return elastic(weights, comm, codec, **options)


def join(store, member=0):
    return Communicator.join(store.get(f"address of {member}").decode(), timeout=30)


def lose_one(store, rank, size, victim, where, codec):
    weights = model()
    averager = found(store, rank, size, weights, codec)
    for turn in range(3):
        train(weights, rank, turn)
        if turn == 1 and rank == victim and where == "training":
            die()
        if turn == 1 and rank == victim and where == "allreduce":
            averager._job.steps.run = die
        averager.average()
    assert (averager.rounds, averager.communicator.size) == (3, size - 1)
    return outcome(weights, averager)


def test_the_survivors_go_on_without_rank_0():
    outcomes = run_forked(lose_one, 3, 0, "training", "exact", killed=[0])
    assert_all_have(outcomes[1:], diloco([range(3), [1, 2], [1, 2]]))


@pytest.mark.torch_slow
def test_a_failed_allreduce_costs_neither_progress_nor_residuals():
    between, within = (
        run_forked(lose_one, 3, 2, where, TOPK, killed=[2]) for where in ("training", "allreduce")
    )
    assert_all_have([*between[:2], *within[:2]], between[0][0])


def diverge(store, rank, size):
    weights = model()
    averager = found(store, rank, size, weights)
    train(weights, rank, 0)
    if rank == 0:
        weights[1].detach()[9] = float("nan")
        with pytest.raises(lpcoll.Error, match="parameter 1 holds NaN"):
            averager.average()
        assert torch.equal(values(averager.state_dict()["weights"]), noise(0))
        return None
    averager.average()
    return outcome(weights, averager)


@pytest.mark.torch_slow
def test_a_rank_that_has_diverged_leaves_and_harms_no_other():
    assert_all_have(run_forked(diverge, 3)[1:], diloco([[1, 2]]))


def end_unevenly(store, rank, size):
    """Rank 0 leaves round 1, and rank 1 learns of rank 2's death within its last call."""
    weights = model()
    averager = found(store, rank, size, weights)
    barrier = Communicator.barrier

    def fail(comm):
        Communicator.barrier = barrier
        comm.barrier()
        store.get("rank 0 is training")
        raise die() if rank == 2 else comm._handle.wait_for_failure(30)

    for turn in range(3):
        train(weights, rank, turn)
        if turn == 1 and rank:
            Communicator.barrier = fail
        averager.average()
        if turn == 1:
            store.set(f"rank {rank} is training", b"")
            store.get("rank 1 is training")  # so its recovery cannot wait for the next round
    return outcome(weights, averager)


def test_a_round_that_one_rank_has_ended_counts_for_all():
    outcomes = run_forked(end_unevenly, 3, killed=[2])
    assert_all_have(outcomes[:2], diloco([range(3), range(3), [0, 1]]))


def reduce_unevenly(store, rank, size):
    """Rank 0 counts a finished all-reduce that rank 1 does not, as rank 2 dies at its end."""
    weights = model()
    averager = found(store, rank, size, weights)
    steps, comm = averager._job.steps, averager.communicator

    def run(*arguments):
        del steps.run
        steps.run(*arguments)
        store.barrier("reduced", rank, size)
        if rank:
            raise die() if rank == 2 else comm._handle.wait_for_failure(30)
        stats = comm.stats()
        comm.stats = lambda: dataclasses.replace(stats, calls=stats.calls + 1)

    steps.run = run
    train(weights, rank, 0)
    averager.average()
    return outcome(weights, averager)


@pytest.mark.torch_slow
def test_a_round_whose_result_one_rank_lacks_is_repeated_by_all():
    assert_all_have(run_forked(reduce_unevenly, 3, killed=[2])[:2], diloco([[0, 1]]))


def lose_another_in_recovery(store, rank, size):
    weights = model()
    averager = found(store, rank, size, weights)
    shrink = Communicator.shrink
    if rank == 1:
        Communicator.shrink = lambda comm: die(shrink(comm))
    store.barrier("ready", rank, size)
    if rank == 3:
        die()
    train(weights, rank, 0)
    if rank == 1:
        time.sleep(30)
    averager.average()
    return outcome(weights, averager)


@pytest.mark.torch_slow
def test_a_loss_during_recovery():
    outcomes = run_forked(lose_another_in_recovery, 4, killed=[1, 3])
    assert_all_have([outcomes[0], outcomes[2]], diloco([[0, 2]]))


def close_in_recovery(store, rank, size):
    weights = model()
    averager = found(store, rank, size, weights)
    shrink = Communicator.shrink

    def announced_shrink(comm):
        store.set("shrinking", b"")
        time.sleep(0.2)
        survivors = shrink(comm)
        store.set("shrunk", b"")
        return survivors

    if rank == 0:
        Communicator.shrink = announced_shrink
    store.barrier("ready", rank, size)
    if rank == 3:
        die()
    if rank == 0:
        store.get("shrinking")
        averager.close()
        assert store.check(["shrunk"])
        return None
    train(weights, rank, 0)
    averager.average()
    return outcome(weights, averager)


@pytest.mark.torch_slow
def test_closing_lets_a_recovery_end_first():
    assert_all_have(run_forked(close_in_recovery, 4, killed=[3])[1:3], diloco([[1, 2]]))


def come_late(store, rank, size, stops):
    weights = model()
    averager = found(store, rank, size, weights, timeout=1)
    train(weights, rank, 0)
    if rank == 0:
        store.set("pid", str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP) if stops else store.get("done")
        before = values(weights)
        with pytest.raises(lpcoll.Error, match=r"(?s)no longer takes part.*Communicator\.join"):
            averager.average()
        assert torch.equal(values(weights), before)
        store.set("told", b"")
        return None
    averager.average()
    store.set("done", b"")
    if rank == 1:
        os.kill(int(store.get("pid")), signal.SIGCONT)
    store.get("told")
    return outcome(weights, averager)


@pytest.mark.torch_slow
@pytest.mark.parametrize("stops", [False, True])
def test_a_rank_that_misses_the_deadline_is_left_out_and_told(stops):
    assert_all_have(run_forked(come_late, 3, stops)[1:], diloco([[1, 2]]))


def come_early(store, rank, size):
    weights = model()
    averager = found(store, rank, size, weights, timeout=1)
    first = averager.communicator
    train(weights, rank, 0)
    while rank and averager.communicator is first:  # until rank 0 has timed out
        time.sleep(0.01)
    time.sleep(0.2 * bool(rank))
    averager.average()
    return outcome(weights, averager)


@pytest.mark.torch_slow
def test_one_early_rank_leaves_nobody_out():
    assert_all_have(run_forked(come_early, 3), diloco([range(3)]))


def lose_most(store, rank, size):
    weights = model()
    averager = found(store, rank, size, weights, TOPK)
    train(weights, rank, 0)
    averager.average()
    if rank:
        Communicator.shrink = die
    store.barrier("ready", rank, size)
    if rank:
        die()
    train(weights, rank, 1)
    before, state = values(weights), averager.state_dict()
    for _ in range(2):
        with pytest.raises(lpcoll.Error, match="no longer takes part"):
            averager.average()
    assert torch.equal(values(weights), before)
    residuals = [each["residuals"]["values"] for each in (state, averager.state_dict())]
    torch.testing.assert_close(*residuals, rtol=0, atol=0)


@pytest.mark.torch_slow
def test_a_minority_raises_and_keeps_what_it_has():
    run_forked(lose_most, 3, killed=[1, 2])


def admit(store, rank, size, codec):
    """Rank 2 joins at rank 1's address."""
    weights = model(rank)
    if rank == 2:
        store.get("trained")
        averager = elastic(weights, join(store, 1), codec)
    else:
        averager = found(store, rank, 2, weights, codec)
        while averager.communicator.size == 2:
            train(weights, rank, averager.rounds)
            averager.average()
            store.set("trained", b"")
    joined = averager.rounds
    for turn in range(joined, joined + 3):
        train(weights, rank, turn)
        averager.average()
    return joined, outcome(weights, averager)


@pytest.mark.parametrize("codec", ["exact", "auto"])
def test_a_newcomer_gets_the_weights_and_the_momentum_and_does_not_dilute_a_round(codec):
    (joined, *_), outcomes = zip(*run_forked(admit, 3, codec), strict=True)
    expected = diloco([[0, 1]] * joined + [range(3)] * 3)
    assert_all_have(outcomes, expected if codec == "exact" else outcomes[0][0])
    assert abs(outcomes[0][0] - expected).max() < 0.1 * abs(expected - noise(0).numpy()).max()


def until(store, keys, averager, weights, rank):
    """Train until all keys are set. Rank 0 tells the others the last round."""
    while not store.check(["last"]) or averager.rounds < int(store.get("last")):
        if rank == 0 and store.check(keys) and not store.check(["last"]):
            store.set("last", str(averager.rounds + 2))
        train(weights, rank, averager.rounds)
        averager.average()
        time.sleep(0.05)  # over very many rounds, the reference would round differently


def meet_bad_newcomers(store, rank, size):
    weights = model()
    if rank < 2:
        averager = found(store, rank, 2, weights)
        until(store, ["refused", "dying"], averager, weights, rank)
        assert averager.communicator.size == 2
        return averager.rounds, outcome(weights, averager)
    for setting, arguments in {
        "shapes": {"weights": weights[:2]},
        "codec=": {"weights": weights, "codec": "int8"},
        "fragments=": {"weights": weights, "fragments": 2},
        "outer_optimizer=": {"weights": weights, "outer_optimizer": torch.optim.Adam},
    }.items():
        with pytest.raises(lpcoll.MismatchError, match=setting):
            elastic(comm=join(store), **arguments)
    with pytest.raises(lpcoll.MismatchError, match="elastic="):
        Averager(weights, outer_optimizer=OUTER, communicator=(kept := join(store)))
    with pytest.raises(ValueError, match="closed"):
        kept.barrier()
    with pytest.raises(lpcoll.MismatchError), join(store) as comm:
        comm.barrier()
    store.set("refused", b"")
    transfer._receive = lambda *_: die(store.set("dying", b""))
    return elastic(model(1), join(store))


@pytest.mark.torch_slow
def test_newcomers_that_do_not_fit_or_die_in_the_transfer_change_nothing():
    (rounds, _), outcomes = zip(*run_forked(meet_bad_newcomers, 3, killed=[2])[:2], strict=True)
    assert_all_have(outcomes, diloco([[0, 1]] * rounds))


def lose_the_source(store, rank, size):
    weights = model(rank)
    if rank == 3:
        store.get("trained")
        averager = elastic(weights, join(store, 1))
    else:
        averager = found(store, rank, 3, weights)
        if rank == 0:
            Communicator.send = die
        while averager.communicator.rank == rank:
            train(weights, rank, averager.rounds)
            averager.average()
            store.set("trained", b"")
    return averager.rounds, outcome(weights, averager)


@pytest.mark.torch_slow
def test_another_member_serves_a_newcomer_whose_source_dies():
    (rounds, *_), outcomes = zip(*run_forked(lose_the_source, 4, killed=[0])[1:], strict=True)
    assert_all_have(outcomes, diloco([range(3)] * (rounds - 1) + [[1, 2]]))


def overlap_and_change(store, rank, size):
    """Site 2 leaves and site 3 joins, while rounds travel and the outer rate changes."""
    weights, options = model(rank), {"codec": TOPK, "fragments": 2}
    if rank == 3:
        store.get("left")
        averager = elastic(weights, join(store), **options)
        store.set("last", str(averager.rounds + 5))
    else:
        averager = found(store, rank, 3, weights, **options)
    shares, share = [], transfer.share
    transfer.share = lambda *arguments: shares.append(1) or share(*arguments)
    states = {}
    while not store.check(["last"]) or averager.rounds < int(store.get("last")):
        averager.outer_optimizer.param_groups[0]["lr"] = 0.5 / (1 + averager.rounds)
        averager.start()
        averager.outer_optimizer.param_groups[0]["lr"] = 99  # not this round's
        train(weights, rank, averager.rounds)
        if rank == 2 and averager.rounds == 2:
            averager.close()
            store.set("left", b"")
            break
        averager.finish()
        states[averager.rounds] = agreed(averager)
    assert len(shares) == (rank < 2)  # for the newcomer, and never for a repair
    return states


def test_overlap_with_topk_while_sites_leave_and_join():
    first, *others = run_forked(overlap_and_change, 4)
    assert [len(states) for states in others] == [len(first), 2, 5]
    assert all(states.items() <= first.items() for states in others)


def sharded_sites(store, rank, size):
    """Sites of two shards. The shards of site 2 join a round apart, and then one fails."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    site, shard = divmod(rank, 2)
    file = dist.FileStore(str(store.path / f"site{site}"), 2)
    dist.init_process_group("gloo", store=file, rank=shard, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    weights = [distribute_tensor(noise(site), mesh, [Shard(0)])]

    def train_a_round():
        weights[0] += distribute_tensor(update(site, averager.rounds), mesh, [Shard(0)])
        averager.average()

    if site < 2:
        comm = Communicator.from_store(store, site, 2, generation=shard, timeout=30)
        store.set(f"address of {rank}", comm.address)
        averager = elastic(weights, comm)
        while not store.check(["last"]) or averager.rounds < int(store.get("last")):
            train_a_round()
            if rank == 0 and averager.communicator.size == 3 and not store.check(["first is in"]):
                store.set("first is in", b"")
                store.get("second is joining")
                time.sleep(0.5)
            dist.barrier()
        return averager.rounds, outcome([weights[0].full_tensor()], averager)
    if shard == 1:
        store.get("first is in")
        store.set("second is joining", b"")
    averager = elastic(weights, join(store, shard))
    store.set("last", str(averager.rounds + 3))
    train_a_round()
    if shard == 1:
        averager.communicator.abort()
    with pytest.raises(lpcoll.Error, match="another shard" if shard == 0 else None):
        train_a_round()
    return None


@pytest.mark.torch_slow
def test_the_shards_of_a_site_join_and_stop_together():
    results = run_forked(sharded_sites, 6, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=60)
    (rounds, *_), outcomes = zip(*results[:4], strict=True)
    before = [[0, 1]] * (rounds - 3) + [range(3)]
    half = (len(noise(0)) + 1) // 2
    expected = diloco([*before, [0, 1], [0, 1]])
    expected[:half] = diloco([*before, range(3), [0, 1]])[:half]  # that shard had sent its part
    assert_all_have(outcomes[0::2], expected)
    assert_all_have(outcomes[1::2], expected)

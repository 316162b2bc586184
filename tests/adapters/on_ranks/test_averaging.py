import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from stored_states import averager_job, check_sample
from synthetic_gradients import added_variance

import lpcoll
from lpcoll.torch import Averager, EmulatedRanks

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
DILOCO = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def noise(seed):
    return torch.randn(8192, generator=torch.Generator().manual_seed(seed))


def update(turn, rank):
    """A round of local training, which moves the weights by 1%."""
    return 0.01 * noise(1000 + SIZE * turn + rank)


def mean_update(turn):
    return sum(update(turn, rank) for rank in range(SIZE)) / SIZE


def train(weights, averager, turns):
    for turn in turns:
        weights.detach().add_(update(turn, RANK))
        averager.average()
    assert all(torch.equal(weights, theirs) for theirs in WORLD.allgather(weights))
    return weights.detach()


def trained(rounds, **options):
    weights = torch.nn.Parameter(noise(RANK))
    return train(weights, Averager([weights], **options), range(rounds))


def test_exact_is_the_mean_from_the_first_ranks_weights():
    torch.testing.assert_close(trained(3), noise(0) + sum(map(mean_update, range(3))))


def test_auto_keeps_the_budget_of_the_differences_and_resumes():
    def start():
        weights = torch.nn.Parameter(noise(0))
        return weights, Averager([("weights", weights)], "auto", error_feedback=False)

    (weights, averager), (copy, resumed) = start(), start()
    copy.detach().copy_(train(weights, averager, range(3)))
    resumed.load_state_dict(averager.state_dict())
    before = train(weights, averager, range(3, 8)).clone()
    updates = [update(8, rank) for rank in range(SIZE)]
    added = added_variance(updates, train(weights, averager, [8]) - before)
    assert 0.008 < added < 0.02
    assert 0.004 < averager.stats().added_variance == averager.report()[0].added_variance < 0.02
    assert averager.report()["weights"].bits < 5
    assert torch.equal(train(copy, resumed, range(3, 9)), weights)


def test_differences_keep_the_updates_that_quantized_weights_lose():
    def error(weights):
        return (weights - noise(0) - mean_update(0)).norm() / mean_update(0).norm()

    assert 0 < error(trained(1, codec="int8")) < 0.02
    assert error(lpcoll.allreduce(noise(0) + update(0, RANK), op="avg", codec="int8")) > 0.5


def test_feedback_keeps_errors_from_adding_up():
    exact = trained(25)
    fed_back, plain = (trained(25, codec="int4", error_feedback=f) for f in (True, False))
    assert (fed_back - exact).norm() < (plain - exact).norm() / 3


def test_the_outer_optimizer_steps_on_the_mean_difference():
    reference = noise(0)
    optimizer = DILOCO([reference])
    for turn in range(3):
        reference.grad = -mean_update(turn)
        optimizer.step()
    torch.testing.assert_close(trained(3, outer_optimizer=DILOCO), reference)


def test_updates_too_small_for_bfloat16_add_up():
    weights = torch.ones(4, dtype=torch.bfloat16)
    averager = Averager([weights], outer_optimizer=partial(torch.optim.SGD, lr=1 / 16))
    for _ in range(16):
        weights += 2**-7
        averager.average()
    assert weights.tolist() == [1 + 2**-7] * 4


def test_resuming_is_bit_for_bit():
    options = {"codec": "adaptive:bits=2", "outer_optimizer": DILOCO}
    weights = noise(0)
    averager = Averager([weights], **options)
    train(weights, averager, range(2))
    weights += update(9, RANK)  # in the middle of a round
    torch.save((weights, averager.state_dict()), file := io.BytesIO())
    uninterrupted = train(weights, averager, range(2, 4))

    saved, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    weights = torch.zeros_like(saved)
    averager = Averager([weights], **options)
    weights.copy_(saved)
    averager.load_state_dict(state)
    assert torch.equal(train(weights, averager, range(2, 4)), uninterrupted)

    with pytest.raises(ValueError, match="format version 2"):
        averager.load_state_dict(state | {"version": 2})
    with pytest.raises(ValueError, match="another model's"):
        Averager([torch.ones(3)]).load_state_dict(state)


def test_a_stored_state_resumes():
    check_sample(averager_job, "averager", RANK)


def test_an_mpi_communicator_chooses_the_ranks():
    weights = noise(RANK)
    Averager([weights], mpi_comm=MPI.COMM_SELF).average()
    assert torch.equal(weights, noise(RANK))


def test_a_failed_round_leaves_the_weights():
    weights = noise(0)
    averager = Averager([weights], codec=f"int{4 + RANK}")
    weights += update(0, RANK)
    with pytest.raises(lpcoll.MismatchError):
        averager.average()
    assert torch.equal(weights, noise(0) + update(0, RANK))


def test_bad_arguments():
    with pytest.raises(TypeError, match="parameters"):
        Averager(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="empty"):
        Averager(iter([]))
    with pytest.raises(TypeError, match="partial"):
        Averager([noise(0)], outer_optimizer=DILOCO([noise(0)]))


@pytest.mark.parametrize("codec", ["adaptive:bits=3", "int4:rounding=stochastic"])
def test_emulated_ranks_get_the_bits_of_real_ones(codec):
    weights = noise(0).requires_grad_()
    emulated = EmulatedRanks([weights], SIZE, codec, error_feedback=True)
    comm, feedback = lpcoll.Communicator(), lpcoll.ErrorFeedback()
    for turn in range(3):
        weights.grad = None
        emulated.backward(lambda rank, turn=turn: weights @ update(turn, rank))
        real = comm.allreduce(update(turn, RANK), op="avg", codec=codec, feedback=feedback)
        assert torch.equal(weights.grad, real)


def test_process_groups(tmp_path):
    store = f"file://{WORLD.bcast(tmp_path)}/store"
    dist.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
    alone, _ = dist.new_subgroups(1)
    weights = noise(RANK)
    Averager([weights], process_group=alone).average()
    assert torch.equal(weights, noise(RANK))
    assert torch.equal(trained(2, process_group=dist.group.WORLD), trained(2))
    dist.destroy_process_group()


def test_the_outer_optimizer_leaves_buffers_to_the_mean():
    layer = torch.nn.BatchNorm1d(4)
    outer = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
    averager = lpcoll.torch.Averager([layer.weight, layer.running_var], outer_optimizer=outer)
    layer.running_var.fill_(0.125)
    layer.weight.detach().fill_(0.125)
    averager.average()
    assert (layer.running_var == 0.125).all()
    assert torch.allclose(layer.weight, torch.tensor(1 - 0.875 * 0.7 * 1.9))

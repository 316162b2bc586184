"""Training by known updates for the averager's tests, and the results that it must have."""

import hashlib
from functools import partial

from torch_ranks import torch

SIZES = 8192, 5000, 7
OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
TOPK = "topk:density=0.0156:bits=2:decay=0.95"


def noise(seed):
    return torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(seed))


def model(seed=0):
    return [torch.nn.Parameter(part.clone()) for part in noise(seed).split(SIZES)]


def values(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def update(site, turn):
    return 0.01 * noise(1000 + 100 * turn + site)


def train(weights, site, turn):
    for tensor, part in zip(weights, update(site, turn).split(SIZES), strict=True):
        tensor.detach().add_(part)


def diloco(sites_by_round):
    """The weights after rounds in which these sites trained."""
    weights = noise(0)
    optimizer = OUTER([weights])
    for turn, sites in enumerate(sites_by_round):
        weights.grad = -sum(update(site, turn) for site in sites) / len(sites)
        optimizer.step()
    return weights.detach().numpy()


def agreed(averager):
    """A hash of the agreed weights and the outer momentum, which owes nothing to lpcoll's own."""
    state = averager.state_dict()
    outer = state["outer_optimizer"]["state"] if state["outer_optimizer"] else {}
    tensors = [*state["weights"], *(outer[key]["momentum_buffer"] for key in sorted(outer))]
    return hashlib.sha256(values(tensors).numpy().tobytes()).hexdigest()


def outcome(weights, averager):
    return values(weights).numpy(), agreed(averager)


def assert_all_have(outcomes, expected):
    for weights, state in outcomes:
        assert (weights.tobytes(), state) == (outcomes[0][0].tobytes(), outcomes[0][1])
    torch.testing.assert_close(outcomes[0][0], expected)


def bytes_sent(comm):
    return [peer.bytes_sent for peer in comm.peer_stats()]

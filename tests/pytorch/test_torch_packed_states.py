"""States from when the parameters of a unit that shared a codec had one residual."""

import pytest
from packed_states import SAMPLE, models, paid_out
from torch_ranks import dist, on_ranks, torch


@pytest.mark.torch_slow
@pytest.mark.parametrize("local_groups", [False, True])
@on_ranks(4)
def test_their_residuals_reach_the_gradients_as_they_did_then(local_groups):
    samples = torch.load(SAMPLE, weights_only=True)
    for name, build in models(local_groups):
        stored = samples[name][dist.get_rank()]
        residuals = {key: torch.tensor(x) for key, x in stored["state"]["residuals"].items()}
        paid, state = paid_out(build, stored["state"] | {"residuals": residuals})
        assert any(stored["paid"]) or dist.get_rank() == 3  # whose shards may be padding
        assert paid == pytest.approx(stored["paid"], abs=1e-7), name
        assert not state["residuals"], name

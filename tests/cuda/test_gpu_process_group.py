"""What a step costs through the process group. It is counted while the GPU stands still, so any
wait for the GPU would hang. Gloo plays NCCL.
"""

import contextlib
from typing import NamedTuple

import pytest
from posing import PosingScaler, hook_on, note_the_devices_of_futures, pose_fsdp
from torch_models import loss, mlp, sharded, train
from torch_ranks import on_ranks, record_group_calls, torch, treat_gloo_as_nccl

from lpcoll.torch import HookState, compress
from lpcoll.torch._hooks import buckets

DDP = torch.nn.parallel.DistributedDataParallel
OPTIONS = {
    "overrides": {"1.*": "int4", "2.*": "adaptive:bits=6"},
    "exact_below": 100,
    "timeout": 30,
}
ALLTOALL, ALLGATHER = "alltoall_base", "_allgather_base"


class Cost(NamedTuple):
    launches: int
    collectives: list[str]
    torch_kernels: int


class Meter(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the `Cost` of each context from `measure`."""

    def __init__(self, standin):
        super().__init__()
        self.standin, self.costs, self.kernels = standin, [], 0
        self.calls = treat_gloo_as_nccl(), record_group_calls()
        standin.switches.eager = True  # until the step that counts, for Gloo to get real bytes

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        is_free = any(word in function.name() for word in ("empty", "promote_types", "c10d::"))
        self.kernels += not (is_free or function.is_view)
        return function(*arguments, **keywords or {})

    @contextlib.contextmanager
    def measure(self):
        before, self.kernels = self.standin.counters(), 0
        for calls in self.calls:
            calls.clear()
        with self:
            yield
        collectives = [name for calls in self.calls for name, _ in calls]
        launches = self.standin.counters(before).on_callers_streams  # copies would count too
        self.costs.append(Cost(launches, collectives, self.kernels))

    def stalled_step(self, model, scaler):
        """Return the costs of the second of two steps that the GPU does not even begin."""
        standin, before = self.standin, self.standin.counters()
        standin.switches.eager = False
        standin.host_reads.clear()
        with standin.stalled():
            for step in range(2):
                self.costs.clear()
                scaler.scale(loss(model, step)).backward()
        counted = standin.counters(before)
        assert (counted.synchronizations, counted.pending, standin.host_reads) == (0, 0, [])
        return self.costs


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
@on_ranks(None)
def test_a_bucket_costs_three_launches_and_two_collectives(standin, hosts):
    buckets._BATCH_VALUES = buckets._FIRST_BATCH_VALUES = 40_000
    meter, scaler = Meter(standin), torch.amp.GradScaler("cpu", growth_interval=1)
    note_the_devices_of_futures()
    model = DDP(mlp(layers=40), bucket_cap_mb=0.4)
    state = HookState(model, "int8", True, grad_scaler=PosingScaler(standin, scaler), **OPTIONS)
    model.register_comm_hook(state, hook_on(standin, meter.measure))
    train(model, range(2), scaler)
    assert state.state_dict()["residuals"]
    assert standin.host_reads  # so they can be seen

    costs = meter.stalled_step(model, scaler)
    assert len(costs) == 4  # buckets, of 20 parameters or so and up to three calls each
    for cost in costs:
        assert cost.launches == 3
        if hosts == "ab":
            assert cost.collectives == [ALLTOALL, ALLGATHER]
        else:  # and a pair within the host for each call
            calls = cost.collectives.count("_reduce_scatter_base")
            assert cost.collectives[calls:] == [ALLTOALL, ALLGATHER, *[ALLGATHER] * calls]
    # torch packs and unpacks for each of those pairs. Error feedback has work at a step's ends.
    rest = [c.torch_kernels - 2 * c.collectives.count("_reduce_scatter_base") for c in costs]
    assert rest[1:-1] == [0, 0]
    assert rest[0] + rest[-1] <= 15


@pytest.mark.parametrize("replicas", [1, 2], ids=["fsdp", "hsdp"])
@on_ranks(4, hosts="abcd")
def test_a_unit_costs_no_more_whatever_its_parameters(standin, replicas):
    meter, scaler = Meter(standin), torch.amp.GradScaler("cpu", growth_interval=1)
    pose_fsdp(standin, meter.measure)
    units = [mlp(layers=count) for count in (2, 12, 2)]
    model = sharded(replicas, torch.nn.Sequential(*units), reshard_after_forward=False)
    options = OPTIONS | {"overrides": {"*.1.weight": "int4"}}
    posing = PosingScaler(standin, scaler)
    compress(model, "int8", True, weight_codec="int8", grad_scaler=posing, **options)
    train(model, range(2), scaler)

    costs = meter.stalled_step(model, scaler)
    gathers, reductions = costs[:3], costs[3:]
    # torch only looks for an overflow.
    assert gathers == [Cost(2, [ALLGATHER], 0)] * 3
    expected = [Cost(2, [ALLTOALL], 1), Cost(3, [ALLTOALL, ALLGATHER], 1)][:replicas] * 3
    assert reductions[0][:2] == expected[0][:2]  # it also scales the residuals
    assert reductions[1:] == expected[1:]

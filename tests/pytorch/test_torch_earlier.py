"""Programs on a torch from before 2.9, which is played by taking away what came with that."""

import pytest
from torch_models import backward, mlp, reference_gradients, sharded
from torch_ranks import dist, on_ranks, torch, treat_gloo_as_nccl

import lpcoll
from lpcoll.torch import compress


@on_ranks(2)
def test_all_but_fsdp2_works_and_that_names_the_release():
    from torch.distributed.fsdp import FSDPModule

    del FSDPModule.set_custom_reduce_scatter, FSDPModule.set_custom_all_gather
    del dist.ProcessGroup.get_group_store

    with lpcoll.Communicator() as comm:
        assert comm.allreduce(1) == 2

    calls = treat_gloo_as_nccl()
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    compress(model, "exact")
    backward(model, 0)
    gradients = {name: parameter.grad for name, parameter in model.module.named_parameters()}
    torch.testing.assert_close(gradients, reference_gradients(mlp(), 0))
    assert calls

    with pytest.raises(ValueError, match=r"needs torch 2\.9 or later for FSDP2"):
        compress(sharded())

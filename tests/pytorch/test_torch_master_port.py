"""The default communicator shares MASTER_PORT with torch, where no torchrun holds it."""

import importlib.util
import os

import pytest
from at_address import free_address, host_and_port
from harness import run_ranks

import lpcoll

pytestmark = [
    pytest.mark.torch_slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]


def total(rank):
    with lpcoll.Communicator() as comm:
        return comm.allreduce(rank + 1)


def around_a_process_group(store, rank, size):
    if rank == 0:
        import torch
    totals = [total(rank)]

    import torch
    import torch.distributed as dist

    totals.append(total(rank))
    dist.init_process_group("gloo")
    x = torch.tensor(rank + 1)
    dist.all_reduce(x)
    totals += [x.item(), total(rank)]
    held = dist.distributed_c10d._get_default_store()  # as a model would hold it
    dist.destroy_process_group()
    totals.append(total(rank))
    del held
    return totals


def beside_rpc(store, rank, size):
    from torch.distributed import TCPStore, rpc

    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    totals = [total(rank)]
    # Rank 0's shutdown would end torch's store while rank 1's may still read it.
    port = int(os.environ["MASTER_PORT"])
    held = TCPStore("127.0.0.1", port, is_master=rank == 0, multi_tenant=True)
    rpc.shutdown()
    store.barrier("shut down", rank, size)
    del held
    return totals


def under_torchruns_variables(store, rank, size):
    os.environ.update(TORCHELASTIC_RUN_ID="none", MASTER_ADDR="127.1")  # which only torch reads
    return [total(rank)]


@pytest.mark.parametrize(
    ("job", "sums"), [(around_a_process_group, 5), (beside_rpc, 1), (under_torchruns_variables, 1)]
)
def test_before_while_and_after_torch_has_the_port(job, sums):
    _, port = host_and_port(free_address("127.0.0.1"))
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    env = [{**shared, "RANK": str(rank)} for rank in range(2)]
    assert run_ranks(job, 2, env=env) == [[3] * sums] * 2

"""WeightSync on a real GPU. On the CPU, the test has each chunk take a GPU's way to the host."""

import pytest
from synced_weights import bits, connect, nudge, odd_weights, plain_weights, rounded
from torch_ranks import from_all_ranks, on_ranks, torch

from lpcoll.torch import WeightSync
from lpcoll.torch._sync import chunks

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs PyTorch with a GPU")


def pose_as_on_a_gpu(weights):
    """Return the list of the tensors that lpcoll has then found not to be on the host."""
    storages, found = {x.untyped_storage().data_ptr() for x in weights.values()}, []

    def is_on_host(x):
        if x.untyped_storage().data_ptr() in storages:
            found.append(x)
            return False
        return True

    chunks.is_on_host = is_on_host
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@on_ranks(3)
def test_trainer_and_worker_on_a_gpu_beside_a_worker_on_the_cpu(device, tmp_path):
    comm = connect()
    where = device if comm.rank < 2 else "cpu"
    odd = odd_weights(comm.rank, where)
    masters = plain_weights(comm.rank, torch.bfloat16 if comm.rank else torch.float32, where)
    weights = odd | masters
    posing = pose_as_on_a_gpu(weights) if device == "cpu" and comm.rank < 2 else [None]
    sync, sent = WeightSync(weights, comm), []

    def assert_same():
        everyones = from_all_ranks(bits(odd | rounded(masters)))
        assert everyones[0] == everyones[1] == everyones[2]

    def step(seed):
        if comm.rank == 0:
            nudge(odd, seed)
            masters["weight"] += 1e-5

    for version in (1, 2, 3):
        step(version)
        if comm.rank and version == 3:
            sync.fetch()
            for _ in range(10):
                masters["weight"].float().sum()
            sent.append(sync.apply().bytes_sent)
        else:
            sent.append(sync.broadcast().bytes_sent)
        assert_same()
    assert 0 < max(sent[1:]) < sent[0] / 10

    step(4)
    if comm.rank == 0:
        sync.save(tmp_path / "4")
    comm.barrier()
    if comm.rank:
        assert sync.load(tmp_path / "4").version == 4
    assert_same()
    assert posing

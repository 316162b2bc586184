"""Weights for the tests of WeightSync. Run as a program, it writes the stored samples."""

import hashlib
import sys
from pathlib import Path

from torch_ranks import dist, torch

import lpcoll
from lpcoll.torch import WeightSync

SAMPLES = Path(__file__).parent.parent / "data" / "updates"
ODD_DTYPES = [
    *(torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2),
]


def connect(generation=0, ranks=None):
    """Return a communicator of some of the default group's ranks, or None on the others."""
    ranks = list(ranks or range(dist.get_world_size()))
    if dist.get_rank() not in ranks:
        return None
    place = dist.distributed_c10d._get_default_store(), ranks.index(dist.get_rank()), len(ranks)
    return lpcoll.Communicator.from_store(*place, generation=generation, timeout=60)


def bits(weights):
    """Return a hash of each tensor's bytes, which owes nothing to lpcoll."""
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    return {name: hashlib.sha256(_bytes_of(x)).hexdigest() for name, x in tensors.items()}


def _bytes_of(x):
    x = x.view(torch.uint8) if x.itemsize == 1 else x  # torch cannot copy all such dtypes
    dense = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
    return dense.view(-1).view(torch.uint8).numpy().tobytes()


def rounded(weights):
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    return {name: x.bfloat16() if x.dtype == torch.float32 else x for name, x in tensors.items()}


def plain_weights(seed, dtype=torch.bfloat16, device="cpu"):
    """Three chunks and a little, in two tensors."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"weight": (1100, 1001), "bias": (1001,)}
    return {n: torch.randn(s, generator=generator).to(device, dtype) for n, s in shapes.items()}


def odd_weights(seed, device="cpu"):
    """Random bits, so NaNs of all kinds, in every dtype. The strides depend on the seed."""
    generator = torch.Generator().manual_seed(seed)

    def random(dtype, *shape):
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return (
            torch.randint(256, size, dtype=torch.uint8, generator=generator).to(device).view(dtype)
        )

    weights = {str(dtype): random(dtype, 5, 7) for dtype in ODD_DTYPES}
    fused = random(torch.bfloat16, 6, 10)
    weights |= {
        "mask": random(torch.uint8, 9) > 127,
        "scalar": random(torch.int64, 1)[0],
        "empty": torch.empty(0, 3, device=device),
        "left": fused[:, :4],
        "right": fused[:, 4:],
        "every third": random(torch.float32, 30)[::3],
        # Its chunks end within rows, at each depth.
        "cube": random(torch.float32, 3, 301, 401)
        if seed % 2
        else random(torch.float32, 401, 3, 301).permute(1, 2, 0),
    }
    weights["tied"] = weights["cube"] if seed % 3 == 0 else weights["cube"].clone()
    return weights


def nudge(weights, seed):
    """Change the lowest bit of one value in a hundred, in place."""
    generator = torch.Generator().manual_seed(seed)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    for name, x in weights.items():
        if name != "tied":
            real = torch.view_as_real(x) if x.is_complex() else x
            flips = torch.rand(real.shape, generator=generator) < (0.01 if x.numel() > 99 else 0.5)
            real.view(integers[real.element_size()]).bitwise_xor_(flips.to(x.device))


def size_of(weights):
    return sum(x.nbytes for x in weights.values())


def sample_weights(version):
    """The weights of the stored samples, from arithmetic that no release of torch will change."""
    wave = (torch.arange(3000) * 37 % 201 - 100) / 256
    wave[:: 50 // version] += version / 128
    long = torch.zeros(600_000, dtype=torch.bfloat16)
    long[590_000] = version
    return {
        "embedding": (shared := wave.bfloat16().view(30, 100)),
        "head": shared,
        "long": long,
        "norm": wave[:100].clone(),
        "steps": torch.tensor(version),
        "mask": torch.arange(5) < 2,
        "empty": torch.empty(0, 2),
    }


if __name__ == "__main__":
    folder, weights = Path(sys.argv[1]), {}
    weights |= sample_weights(1)
    sync = WeightSync(weights)
    sync.save(folder / "full.v1")
    weights |= sample_weights(2)
    sync.save(folder / "difference.v1")

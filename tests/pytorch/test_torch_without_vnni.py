"""`int8_matmul` where oneDNN's integer sums saturate. The setting needs a new process."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")


@pytest.mark.torch_slow
def test_sums_are_exact_without_vnni():
    script = """
import torch, lpcoll.torch
a = torch.randint(-127, 128, (50, 300), generator=torch.manual_seed(0)).double()
a[:, 0] = 127
torch.testing.assert_close(lpcoll.torch.int8_matmul(a, a.T), a @ a.T)
"""
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)

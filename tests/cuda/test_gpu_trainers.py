"""Accelerate, Trainer and Lightning train on a GPU, over NCCL."""

import importlib.util
import re
import sys

import pytest
from gpus import TorchGPU
from harness import ROOT, torchrun

FRAMEWORKS = "accelerate", "lightning", "transformers"
CHOSEN = "exact_changes_nothing or ranks_stay_identical or resuming or bits_and_checkpoints"


@pytest.mark.real_gpu
def test_the_trainers():
    if reason := TorchGPU.why_not():
        pytest.skip(reason)
    if not all(map(importlib.util.find_spec, FRAMEWORKS)):
        pytest.skip(f"needs {', '.join(FRAMEWORKS)}")
    file = ROOT / "tests/adapters/on_ranks/test_trainer_adapters.py"
    pytest_on_file = "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "-k", CHOSEN, file
    done = torchrun(2, sys.executable, *pytest_on_file, env={"TRAIN_ON": "cuda"}, timeout=85)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\d+) passed", done.stdout) == ["12", "12"]

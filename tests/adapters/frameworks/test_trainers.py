import json
import sys

import pytest
from adapter_jobs import EXAMPLES, check_on_ranks, figure, output_of, under_torchrun
from harness import run

STUDY = EXAMPLES.parent / "bench" / "convergence"
EXAMPLE_FILES = ["accelerate_loop.py", "transformers_trainer.py", "lightning_trainer.py"]


def test_on_two_ranks():
    check_on_ranks(under_torchrun, 2, "test_trainer_adapters.py")


@pytest.mark.parametrize("file", EXAMPLE_FILES)
def test_example(file):
    assert figure("bytes saved", under_torchrun(2, EXAMPLES / file)) > 100_000


@pytest.mark.parametrize("file", EXAMPLE_FILES)
def test_example_runs_in_one_process_too(file):
    assert "bytes saved 0" in output_of(run(sys.executable, EXAMPLES / file))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_accepts_the_callback_under_both_its_names(package):
    program = f"import {package} as L, lpcoll.lightning as l; L.Trainer(callbacks=[l.Compress()])"
    output_of(run(sys.executable, "-c", program))


def test_the_convergence_study_runs_and_resumes(tmp_path):
    results = tmp_path / "results.jsonl"
    results.write_text('{"task": "transformer", "setting": "exact", "seed": 0}\n')
    choice = ("--tasks", "transformer", "--seeds", 0, "--settings", "exact", "adaptive:bits=8")
    under_torchrun(2, STUDY / "run.py", results, *choice)
    _, new = map(json.loads, results.read_text().splitlines())
    assert new["loss"] < 2.3  # guessing among its characters gives 4.6
    assert new["bytes_per_step"] < 150_000  # its gradients have 460,000


def test_the_published_tables_are_those_of_the_recorded_runs():
    tables = output_of(run(sys.executable, STUDY / "report.py", STUDY / "results.jsonl"))
    assert tables.count("\n|") > 20
    assert any(tables.strip() in page.read_text() for page in EXAMPLES.parent.glob("docs/**/*.md"))

"""The stages of `make check-gpu`, with the stand-in for the GPU and this build for its own."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from harness import DEADLINE, ROOT, run

from tools.check_gpu import machine, schedule
from tools.check_gpu.machine import Machine, Need
from tools.check_gpu.stages import Plan


@pytest.fixture
def rehearse(standin, tmp_path):
    """Return a function that runs one stage, after replacing some words of its commands."""

    def run_stage(name, replacements=None, **facts):
        plan = Plan(Machine(["one"], **facts), Path(sys.executable), tmp_path, tmp_path, 1 << 18)
        (stage,) = (stage for stage in plan.stages() if stage.name == name)
        commands = [[(replacements or {}).get(w, w) for w in each] for each in stage.commands]
        stage = replace(stage, commands=commands, variables=stage.variables | standin.environment)
        (result,) = schedule.run_all([stage], {}, DEADLINE)
        return result

    return run_stage


def figures_of(result):
    assert result.problem is None, result.output
    return result.figures


def test_the_machine_is_described(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.environment["LD_LIBRARY_PATH"])
    found = machine.inspect(tmp_path)
    assert [gpu.split()[-1] for gpu in found.gpus] == ["(sm_80)", "(sm_90)"]
    assert "release" in found.facts["nvcc"]
    assert Need.TORCH_FOR_CUDA in found.missing  # which the stand-in cannot serve
    assert not {Need.GPU, Need.NVCC, Need.COMPILER, Need.HEADERS, Need.TORCH} & set(found.missing)


def test_the_tests_are_those_for_a_real_gpu_and_must_not_all_be_skipped(rehearse, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only --quiet --quiet")
    result = rehearse("tests")
    assert result.problem.startswith("failed: every test of CuPy"), result.output
    chosen = [line for line in result.output.splitlines() if "::" in line]
    for kind in ("[cupy", "[torch", "[cuda", "test_real_nccl"):
        assert any(kind in test for test in chosen)
    assert not [test for test in chosen if "standin" in test or "[cpu" in test or "mpi" in test]


def test_the_tests_pass_once_one_has_used_a_library_on_the_gpu(rehearse, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = real_gpu")
    (tmp_path / "test_one.py").write_text(
        "import pytest\n"
        "@pytest.mark.real_gpu\n"
        "@pytest.mark.parametrize('gpu', ['cupy'])\n"
        "def test_one(gpu): pass\n"
    )
    assert figures_of(rehearse("tests", {"tests/cuda": str(tmp_path)})) == []


def test_the_sanitizer_watches_kernels_that_give_the_cpus_bits(rehearse, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    sanitizer.chmod(0o755)
    result = rehearse("racecheck", sanitizer=str(sanitizer))
    assert figures_of(result) == []
    assert "--tool=racecheck --error-exitcode=1" in result.output
    assert "adaptive:bits=8: the CPU's bits" in result.output


def test_the_sanitizers_program_fails_if_the_kernels_are_given_up(standin):
    script = """
from gpus import StandIn
gpu = StandIn()
gpu.start()
gpu.switches.wrong_bytes = True
from tools.check_gpu import sanitized
sanitized.CASES = sanitized.CASES[:1]
sanitized.main()
"""
    done = run(sys.executable, "-c", script, cwd=ROOT, env={"PYTHONPATH": "tests/cuda"})
    assert done.returncode == 1
    assert "the kernels are not used" in done.stderr


def test_the_kernels_stand_beside_their_goals(rehearse, tmp_path):
    figures = figures_of(rehearse("kernels"))
    copy, encode, *_ = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    assert figures[0].ratio == pytest.approx(copy["seconds"] / encode["seconds"])
    goals = {(figure.what.split(",")[0], figure.goal) for figure in figures}
    assert goals == {("int8", 0.7), ("adaptive:bits=8", 0.4)}


def test_an_allreduce_stands_beside_a_pinned_copy(rehearse, tmp_path):
    result = rehearse("allreduce")
    int8, _ = figures_of(result)
    seconds = json.loads((tmp_path / "allreduce.json").read_text())["rows"][0]["seconds"]
    pinned = min(json.loads(result.output.splitlines()[-1]).values())
    both_ranks = 2 * (1 << 18) * 8.25 / 32
    assert (int8.ratio, int8.goal) == (pytest.approx(both_ranks / seconds / pinned, rel=0.02), 0.5)


def test_a_ddp_step_stands_beside_one_with_no_hook(rehearse, tmp_path):
    on_cpu = {"--device=cuda": "--device=cpu", "--steps=7": "--steps=1"}
    figures = figures_of(rehearse("ddp-gloo", on_cpu))
    steps = json.loads((tmp_path / "ddp-gloo.json").read_text())["rows"]
    seconds = {row["name"]: row["seconds"] for row in steps}
    assert len(figures) == 4
    assert figures[1].what.startswith("int8 over process_group")
    assert figures[1].ratio == seconds["lpcoll int8, process_group"] / seconds["Gloo, float32"]

"""What `make check-gpu` does around its stages. tests/cuda runs those on the stand-in."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT
from launcher import require, run

from tools.check_gpu import packages, process, report, schedule
from tools.check_gpu.machine import Machine, Need
from tools.check_gpu.schedule import Figure, Stage, StageError


def stage(name, code, share=1, **options):
    return Stage(name, share, [[sys.executable, "-uc", code]], **options)


def test_without_a_gpu_it_says_so_and_builds_nothing(tmp_path):
    require("make")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    command = "make", "check-gpu", f"PYTHON={sys.executable}", f"ARGS=--folder {tmp_path}"
    output = run(*command, env=hidden, status=2).stdout
    for text in (output, (tmp_path / "report.md").read_text()):
        assert "MISSING a GPU" in text
        assert "build: **not run: it needs a GPU" in text
        assert "FAILED: 0 of 10 stages passed" in text
    assert not (tmp_path / "cmake").exists()


@pytest.mark.parametrize(
    ("flags", "message"), [("race", "choose of build, tests, memcheck"), ("--minutes=0", "above 0")]
)
def test_a_mistake_leaves_the_last_report(tmp_path, flags, message):
    (tmp_path / "report.md").write_text("the last")
    done = run(sys.executable, "-m", "tools.check_gpu", "--folder", tmp_path, flags, status=2)
    assert message in done.stderr
    assert (tmp_path / "report.md").read_text() == "the last"


def test_it_goes_on_past_every_kind_of_failure_and_reports_each():
    def refuse(output):
        raise StageError(f"it said {output.strip()}")

    figures = [Figure("slow", 0.699, 0.7), Figure("fast", 0.5, 0.5), Figure("a step", 1.25)]
    stages = [
        stage("fails", "import sys; sys.exit('the reason')"),
        stage("crashes", "import os; os.kill(os.getpid(), 9)"),
        Stage("absent", 1, [["/nonexistent"], [sys.executable, "-c", "print('went' + ' on')"]]),
        stage("lacks", "", needs=[Need.GPU, Need.SANITIZER]),
        stage("refused", "print('nothing')", read=refuse),
        stage("unreadable", "", read=lambda output: [][0]),
        stage("measures", "print('a table')", read=lambda output: figures),
        stage("build", "raise SystemExit(3)", essential=True),
        stage("after", ""),
    ]
    machine = Machine(facts={"GPUs": "a card"}, missing={Need.SANITIZER: "get it"})
    results = list(schedule.run_all(stages, machine.missing, 900))
    assert [result.problem for result in results] == [
        "failed with status 1",
        "failed with status -9",
        "failed with status 127",
        "not run: it needs compute-sanitizer",
        "failed: it said nothing",
        "failed: its results cannot be read (IndexError('list index out of range'))",
        None,
        "failed with status 3",
        "not run: it needs the stage build",
    ]
    text = report.whole(machine, results, len(stages))
    for part in (
        "FAILED: 1 of 9 stages passed.\n",
        "- GPUs: a card\n- **MISSING compute-sanitizer**: get it.",
        "- slow: 69.9%, which is BELOW the goal of 70%\n",
        "- fast: 50.0%, which meets the goal of 50%\n- a step: 1.25 times\n",
        "\nthe reason\n",
        "\na table\n",
    ):
        assert part in text
    assert "went on" not in text
    assert report.verdict(results[6:7], 1).startswith("PASSED")
    assert report.verdict(results[6:7], 2).endswith("The run did not finish.")


def test_time_that_a_stage_leaves_goes_to_the_next(monkeypatch):
    limits = []

    def note(command, seconds, variables):
        limits.append(seconds)
        return process.Finished(0, "")

    monkeypatch.setattr(process, "run", note)
    stages = [stage("build", "", essential=True), *(stage("", "", share) for share in (1, 2, 2))]
    list(schedule.run_all(stages, {}, 6000))
    assert limits == pytest.approx([3000, 2000, 4000, 6000], abs=100)


HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def test_a_stage_that_hangs_is_ended_with_its_ranks(monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    stages = [stage("hangs", HANGS, 2), stage("next", "", 600)]
    hung, following = schedule.run_all(stages, {}, 602)
    assert (hung.problem, following.problem) == ("timed out at its limit of 2 s", None)
    stat = Path("/proc", hung.output.split()[-1], "stat")
    assert not stat.exists() or stat.read_text().split()[2] == "Z"


def test_the_requirements_are_those_of_the_project():
    declared = set(re.findall(r'"([^"\n]+)"', (ROOT / "pyproject.toml").read_text()))
    assert {packages.name_of(each) for each in set(packages.REQUIREMENTS) - declared} == {
        "pip",
        "cmake",
    }


def write_wheel(folder, name):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{name}.py", "")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: numpy\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_a_package_that_is_too_old_is_unmet(monkeypatch):
    monkeypatch.setattr(packages, "REQUIREMENTS", ("numpy>=1.9", "numpy>=10.0", "pytest"))
    assert packages.unmet() == ["numpy>=10.0"]


def test_only_what_is_missing_comes_from_the_wheels(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "REQUIREMENTS", ("numpy>=1.24", "only-a-wheel>=1.0"))
    assert re.search(r'make check-gpu-wheels ARGS="[^"]+ only_a_wheel"', packages.advice(tmp_path))
    write_wheel(tmp_path, "only_a_wheel")
    assert packages.advice(tmp_path) is None

    python = tmp_path / "venv/bin/python"
    packages.make_environment(tmp_path / "venv", tmp_path)
    (command,) = packages.install_commands(python, tmp_path)
    run(*command, env={"PIP_TARGET": os.devnull})
    where = "import numpy, only_a_wheel; print(numpy.__file__, only_a_wheel.__file__)"
    numpy, added = run(python, "-c", where).stdout.split()
    assert numpy == sys.modules["numpy"].__file__
    assert Path(added).is_relative_to(tmp_path / "venv")
    assert packages.unmet() == ["only-a-wheel>=1.0"]

import json
import re
import socket
import sys

import pytest
from adapter_jobs import DEADLINE, EXAMPLES, check_on_ranks, figure, output_of, under_torchrun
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


def lines_under_the_variable(*arguments, **env):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    env |= {"LPCOLL_COMPRESS": "int4", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    arguments = [port if each == "PORT" else each for each in arguments]
    done = run(sys.executable, *arguments, env=env, timeout=DEADLINE)
    output_of(done)
    return re.findall(r"lpcoll: (?:LPCOLL_COMPRESS=int4 )?(.*)", done.stderr)


def test_the_variable_equals_each_adapter_under_accelerate_launch(tmp_path):
    # Only with --multi_gpu does it start several processes; the script itself asks for the CPU.
    launcher = ("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2")
    script = EXAMPLES.parent / "tests/adapters/under_the_variable.py"
    first, second, last = lines_under_the_variable(
        *launcher, "--main_process_port", "PORT", script, tmp_path
    )
    assert first == "compresses the gradients of Network (DDP) on 2 ranks"
    assert second == "leaves Network (DDP) as it is: the script compresses it itself"
    saved = r"saved .* \(8\d%\): rank 0 sent .* in 12 steps of 3 models"
    waited = r"; waited for communication up to \d+% of the time"
    assert re.fullmatch(saved + waited + r"; added variance up to \d\.\d+%", last)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_variable_under_lightnings_own_launchers(strategy, tmp_path):
    text = (EXAMPLES / "lightning_trainer.py").read_text()
    text = text.replace('int(os.environ.get("LOCAL_WORLD_SIZE", 1))', f"2, strategy={strategy!r}")
    lines = [line for line in text.splitlines() if not re.search("lpcoll|compression", line)]
    script = tmp_path / "train.py"
    script.write_text(
        "\n".join(lines).replace("trainer.fit", "if __name__ == '__main__': trainer.fit")
    )
    first, last = lines_under_the_variable(script)
    assert first == "compresses the gradients of Identity (DDP) on 2 ranks"
    saved = r"saved .* \(8\d%\): rank 0 sent .* in 16 steps"
    waited = r"; waited for communication \d+% of the time"
    assert re.fullmatch(saved + waited + r"; added variance \d\.\d+%", last)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_accepts_the_callback_under_both_its_names(package):
    program = f"import {package} as L, lpcoll.lightning as l; L.Trainer(callbacks=[l.Compress()])"
    output_of(run(sys.executable, "-c", program))


def test_the_convergence_study_runs_and_resumes(tmp_path):
    results = tmp_path / "results.jsonl"
    results.write_text('{"task": "scratch", "setting": "exact", "seed": 0}\n')
    choice = ("--tasks", "scratch", "--seeds", "0", "--steps", "32", "--settings", "exact")
    settings = ("int4", "exact, 1/2 of the batch", "int4 under DDP")
    output_of(run(sys.executable, STUDY / "run.py", results, *choice, *settings, timeout=DEADLINE))
    _, emulated, halved, real = map(json.loads, results.read_text().splitlines())
    assert emulated["loss"] < 3  # guessing among its characters gives 4.6
    assert real["loss"] == pytest.approx(emulated["loss"], rel=0.003)
    assert halved["loss"] > emulated["loss"]
    assert [real["bits"], emulated["bits"]] == pytest.approx([4.3, 4.3], abs=0.05)
    # The study measures it from the ranks' gradients, and lpcoll from its roundings.
    measured, reported = (emulated[f"late_{x}added_variance"] for x in ("", "reported_"))
    assert measured > 0.01
    assert reported == pytest.approx(measured, rel=0.3)


def test_the_study_fails_where_auto_misses_a_target(tmp_path):
    runs = [json.loads(line) for line in (STUDY / "results.jsonl").read_text().splitlines()]
    for each in runs:
        if each["setting"] == "auto":
            each |= {"loss": each["loss"] * 1.01, "bits": 4.6, "late_added_variance": 0.021}
    (tmp_path / "worse.jsonl").write_text("\n".join(map(json.dumps, runs)))
    done = run(sys.executable, STUDY / "report.py", tmp_path / "worse.jsonl")
    assert done.returncode == 1
    for miss in ("change on fine-tuning", "bits on scratch", "late_added_variance on many-ranks"):
        assert miss in done.stderr


def test_the_published_tables_are_those_of_the_recorded_runs():
    tables = output_of(run(sys.executable, STUDY / "report.py", STUDY / "results.jsonl"))
    assert tables.count("\n|") > 20
    assert any(tables.strip() in page.read_text() for page in EXAMPLES.parent.glob("docs/**/*.md"))

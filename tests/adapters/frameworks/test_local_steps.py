"""The study that compares SparseLoCo with DiLoCo."""

import json
import sys

from adapter_jobs import EXAMPLES, output_of
from harness import run

SCRIPT = EXAMPLES.parent / "bench" / "convergence" / "local_steps.py"
RECORDED = SCRIPT.with_suffix(".jsonl")


def test_the_published_tables_are_those_of_the_recorded_runs():
    tables = output_of(run(sys.executable, SCRIPT, RECORDED))
    assert "| SparseLoCo |" in tables
    assert tables.strip() in (EXAMPLES.parent / "docs/measurements/convergence.md").read_text()


def test_it_fails_where_sparseloco_misses_a_target(tmp_path):
    runs = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    for each in runs:
        if each["codec"] != "exact":
            each |= {"loss": each["loss"] * 1.02, "bits": 0.181}
    (tmp_path / "worse.jsonl").write_text("\n".join(map(json.dumps, runs)))
    done = run(sys.executable, SCRIPT, tmp_path / "worse.jsonl")
    assert done.returncode == 1
    assert "above DiLoCo's" in done.stderr
    assert "0.181 bits" in done.stderr

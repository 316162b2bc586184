"""The README, the quick start and the opening of each guide run as a reader would paste them."""

import itertools
import os
import re
import sys
from pathlib import Path

import harness
import pytest
from harness import ROOT
from markdown_it import MarkdownIt

GUIDES = ROOT / "docs/guides"
VENV = os.path.relpath(sys.prefix, ROOT)

# These need a GPU, two hosts, or a framework. `make test-trainers`, `make test-horovod` and
# `make test-deepspeed` run the programs of the last three.
CANNOT_RUN = {"check-gpu", "gpu", "rdma", "trainers", "horovod", "deepspeed"}

# `make` works in the checkout, and the reader's own files stay out of it. `make test` is a step of
# CI already.
PREAMBLE = f"""
set -euo pipefail
make() {{ [[ $1 == test ]] || command make -C "{ROOT}" VENV="{VENV}" "$@"; }}
"""


def blocks(page, *, opening_only=False):
    """Return the language and the text of each code block."""
    tokens = MarkdownIt().parse(page.read_text())
    if opening_only:
        tokens = itertools.takewhile(lambda token: token.tag != "h2", tokens)
    return [(token.info, token.content) for token in tokens if token.type == "fence"]


def paste(pasted, folder, *, activate=False):
    """Save the programs, run the commands in one shell, and look for the output that is shown."""
    (folder / ".venv").symlink_to(sys.prefix)
    for name in ("examples", "tests"):
        (folder / name).symlink_to(ROOT / name)

    commands = "".join(text for language, text in pasted if language == "sh")
    assert commands, "the page has no command to run"
    for program in (text for language, text in pasted if language == "python"):
        name = re.match(r"# (\w+\.py)\n", program)
        assert name, f"this program does not start with its name:\n{program}"
        assert name[1] in commands, f"no command runs {name[1]}"
        (folder / name[1]).write_text(program)

    # Only the page's own commands may activate the environment.
    own = Path(sys.executable).parent
    path = [entry for entry in os.environ["PATH"].split(os.pathsep) if Path(entry) != own]
    env = {**harness.OPEN_MPI_ANYWHERE, "PATH": os.pathsep.join(path), "HOME": str(folder)}
    script = PREAMBLE + ". .venv/bin/activate\n" * activate + commands
    done = harness.run("bash", "-c", script, cwd=folder, env=env)

    assert done.returncode == 0, done.stdout + done.stderr
    for shown in (text for language, text in pasted if language == "text"):
        assert shown in done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/quickstart.md"])
def test_a_first_page_runs_from_top_to_bottom(page, tmp_path):
    paste(blocks(ROOT / page), tmp_path)


@pytest.mark.parametrize("guide", sorted({page.stem for page in GUIDES.glob("*.md")} - CANNOT_RUN))
def test_a_guide_opens_with_a_program_that_runs(guide, tmp_path):
    paste(blocks(GUIDES / f"{guide}.md", opening_only=True), tmp_path, activate=True)

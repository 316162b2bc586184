"""Rerun the published measurements, and rewrite their tables and plots in the documentation.

A figure is a command that prints Markdown. What it prints replaces the text between
`<!-- NAME -->` and `<!-- end -->`, in whichever page under docs/ has that marker. Plots go to
docs/images/. If a figure fails, its page and plot stay as they were.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
END = "<!-- end -->"


@dataclass(frozen=True)
class Figure:
    """One measurement."""

    name: str
    command: str
    seconds: int  # roughly, on two idle cores
    caption: str | None = None  # if there is one, the command draws a plot when given --plot FILE
    show_command: bool = True

    @property
    def image(self) -> str:
        """Return the plot's path, from docs/."""
        return f"images/{self.name.replace('_', '-')}.png"


def accuracy(name: str, seconds: int, caption: str | None = None) -> Figure:
    """Return a figure of the accuracy study, whose page gives one command for all."""
    command = f"python bench/accuracy_tables.py {name}"
    return Figure(name, command, seconds, caption, show_command=False)


FIGURES = (
    Figure(
        "shaped_links",
        "python bench/shaped_links.py",
        110,
        "Times of lpcoll's codecs and of the baselines",
    ),
    Figure(
        "fast_links",
        "python bench/shaped_links.py --rate 10gbit --hosts 2 -n 21",
        30,
    ),
    Figure("long_link", "python bench/long_link.py --hosts 2 4", 200),
    Figure(
        "size_sweep",
        "python bench/size_sweep.py",
        200,
        "Speed against the baseline, by size",
    ),
    Figure("collective_sweep", "python bench/collective_sweep.py", 240),
    Figure(
        "collective_sweep_reno",
        "env CONGESTION=reno python bench/collective_sweep.py --layouts tcp --timings single",
        110,
    ),
    Figure(
        "allreduce_runs",
        "python bench/collective_sweep.py --collectives allreduce --layouts host --sizes 32M"
        " --timings single --runs 5",
        35,
    ),
    Figure("backend_sweep", "python bench/collective_sweep.py --backend --timings single", 120),
    Figure("backend_forms_host", "python bench/backend_forms.py", 40),
    Figure("backend_forms_tcp", "python bench/backend_forms.py --hosts 2", 65),
    Figure("setup_cost", "python bench/setup_cost.py", 110),
    Figure("size_scaling", "python bench/size_scaling.py", 90),
    Figure("many_ranks", "python bench/many_ranks.py", 40),
    Figure("many_messages", "python bench/many_messages.py", 100),
    Figure("auto_choice", "python bench/auto_choice.py", 130),
    Figure("thread_scaling", "python bench/thread_scaling.py", 20),
    Figure("pool_efficiency", "python bench/pool_efficiency.py", 10),
    Figure("serial_share", "bench/serial_share.sh", 20),
    Figure("rails", "python bench/rails.py", 20),
    Figure("bfloat16", "python bench/bfloat16.py", 30),
    Figure("model_prices", "python bench/model_prices.py", 30),
    Figure("cores_needed", "python bench/cores_needed.py", 5),
    Figure("codec_speed", "bench/codec_speed.sh", 20),
    Figure("int8_matmul", "python bench/int8_matmul.py", 10),
    Figure("prediction", "python bench/prediction_check.py", 130),
    Figure("ddp_step", "python bench/ddp_step.py", 45),
    Figure("fsdp_step", "python bench/fsdp_step.py", 65),
    Figure("unedited_ddp", "python bench/unedited_ddp.py --rounds 5", 80),
    Figure("preload", "python bench/preload.py", 60),
    Figure("stragglers", "python bench/stragglers.py", 400),
    Figure("timing_cost", "python bench/timing_cost.py", 120),
    Figure("trace_cost", "python bench/trace_cost.py", 100),
    Figure(
        "slow_step",
        "python bench/slow_step.py",
        30,
        "Four ranks over time, of which one comes late, and the speeds of their links",
        show_command=False,
    ),
    Figure("lossless_tensors", "python bench/lossless.py tensors", 20),
    Figure("lossless_steps", "python bench/lossless.py steps", 25),
    Figure("lossless_collectives", "python bench/lossless_collectives.py", 45),
    Figure("sync_step", "python bench/sync_step.py", 180),
    Figure("encryption", "python bench/encryption.py", 25),
    Figure("averager_overlap", "python bench/averager_overlap.py", 150),
    Figure("averager_churn", "python bench/averager_churn.py", 60),
    Figure("locked_memory", "bench/locked_memory.sh", 40, show_command=False),
    accuracy("codecs", 200),
    accuracy("error_against_bits", 20, "Error against bits per value"),
    accuracy("tensors", 200),
    accuracy("algorithms", 5),
    accuracy("scale", 300),
    accuracy("tolerance", 5),
    accuracy("estimate", 5),
    accuracy("bias", 5),
    accuracy("averaging", 10),
    accuracy("refinement", 5),
    accuracy("aps", 100),
    accuracy("accumulation", 10),
    Figure(
        "local_steps",
        "python bench/convergence/local_steps.py bench/convergence/local_steps.jsonl",
        10,
        show_command=False,
    ),
    Figure(
        "convergence",
        "bench/convergence/publish.sh",
        2000,
        "Validation loss against added variance, for each codec",
        show_command=False,
    ),
)


class FigureError(Exception):
    """A figure could not be made."""


def page_of(figure: Figure, docs: Path) -> Path:
    """Return the one page that has a figure's marker."""
    marker = f"<!-- {figure.name} -->"
    pages = [page for page in sorted(docs.rglob("*.md")) if marker in page.read_text().splitlines()]
    if len(pages) != 1:
        found = " and ".join(str(page.relative_to(docs)) for page in pages) or "none"
        raise FigureError(f"one page must have `{marker}`; found {found}")
    return pages[0]


def around(page: Path, name: str) -> tuple[str, str]:
    """Return a page's text before and after a figure's, markers included."""
    before, start, rest = page.read_text().partition(f"<!-- {name} -->\n")
    inside, end, after = rest.partition(END)
    if not end or re.search(r"^<!-- \w+ -->$", inside, re.MULTILINE):
        raise FigureError(f"{page.name} lacks the `{END}` after `<!-- {name} -->`")
    return before + start, end + after


def output_of(command: Sequence[str]) -> str:
    """Run a command, whose progress goes to standard error, and return what it printed."""
    argv = [sys.executable if word == "python" else word for word in command]
    try:
        done = subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        raise FigureError(str(error)) from None
    if done.returncode != 0:
        raise FigureError(f"its command failed with status {done.returncode}\n{done.stdout}")
    return done.stdout.strip()


def remake(figure: Figure, docs: Path) -> str:
    """Measure one figure, write it into its page, and return its text."""
    page = page_of(figure, docs)
    around(page, figure.name)  # a missing marker should not cost a whole run
    with tempfile.TemporaryDirectory() as folder:
        plot = Path(folder) / "plot.png"
        plotting = ["--plot", str(plot)] if figure.caption else []
        printed = output_of([*shlex.split(figure.command), *plotting])
        if not (plot.exists() if figure.caption else printed):
            raise FigureError(f"its command made no {'plot' if figure.caption else 'table'}")

        parts = [f"```sh\n{figure.command}\n```"] if figure.show_command else []
        before, after = around(page, figure.name)  # the page may have been edited meanwhile
        if figure.caption:
            shutil.copyfile(plot, docs / figure.image)
            link = os.path.relpath(docs / figure.image, page.parent)
            parts.append(f"![{figure.caption}]({link})")
    text = "\n\n".join(filter(None, [*parts, printed]))
    page.write_text(f"{before}{text}\n{after}")
    return text


def remake_all(figures: Sequence[Figure], docs: Path) -> list[str]:
    """Remake each figure, whatever became of the others. Return the names of those that failed."""
    failed = []
    for figure in figures:
        print(f"==== {figure.name}, {duration([figure])}: {figure.command}", flush=True)
        start = time.monotonic()
        try:
            print(remake(figure, docs))
            print(f"==== {figure.name} took {time.monotonic() - start:.0f} s\n", flush=True)
        except FigureError as error:
            print(f"==== {figure.name} is left as it was: {error}\n", file=sys.stderr)
            failed.append(figure.name)
    return failed


def duration(figures: Sequence[Figure]) -> str:
    """Say how long some figures take."""
    seconds = sum(figure.seconds for figure in figures)
    return f"about {seconds} s" if seconds < 120 else f"about {seconds / 60:.0f} min"


def print_list(pages: Mapping[Figure, Path]) -> None:
    """Print the figures by page."""
    for page in dict.fromkeys(pages.values()):
        of_page = [figure for figure in pages if pages[figure] == page]
        print(f"{page.relative_to(ROOT)} ({duration(of_page)})")
        for figure in of_page:
            print(f"  {figure.name:<20}{duration([figure]):<14}{figure.command}")


def main() -> None:
    """Remake the figures that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a figure, or a page without its folder and .md"
    )
    parser.add_argument("--list", action="store_true", help="list them, and measure nothing")
    flags = parser.parse_args()
    try:
        pages = {figure: page_of(figure, DOCS) for figure in FIGURES}
    except FigureError as error:
        sys.exit(str(error))
    known = dict.fromkeys(name for f, page in pages.items() for name in (page.stem, f.name))
    if unknown := [name for name in flags.names if name not in known]:
        parser.error(f"there is no figure or page {unknown[0]!r}: choose of {', '.join(known)}")
    wanted = set(flags.names or known)
    chosen = {f: page for f, page in pages.items() if {f.name, page.stem} & wanted}

    if flags.list:
        print_list(chosen)
    elif failed := remake_all(list(chosen), DOCS):
        sys.exit(f"These figures failed, and are left as they were: {' '.join(failed)}")
    else:
        print("Done. Check the sentences that quote these figures, the README's too.")


if __name__ == "__main__":
    main()

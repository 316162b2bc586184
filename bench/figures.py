"""Rerun the published measurements, and rewrite their tables and plots in the documentation.

A figure is a command that prints Markdown. What it prints replaces the text between
`<!-- NAME -->` and `<!-- end -->` in its page. If it fails, its page and plot stay as they were.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
END = "<!-- end -->"


@dataclass(frozen=True)
class Figure:
    """One measurement, and its place in docs/."""

    name: str
    page: str
    command: str
    seconds: int  # roughly, on two idle cores
    caption: str | None = None  # if there is one, the command draws a plot when given --plot FILE
    show_command: bool = True

    @property
    def image(self) -> str:
        """Return the plot's path, from the page."""
        return f"images/{self.name.replace('_', '-')}.png"


def accuracy(name: str, seconds: int, caption: str | None = None) -> Figure:
    """Return a figure of the accuracy page, which gives one command for all."""
    command = f"python bench/accuracy_tables.py {name}"
    return Figure(name, "accuracy", command, seconds, caption, show_command=False)


FIGURES = (
    Figure(
        "shaped_links",
        "performance",
        "python bench/shaped_links.py",
        100,
        "Times of lpcoll's codecs and of the peers",
    ),
    Figure(
        "fast_links",
        "performance",
        "python bench/shaped_links.py --rate 10gbit --hosts 2 -n 21",
        30,
    ),
    Figure("long_link", "performance", "python bench/long_link.py --hosts 2 4", 200),
    Figure(
        "size_sweep",
        "performance",
        "python bench/size_sweep.py",
        200,
        "Speed against the peer, by size",
    ),
    Figure("size_scaling", "performance", "python bench/size_scaling.py", 90),
    Figure("many_ranks", "performance", "python bench/many_ranks.py", 40),
    Figure("auto_choice", "performance", "python bench/auto_choice.py", 130),
    Figure("thread_scaling", "performance", "python bench/thread_scaling.py", 20),
    Figure("codec_speed", "performance", "bench/codec_speed.sh", 20),
    Figure("prediction", "prediction", "python bench/prediction_check.py", 130),
    Figure("ddp_step", "pytorch", "python bench/ddp_step.py", 30),
    Figure("locked_memory", "rdma", "bench/locked_memory.sh", 40, show_command=False),
    accuracy("codecs", 200),
    accuracy("error_against_bits", 20, "Error against bits per value"),
    accuracy("tensors", 200),
    accuracy("algorithms", 5),
    accuracy("scale", 300),
    accuracy("tolerance", 5),
    accuracy("estimate", 5),
    accuracy("averaging", 10),
    accuracy("refinement", 5),
    accuracy("aps", 100),
    accuracy("accumulation", 10),
    Figure(
        "convergence",
        "choosing-a-codec",
        "bench/convergence/publish.sh",
        900,
        "Validation loss of each setting against exact training",
        show_command=False,
    ),
)


class FigureError(Exception):
    """A figure could not be made."""


def around(page: Path, name: str) -> tuple[str, str]:
    """Return a page's text before and after a figure's, markers included."""
    before, start, rest = page.read_text().partition(f"<!-- {name} -->\n")
    inside, end, after = rest.partition(END)
    if not end or re.search(r"^<!-- \w+ -->$", inside, re.MULTILINE):
        raise FigureError(f"{page.name} lacks `<!-- {name} -->`, or the `{END}` after it")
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
    page = docs / f"{figure.page}.md"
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
            parts.append(f"![{figure.caption}]({figure.image})")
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


def print_list(figures: Sequence[Figure]) -> None:
    """Print the figures by page."""
    for page in dict.fromkeys(figure.page for figure in figures):
        of_page = [figure for figure in figures if figure.page == page]
        print(f"{page} ({duration(of_page)})")
        for figure in of_page:
            print(f"  {figure.name:<20}{duration([figure]):<14}{figure.command}")


def main() -> None:
    """Remake the figures that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a figure, or a page's figures")
    parser.add_argument("--list", action="store_true", help="list them, and measure nothing")
    flags = parser.parse_args()
    known = dict.fromkeys(name for figure in FIGURES for name in (figure.page, figure.name))
    if unknown := [name for name in flags.names if name not in known]:
        parser.error(f"there is no figure or page {unknown[0]!r}: choose of {', '.join(known)}")
    chosen = [f for f in FIGURES if not flags.names or {f.name, f.page} & set(flags.names)]

    if flags.list:
        print_list(chosen)
    elif failed := remake_all(chosen, ROOT / "docs"):
        sys.exit(f"These figures failed, and are left as they were: {' '.join(failed)}")
    else:
        print("Done. Check the sentences that quote these figures, the README's too.")


if __name__ == "__main__":
    main()

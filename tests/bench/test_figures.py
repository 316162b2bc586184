"""`make figures`: its list matches the documentation, and it rewrites only what it measured."""

import re
import runpy
import shlex
from types import SimpleNamespace

import pytest
from launcher import ROOT

figures = SimpleNamespace(**runpy.run_path(str(ROOT / "bench/figures.py")))

PAGE = "Before\n<!-- one -->\nold\n<!-- end -->\nBetween\n<!-- two -->\nold\n<!-- end -->\nAfter\n"
DRAW = "import sys; open(sys.argv[2], 'w').write('new plot'); print('new table')"


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    (tmp_path / "images").mkdir()
    (tmp_path / "images/one.png").write_text("old plot")
    return tmp_path


def figure(name, code, **options):
    return figures.Figure(name, "page", shlex.join(["python", "-c", code]), 1, **options)


def test_markers_and_figures_match():
    marked = [
        (page.stem, name)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for name in re.findall(r"^<!-- (?!end )(\w+) -->$", page.read_text(), re.MULTILINE)
    ]
    assert sorted(marked) == sorted((entry.page, entry.name) for entry in figures.FIGURES)
    for page, name in marked:
        figures.around(ROOT / f"docs/{page}.md", name)


def test_every_plot_has_a_figure_and_every_figure_a_script():
    drawn = {ROOT / "docs" / entry.image for entry in figures.FIGURES if entry.caption}
    assert drawn == set(ROOT.glob("docs/images/*.png"))
    for entry in figures.FIGURES:
        assert (ROOT / re.search(r"bench/\S+", entry.command)[0]).is_file()


def test_a_figure_replaces_its_own_text_and_plot(docs):
    one = figure("one", DRAW, caption="A plot")
    assert figures.remake_all([one], docs) == []

    text = f"```sh\n{one.command}\n```\n\n![A plot](images/one.png)\n\nnew table"
    assert (docs / "page.md").read_text() == PAGE.replace("old", text, 1)
    assert (docs / "images/one.png").read_text() == "new plot"


@pytest.mark.parametrize(
    "broken",
    [
        figure("one", f"{DRAW}; sys.exit(1)", caption="A plot"),
        figure("one", "print('a table, but no plot')", caption="A plot"),
        figure("one", "pass"),
        figure("unmarked", "print('new table')"),
    ],
)
def test_a_failure_changes_nothing_and_the_others_go_on(docs, broken):
    two = figure("two", "print('new')", show_command=False)
    assert figures.remake_all([broken, two], docs) == [broken.name]

    assert (docs / "page.md").read_text() == PAGE.replace("two -->\nold", "two -->\nnew")
    assert (docs / "images/one.png").read_text() == "old plot"


def test_a_missing_end_marker_does_not_swallow_the_next_figure(docs):
    damaged = PAGE.replace("<!-- end -->\n", "", 1)
    (docs / "page.md").write_text(damaged)
    assert figures.remake_all([figure("one", "print('new')")], docs) == ["one"]
    assert (docs / "page.md").read_text() == damaged

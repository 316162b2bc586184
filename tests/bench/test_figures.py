"""`make figures`: its list matches the documentation, and it rewrites only what it measured."""

import re
import runpy
import shlex
from types import SimpleNamespace

import pytest
from harness import ROOT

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
    return figures.Figure(name, shlex.join(["python", "-c", code]), 1, **options)


def test_markers_and_figures_match():
    marked = [
        name
        for page in [ROOT / "README.md", *figures.DOCS.rglob("*.md")]
        for name in re.findall(r"^<!-- (?!end )(\w+) -->$", page.read_text(), re.MULTILINE)
    ]
    assert sorted(marked) == sorted(entry.name for entry in figures.FIGURES)
    for entry in figures.FIGURES:
        figures.around(figures.page_of(entry, figures.DOCS), entry.name)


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


def test_a_page_may_be_in_any_folder(docs):
    (docs / "guides").mkdir()
    page = (docs / "page.md").rename(docs / "guides/moved.md")
    assert figures.remake_all([figure("one", DRAW, caption="A plot")], docs) == []
    assert "![A plot](../images/one.png)" in page.read_text()
    assert (docs / "images/one.png").read_text() == "new plot"


def test_a_marker_in_two_pages_is_refused(docs):
    (docs / "copy.md").write_text(PAGE)
    with pytest.raises(figures.FigureError, match=r"found copy\.md and page\.md"):
        figures.remake(figure("one", "print('new')"), docs)

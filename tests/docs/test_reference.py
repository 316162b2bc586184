"""The reference that `make docs` has built names all that is public, and describes it."""

import ast
import re

import pytest
from bs4 import BeautifulSoup
from harness import ROOT

import lpcoll

PAGES = ROOT / "build/docs/html/docs/reference"


def described(page):
    """Return the names on a page of the reference that have some text below them."""
    html = BeautifulSoup((PAGES / f"{page}.html").read_text(), "html.parser")
    entries = {term["id"]: term.find_next_sibling("dd") for term in html.select("dt.sig[id]")}
    return {name for name, text in entries.items() if text.find("p", recursive=False)}


def public_names():
    """Read each public module's `__all__`, without importing the frameworks that it needs."""
    for path in (ROOT / "lpcoll").rglob("*.py"):
        parts = [
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ]
        if any(part.startswith("_") for part in parts):
            continue
        for names in re.findall(r"^__all__.* = (\[[^]]*\])", path.read_text(), re.MULTILINE):
            yield from (".".join([*parts, name]) for name in ast.literal_eval(names))


def test_every_public_name_is_described():
    names = set(public_names())
    assert {"lpcoll.allreduce", "lpcoll.horovod.allreduce"} <= names
    assert names - described("python") == set()


@pytest.mark.parametrize("name", ["Communicator", "ErrorFeedback", "Request"])
def test_every_public_method_is_described(name):
    members = [member for member in dir(getattr(lpcoll, name)) if not member.startswith("_")]
    assert {f"lpcoll.{name}.{member}" for member in members} - described("python") == set()


def test_every_function_and_type_of_the_header_is_described():
    header = (ROOT / "native/include/lpcoll.h").read_text()
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    names = {f"c.{name}" for name in re.findall(r"\blpcoll_\w+", code)}
    assert {"c.lpcoll_allreduce", "c.lpcoll_options"} <= names
    assert names - described("c") == set()


def test_the_table_has_exactly_the_variables_that_the_source_reads():
    sources = [ROOT / "CMakeLists.txt"]
    for folder in ("native", "binding", "preload", "lpcoll", "_lpcoll_torch"):
        files = (ROOT / folder).rglob("*")
        sources += [path for path in files if path.suffix in (".c", ".h", ".py", ".cmake")]
    text = "".join(path.read_text() for path in sources)
    read = set(re.findall(r'(?:"|ENV\{)(LPCOLL_[A-Z_]+)["}]', text))
    read -= set(re.findall(r"#define (\w+)", text))  # macros, which messages may name

    table = (ROOT / "docs/reference/environment.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(read)

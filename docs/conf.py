"""Sphinx's settings. `make docs` builds from the repository's root, so README.md is a page too."""

from sphinx.application import Sphinx

import lpcoll

project = "lpcoll"
release = lpcoll.__version__
extensions = ["breathe", "myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**.md", "tests/data/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3  # the anchors that GitHub makes, so that one link serves both

default_role = "py:obj"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
autodoc_typehints = "none"
autodoc_mock_imports = [
    "accelerate",
    "deepspeed",
    "horovod",
    "lightning",
    "pytorch_lightning",
    "transformers",
]

breathe_projects = {"lpcoll": "../build/docs/xml"}
breathe_default_project = "lpcoll"
breathe_default_members = ("members", "undoc-members")
breathe_domain_by_extension = {"h": "c"}

html_theme = "furo"
html_title = f"lpcoll {release}"
html_show_copyright = False


def skip_tuple_fields(app: object, what: str, name: str, member: object, *_: object) -> bool | None:
    """A named tuple's own docstring describes its fields."""
    return (member.__doc__ or "").startswith("Alias for field number") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip_tuple_fields)

"""Python programs that were written against the release, 59d8ee4, keep working."""

import builtins
import importlib.util
import inspect
import re
import sys
from pathlib import Path

import pytest
from harness import run_ranks
from launcher import run
from public_names import MODULES, describe

import lpcoll

RELEASE = Path(__file__).parent / "release"


def parse(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def released_names(module):
    lines = (RELEASE / "names.txt").read_text()
    lines = lines.replace("threads=None", "threads='auto'")  # None still means that default
    found = re.findall(rf"^{re.escape(module)} ([\w.]+)(\(.*\))?$", lines, re.MULTILINE)
    return {name: parse(parameters[1:-1]) if parameters else None for name, parameters in found}


def takes_every_call_of(old, new):
    """Whether the old parameters are as they were, and any others are optional and come later."""

    def in_order(signature):
        return [p for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]

    added = [p for name, p in new.parameters.items() if name not in old.parameters]
    return (
        in_order(new)[: len(in_order(old))] == in_order(old)
        and all(new.parameters.get(name) == p for name, p in old.parameters.items())
        and all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in added)
    )


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("x, root=0, *, out=None", True),
        ("x, root=0, tag=1, *, base=None, out=None, **options", True),
        ("array, root=0, *, out=None", False),
        ("x, tag=1, root=0, *, out=None", False),
        ("x, *, root=0, out=None", False),
        ("x, root=1, *, out=None", False),
        ("x, root=0", False),
        ("x, root=0, *, out=None, base", False),
    ],
)
def test_which_changes_of_a_signature_are_allowed(new, verdict):
    assert takes_every_call_of(parse("x, root=0, *, out=None"), parse(new)) == verdict


def describe_on_rank(store, rank, size, module):
    """In a process of its own, since an import may start MPI."""
    return describe(module)


@pytest.mark.parametrize(("module", "framework"), MODULES.items(), ids=MODULES)
def test_names_and_signatures(module, framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    released, (today,) = released_names(module), run_ranks(describe_on_rank, 1, module)
    assert released
    assert released.keys() - today.keys() == set()
    changed = [
        f"{name}{old} is now {today[name]}"
        for name, old in released.items()
        if old and not (today[name] and takes_every_call_of(old, today[name]))
    ]
    assert changed == []


def test_exceptions_are_caught_as_before():
    assert issubclass(lpcoll.Error, RuntimeError)
    assert issubclass(lpcoll.TimeoutError, builtins.TimeoutError)
    for error in (lpcoll.MismatchError, lpcoll.PeerError, lpcoll.TimeoutError):
        assert issubclass(error, lpcoll.Error)


def test_numpy_example():
    output = run(sys.executable, RELEASE / "examples/numpy_mpi4py.py", ranks=2).stdout
    losses = re.findall(r"loss (\S+), 8.25 bits per value", output)
    assert len(losses) == 3
    assert float(losses[-1]) < 1e-3 * float(losses[0])


def test_mpi4py_example():
    output = run(sys.executable, RELEASE / "examples/mpi4py_wrap.py", ranks=2).stdout
    error = re.fullmatch(r"relative error (\S+), bits per value 8.25\n", output)[1]
    assert 0.001 < float(error) < 0.01


def test_recovery_example():
    output = run(sys.executable, RELEASE / "examples/recover.py").stdout
    assert output.count("lost ranks [2]") == 3
    assert output.count("finished with the right weights") == 4

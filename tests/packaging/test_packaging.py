"""Each way to install gives a package that runs the benchmark away from the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import PATH, ROOT
from launcher import run

import lpcoll

pytestmark = pytest.mark.packaging

BUILD_SECONDS = 900
BENCHMARK = ["-m", "lpcoll.bench", "-e", "64K", "-n", "1"]
PASSED = "Every result passed its check."


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository with the files of this working tree, and nothing built."""
    folder = tmp_path_factory.mktemp("checkout")
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines()
    for name in (name for name in names if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=folder)
    return folder


def requirement(way, checkout, folder):
    if way == "folder":
        return checkout
    if way == "git":
        return f"git+file://{checkout}"
    run(
        sys.executable,
        "-m",
        "build",
        f"--{way}",
        "--outdir",
        folder,
        checkout,
        timeout=BUILD_SECONDS,
    )
    (archive,) = folder.iterdir()
    assert archive.name.startswith(f"lpcoll-{lpcoll.__version__}")
    return archive


@pytest.mark.parametrize("way", ["folder", "wheel", "sdist", "git"])
def test_installed_package_runs_the_benchmark(way, checkout, tmp_path, monkeypatch):
    if way != "folder":  # the optimizer takes most of a build's time, and one such build will do
        monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    needs_mpi = Path(shutil.which("mpirun", path=PATH)).is_relative_to(sys.prefix)
    source = requirement(way, checkout, tmp_path / "dist")
    run(python, "-m", "pip", "install", source, *["mpich"] * needs_mpi, timeout=BUILD_SECONDS)

    where = run(python, "-c", "import lpcoll; print(lpcoll.__file__)", cwd=tmp_path).stdout
    assert Path(where.strip()).is_relative_to(tmp_path / "venv")
    assert PASSED in run(python, *BENCHMARK, ranks=2, cwd=tmp_path).stdout


def test_make_bench_needs_neither_mpi_nor_cmake(checkout, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for path in Path("/usr/bin").iterdir():
        if not path.name.startswith(("mpi", "orte", "ompi", "cmake", "ctest", "ninja")):
            (programs / path.name).symlink_to(path)
    python = os.path.realpath(sys.executable)
    arguments = [f"PYTHON={python}", f"VENV={tmp_path / 'venv'}", "ARGS=-e 64K --compare mpi"]
    env = {"PATH": str(programs), "MAKEFLAGS": ""}
    output = run("make", "bench", *arguments, cwd=checkout, env=env, timeout=BUILD_SECONDS).stdout
    assert "4 ranks" in output
    assert "Baselines: MPICH" in output
    assert PASSED in output

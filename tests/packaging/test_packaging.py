"""Each way to install gives a package that runs the benchmark away from the checkout."""

import os
import re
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
PYTHON = os.path.realpath(sys.executable)
COMPILERS = r"(.*-)?(gcc|g\+\+|cc|c\+\+|c89|c99|clang.*|as|ld.*)(-\d+)?|mpic.*"
BUILD_TOOLS = r"cmake|ctest|ninja"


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


@pytest.fixture(scope="module")
def dist(checkout):
    run("make", "wheel", f"PYTHON={PYTHON}", cwd=checkout, timeout=BUILD_SECONDS)
    return checkout / "dist"


def path_without(folder, pattern):
    """Return a PATH with the system's programs, but for those whose names match."""
    folder.mkdir()
    for path in Path("/usr/bin").iterdir():
        if not re.fullmatch(pattern, path.name):
            (folder / path.name).symlink_to(path)
    return str(folder)


def new_environment(folder):
    """Return the Python of an environment that has no more than an MPI, if the system lacks one."""
    run(sys.executable, "-m", "venv", folder)
    if Path(shutil.which("mpirun", path=PATH)).is_relative_to(sys.prefix):
        run(folder / "bin/pip", "install", "mpich", timeout=BUILD_SECONDS)
    return folder / "bin/python"


def check_installation(python):
    environment = python.parents[1]
    where = run(python, "-c", "import lpcoll; print(lpcoll.__file__)", cwd=environment).stdout
    assert Path(where.strip()).is_relative_to(environment)
    assert PASSED in run(python, *BENCHMARK, ranks=2, cwd=environment).stdout


@pytest.mark.parametrize("way", ["folder", "sdist", "git"])
def test_installed_package_runs_the_benchmark(way, checkout, dist, tmp_path, monkeypatch):
    if way != "folder":  # the optimizer takes most of a build's time, and one such build will do
        monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")
    sdist = dist / f"lpcoll-{lpcoll.__version__}.tar.gz"
    source = {"folder": checkout, "sdist": sdist, "git": f"git+file://{checkout}"}[way]
    python = new_environment(tmp_path / "venv")
    run(python, "-m", "pip", "install", source, timeout=BUILD_SECONDS)
    check_installation(python)


def test_the_wheel_is_manylinux_has_the_kernels_and_needs_no_compiler(dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    assert wheel.name.startswith(f"lpcoll-{lpcoll.__version__}-cp310-abi3-manylinux_2_")
    verdict = run(dist.parent / "build/wheel-tools/bin/auditwheel", "show", wheel).stdout
    assert re.search(
        r'consistent with the following platform tag: "manylinux_', " ".join(verdict.split())
    )

    python = new_environment(tmp_path / "venv")
    env = {"PATH": path_without(tmp_path / "bin", f"{COMPILERS}|{BUILD_TOOLS}")}
    run(python, "-m", "pip", "install", wheel, env=env, timeout=BUILD_SECONDS)
    check_installation(python)
    built = run(python, "-m", "lpcoll.info", cwd=tmp_path).stdout
    assert "kernels: sm_80, sm_90, sm_100, sm_120 by CUDA 13" in built


@pytest.mark.parametrize(
    ("way", "missing"),
    [(0, f"{COMPILERS}|{BUILD_TOOLS}"), (1, BUILD_TOOLS)],
    ids=["wheel", "source"],
)
def test_the_guides_installation_with_no_internet(way, missing, dist, tmp_path):
    section = (ROOT / "docs/guides/install.md").read_text().partition("## With no internet")[2]
    script = re.findall(r"```sh\n(.*?)```", section, re.S)[way]
    connected, offline = re.split("# On the cluster.*", script)
    python = new_environment(tmp_path / "lpcoll-env")
    shutil.rmtree(dist.parent / "wheels", ignore_errors=True)
    options = {"cwd": dist.parent, "timeout": BUILD_SECONDS}

    run("sh", "-ec", connected, **options)
    env = {"PATH": path_without(tmp_path / "bin", missing), "HOME": str(tmp_path)}
    env |= {"SKBUILD_CMAKE_BUILD_TYPE": "None", "PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": ""}
    run("unshare", "--net", "--map-root-user", "sh", "-ec", offline, env=env, **options)

    check_installation(python)


def test_make_bench_needs_neither_mpi_nor_cmake(checkout, tmp_path):
    arguments = [f"PYTHON={PYTHON}", f"VENV={tmp_path / 'venv'}", "ARGS=-e 64K --compare mpi"]
    path = path_without(tmp_path / "bin", f"(mpi|orte|ompi).*|{BUILD_TOOLS}")
    env = {"PATH": path, "MAKEFLAGS": ""}
    output = run("make", "bench", *arguments, cwd=checkout, env=env, timeout=BUILD_SECONDS).stdout
    assert "4 ranks" in output
    assert "Baselines: MPICH" in output
    assert PASSED in output

"""The Python packages of the check: those that are installed, and wheels for the rest.

Run as a program, it downloads the wheels, for this machine or for another.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from . import ROOT

WHEELS = ROOT / "wheels"
THIS_PYTHON = "{}.{}".format(*sys.version_info)

# What pyproject.toml asks for, as far as the build and the GPU tests use it.
REQUIREMENTS = (
    "pip>=23.1",
    "scikit-build-core>=1.0",
    "setuptools",
    "cmake>=3.18",
    "cffi>=1.17",
    "numpy>=1.24",
    "ml_dtypes>=0.5",
    "pytest>=8",
    "pytest-timeout",
    "pytest-xdist",
)


def name_of(requirement: str) -> str:
    """Return a package's name as its wheel's file spells it."""
    return re.split("[>=<]", requirement)[0].replace("-", "_").lower()


def version_of(name: str) -> str | None:
    """Return the version of an installed package."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def unmet() -> list[str]:
    """Return the requirements that are not installed, or are too old."""

    def is_met(requirement: str) -> bool:
        name, least = name_of(requirement), requirement.partition(">=")[2]
        if name == "cmake" and shutil.which("cmake"):  # `-E cat` came with 3.18
            return not subprocess.run(
                ["cmake", "-E", "cat", os.devnull], capture_output=True
            ).returncode
        version = version_of(name)
        return version is not None and _numbers(version) >= _numbers(least)

    return [requirement for requirement in REQUIREMENTS if not is_met(requirement)]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def advice(wheels: Path) -> str | None:
    """Say which packages are neither installed nor in `wheels`, and how to get them."""
    there = {name_of(wheel.name.partition("-")[0]) for wheel in wheels.glob("*.whl")}
    if there.issuperset(names := [*map(name_of, unmet())]):
        return None
    arguments = f"--python {THIS_PYTHON} --machine {platform.machine()} {' '.join(names)}"
    return (
        f"{sys.executable} lacks {', '.join(unmet())}, and {wheels} has no wheel of "
        f"{', '.join(name for name in names if name not in there)}. In a checkout that has a "
        f'network, run `make check-gpu-wheels ARGS="{arguments}"`, and copy its wheels/ here'
    )


def make_environment(folder: Path, wheels: Path) -> None:
    """Make a new virtual environment, which also sees this Python's packages.

    What is installed into it leaves this Python as it is.
    """
    venv.create(folder, clear=True, symlinks=True)
    # Not system_site_packages, which would pass over a virtual environment that we are in.
    inherited = [path for path in sys.path if path and Path(path).resolve() != ROOT]
    pip = [str(wheel) for wheel in wheels.glob("pip-*.whl")]  # which runs without being installed
    own = folder / f"lib/python{THIS_PYTHON}/site-packages"
    Path(own, "inherited.pth").write_text("\n".join([*inherited, *pip, ""]))


def install_commands(python: Path, wheels: Path) -> list[list[str]]:
    """Return the commands that add the unmet requirements to an environment."""
    offline = ["--no-index", "--find-links", str(wheels)]
    return [[*pip_install(python), *offline, *wanted]] if (wanted := unmet()) else []


def pip_install(python: Path) -> list[str]:
    """Return pip's command, deaf to settings that would install elsewhere or look for a network."""
    return [str(python), "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]


def main() -> None:
    by_name = {name_of(requirement): requirement for requirement in REQUIREMENTS}
    parser = argparse.ArgumentParser("make check-gpu-wheels ARGS=", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=name_of, metavar="PACKAGE", help=f"of {', '.join(by_name)} (all)")
    add("--python", default=THIS_PYTHON, help="the GPU machine's version (%(default)s)")
    add("--machine", default=platform.machine(), help="its `uname -m` (%(default)s)")
    add("--wheels", default=WHEELS, metavar="FOLDER", help="where they go (wheels)")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(by_name):
        parser.error(f"the check needs no {', '.join(unknown)}: choose of {', '.join(by_name)}")
    wanted = [by_name[name] for name in flags.names or by_name]
    # pip reads markers for the Python that it runs on, and so would leave these out.
    if _numbers(flags.python) < [3, 11]:
        wanted += ["exceptiongroup", "tomli", "typing_extensions"]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{flags.machine}" for tag in tags]
    target = ["--only-binary=:all:", f"--python-version={flags.python}", *platforms]
    download = [sys.executable, "-m", "pip", "download", f"--dest={flags.wheels}"]
    sys.exit(subprocess.call([*download, *target, *wanted]))


if __name__ == "__main__":
    main()

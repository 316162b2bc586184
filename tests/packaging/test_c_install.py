"""`make install` gives a library that a plain MPI program can use."""

import os
import re

import pytest
from harness import ROOT
from launcher import require, run

import lpcoll


def test_install_holds_the_header_and_a_versioned_library(prefix):
    files = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if path.is_file()}
    assert files == {
        "include/lpcoll.h",
        "lib/liblpcoll.so",
        f"lib/liblpcoll.so.{lpcoll.__version__.split('.')[0]}",
        f"lib/liblpcoll.so.{lpcoll.__version__}",
        "lib/pkgconfig/lpcoll.pc",
    }


def test_library_exports_what_the_header_declares_and_nothing_else(prefix):
    require("nm")
    listing = run("nm", "-D", "--defined-only", prefix / "lib/liblpcoll.so").stdout
    exported = set(re.findall(r" [B-Z] (\w+)", listing))
    header = (prefix / "include/lpcoll.h").read_text()
    assert exported == set(re.findall(r"\b(lpcoll_\w+)\(", header))


def test_example_builds_through_pkg_config_and_runs(prefix, tmp_path):
    require("pkg-config", "mpicc")
    env = {
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "LD_LIBRARY_PATH": f"{prefix / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
    }
    assert run("pkg-config", "--modversion", "lpcoll", env=env).stdout.strip() == lpcoll.__version__
    flags = run("pkg-config", "--cflags", "--libs", "lpcoll", env=env).stdout.split()
    program = tmp_path / "allreduce_mpi"
    source = ROOT / "examples/allreduce_mpi.c"
    run("mpicc", "-std=c11", "-Wall", "-Wextra", "-Werror", source, *flags, "-lm", "-o", program)

    line = run(program, ranks=3, env=env).stdout
    bits, error = re.fullmatch(
        r"3 ranks, .*: (\S+) bits per value, .* error (\S+)\n", line
    ).groups()
    assert float(bits) == pytest.approx(8.25, abs=0.05)
    assert 0.001 < float(error) < 0.01

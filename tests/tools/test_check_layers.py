"""tools/check_layers.py, on small trees of sources."""

import sys

import pytest
from harness import ROOT, run

LAYERED = {
    "include/lpcoll.h": "#include <stdint.h>",
    "base/error.h": '#include "lpcoll.h"',
    "base/error.c": '#include "base/error.h"',
    "codec/codec.h": '#include "base/error.h"',
    "codec/tile.h": '#include "codec/codec.h"',
    "codec/kernels/loops.h": '#include "codec/tile.h"',
    "schedule/cost.h": "#include <sys/socket.h>",
    "api/comm.h": '#include "codec/tile.h"\n#include "schedule/cost.h"',
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    done = run(sys.executable, ROOT / "tools/check_layers.py", root)
    return done.returncode, done.stderr


def test_layered_sources_pass(tmp_path):
    assert check(tmp_path, LAYERED) == (0, "")


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("base/log.c", '\n#include "api/comm.h"', "base/log.c:2: includes api/comm.h, but api/ is"),
        ("base/log.c", '#include "../api/comm.h"', "api/ is above base/"),
        ("cuda/kernels.cu", "# include <api/comm.h>", "api/ is above cuda/"),
        ("codec/parse.c", '#include "schedule/cost.h"', "schedule/ is beside codec/"),
        ("misc/util.h", "", "misc is in no layer"),
        ("codec/codec.c", '#include "tile.h"', "codec/tile.h:1: includes codec/codec.h"),
        ("codec/tile.c", '#include "codec/kernels/loops.h"', "a cycle of modules"),
    ],
)
def test_a_violation_is_named(tmp_path, name, text, complaint):
    status, output = check(tmp_path, {**LAYERED, name: text})
    assert status == 1
    assert complaint in output


def test_a_folder_without_sources_fails(tmp_path):
    assert check(tmp_path, {}) == (1, f"{tmp_path} has no C sources\n")

"""C programs that were built against the header of the release, 59d8ee4, run on today's library."""

import re
from pathlib import Path

from launcher import require, run

import lpcoll

RELEASE = Path(__file__).parent / "release"
WHOLE_API = Path(__file__).with_name("whole_api.c")
STRICT = ["-std=gnu11", "-Wall", "-Wextra", "-Werror"]

HEADER = re.sub(r"/\*.*?\*/", "", (RELEASE / "include/lpcoll.h").read_text(), flags=re.DOTALL)
PROTOTYPES = {m[1]: m[0] for m in re.finditer(r"^\w[\w *]*\b(lpcoll_\w+)\([^;]*;", HEADER, re.M)}
CONSTANTS = [*re.findall(r"(LPCOLL_\w+) = ", HEADER), "LPCOLL_MAX_RANKS"]
FIELDS = {
    struct: re.findall(r"(\w+)(?:\)\(.*\))?;", body)
    for body, struct in re.findall(r"struct \w+ \{(.*?)\} (\w+);", HEADER, re.DOTALL)
}


def run_on_today(source, prefix, folder):
    require("mpicc")
    program, library = folder / "program", prefix / "lib/liblpcoll.so.0"
    flags = [*STRICT, f"-I{RELEASE / 'include'}", f"-Wl,-rpath,{library.parent}"]
    run("mpicc", *flags, source, library, "-lm", "-o", program)
    return run(program, ranks=3).stdout


def test_example(prefix, tmp_path):
    line = run_on_today(RELEASE / "examples/allreduce_mpi.c", prefix, tmp_path)
    pattern = r"3 ranks, direct over shm: 8.25 bits per value, relative error (\S+)\n"
    assert 0.001 < float(re.fullmatch(pattern, line)[1]) < 0.01


def test_program_that_uses_the_whole_api(prefix, tmp_path):
    words = set(re.findall(r"\w+", WHOLE_API.read_text()))
    assert words >= {*PROTOTYPES, *(field for fields in FIELDS.values() for field in fields)}
    assert run_on_today(WHOLE_API, prefix, tmp_path) == f"passed on lpcoll {lpcoll.__version__}\n"


def test_library_exports_each_function_under_its_old_symbol_version(prefix):
    require("objdump")
    listing = run("objdump", "-T", prefix / "lib/liblpcoll.so.0").stdout
    assert len(PROTOTYPES) == 34
    assert set(re.findall(r"\bLPCOLL_0\)?\s+(\w+)", listing)) >= set(PROTOTYPES)


def binary_interface(include, folder):
    """Return the numbers that a compiler takes from a header. Changed prototypes do not compile."""
    require("cc")
    expressions = [*CONSTANTS, "sizeof(lpcoll_array)"]  # that struct has no size, so cannot grow
    for struct, fields in FIELDS.items():
        expressions += [f"offsetof({struct}, {field})" for field in fields]
        expressions += [f"sizeof((({struct} *)0)->{field})" for field in fields]
    statements = "".join(f'printf("%ld\\n", (long){expression});\n' for expression in expressions)
    lines = ["#include <stdio.h>", "#include <lpcoll.h>", *PROTOTYPES.values()]
    (folder / "numbers.c").write_text("\n".join([*lines, f"int main(void) {{ {statements} }}"]))
    run("cc", *STRICT, f"-I{include}", "numbers.c", "-o", "numbers", cwd=folder)
    return dict(zip(expressions, run(folder / "numbers").stdout.split(), strict=True))


def test_header_keeps_the_constants_offsets_and_prototypes(prefix, tmp_path):
    assert (len(CONSTANTS), [len(fields) for fields in FIELDS.values()]) == (33, [6, 14, 8])
    released = binary_interface(RELEASE / "include", tmp_path)
    assert binary_interface(prefix / "include", tmp_path) == released

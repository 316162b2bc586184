"""Write the C source of the cffi module: generate.py OUTPUT

The module has all of lpcoll.h and of the headers in this folder, and the private declarations that
exports.txt names.
"""

import re
import sys
from pathlib import Path

from cffi import FFI

BINDING = Path(__file__).resolve().parent
NATIVE = BINDING.parent / "native"

OTHERS = """
void free(void *);
extern "Python" int on_allgather(void *, const void *, void *, size_t);
extern "Python" int on_interrupted(void *);
extern "Python" void on_log(void *, lpcoll_log_level, const char *);
"""


def declarations(header: Path) -> str:
    """Return a header without the preprocessor lines that cffi cannot read."""
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", header.read_text(), flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ \d+$).*", "", text, flags=re.MULTILINE)


def find(name: str, headers: dict[Path, str]) -> tuple[Path, str]:
    """Return the header that declares a type, a constant, a function or a variable, and how."""
    forms = (
        rf"^{name} \{{(?:[^\n]*|.*?\n)\}};",
        rf"^#define {name} \d+$",
        rf"^\w[\w *]*\b{name}(?:\([^;{{]*\))?;",
    )
    for header, text in headers.items():
        if found := re.search("|".join(forms), text, flags=re.MULTILINE | re.DOTALL):
            return header, found[0]
    sys.exit(f"exports.txt names {name}, which no header in {NATIVE} declares")


def main(output: str) -> None:
    """Generate the module's source."""
    whole = [NATIVE / "include/lpcoll.h", *sorted(BINDING.glob("*.h"))]
    private = {header: header.read_text() for header in sorted(NATIVE.rglob("*.h"))}
    names = re.findall(r"^\w.*", (BINDING / "exports.txt").read_text(), flags=re.MULTILINE)
    exports = [(header, declarations(header)) for header in whole]
    exports += [find(name, private) for name in names]

    ffi = FFI()
    ffi.cdef("\n".join(text for _, text in exports) + OTHERS)
    included = dict.fromkeys(header for header, _ in exports)
    ffi.set_source("_lpcoll", "".join(f'#include "{header}"\n' for header in included))
    ffi.emit_c_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

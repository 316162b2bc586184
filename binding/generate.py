"""Write the C source of the cffi module: generate.py OUTPUT HEADER...

The headers are the public one and those in this folder, which repeat the few private
declarations that the package needs. Each includes the original, so the compiler checks it.
"""

import re
import sys
from pathlib import Path

from cffi import FFI

CALLBACKS = """
extern "Python" int on_allgather(void *, const void *, void *, size_t);
extern "Python" int on_interrupted(void *);
extern "Python" void on_log(void *, lpcoll_log_level, const char *);
"""


def declarations(header: Path) -> str:
    """Return a header without the preprocessor lines that cffi cannot read."""
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", header.read_text(), flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ \d+$).*", "", text, flags=re.MULTILINE)


def main(output: str, *headers: str) -> None:
    """Generate the module's source."""
    ffi = FFI()
    for header in headers:
        ffi.cdef(declarations(Path(header)))
    ffi.cdef(CALLBACKS)
    ffi.set_source("_lpcoll", "".join(f'#include "{header}"\n' for header in headers))
    ffi.emit_c_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

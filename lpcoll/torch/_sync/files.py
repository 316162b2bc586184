"""Writing a file so that a reader sees all of it or none."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, data: memoryview) -> None:
    """Write under a hidden name in the same folder, and rename that once it is on the disk."""
    draft = path.with_name(f".lpcoll-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        draft.unlink(missing_ok=True)

"""A key-value store for the rendezvous of test ranks."""

import os
import time
import urllib.parse
from pathlib import Path

from harness.constants import DEADLINE


class DirectoryStore:
    """The part of torch's Store that lpcoll uses, in a directory. `get` waits for its key."""

    def __init__(self, path):
        self.path = Path(path)

    def _file(self, key):
        return self.path / urllib.parse.quote(key, safe="")

    def set(self, key, value):
        draft = self.path / f".draft{os.getpid()}-{time.monotonic_ns()}"
        draft.write_bytes(value.encode() if isinstance(value, str) else value)
        draft.replace(self._file(key))

    def get(self, key):
        deadline = time.monotonic() + DEADLINE
        while not self.check([key]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"nobody set {key!r}")
            time.sleep(0.002)
        return self._file(key).read_bytes()

    def check(self, keys):
        return all(self._file(key).exists() for key in keys)

    def after_rendezvous(self, action):
        """Call `action` once this rank, which is not rank 0, has read all ranks' addresses."""
        get = self.get

        def get_and_act(key):
            value = get(key)
            if key.endswith("/all") and value != b"none yet":
                action()
            return value

        self.get = get_and_act

    def barrier(self, name, rank, size):
        """Wait for all ranks without lpcoll's help. Each name serves once."""
        self.set(f"{name}/{rank}", b"")
        for peer in range(size):
            self.get(f"{name}/{peer}")

"""The path by which old pickles name `Compression`."""

from lpcoll.torch import Compression

__all__ = ["Compression"]

"""Compressed gradients under DeepSpeed's ZeRO."""

from lpcoll.deepspeed._engine import ZeroCompression, compress

__all__ = ["ZeroCompression", "compress"]

for _name in __all__:  # messages then name the public path
    globals()[_name].__module__ = __name__

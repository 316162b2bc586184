"""Arrays on NVIDIA GPUs. Nothing here is public: pass such arrays to the usual calls."""

__all__: list[str] = []

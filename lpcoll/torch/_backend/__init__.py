"""The `"lpcoll"` backend of `torch.distributed`."""

"""Compressed gradients and weights under DDP and FSDP."""

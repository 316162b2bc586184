"""What the PyTorch and Horovod adapters share."""

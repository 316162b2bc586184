"""The arrays that lpcoll takes, on the host and on GPUs."""

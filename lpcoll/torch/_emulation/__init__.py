"""Number formats and many ranks in one process: emulated, or for int8 on the integer units."""

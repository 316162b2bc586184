"""Number formats and many ranks, emulated in one process."""

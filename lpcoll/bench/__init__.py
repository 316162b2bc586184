"""The benchmark, run as `python -m lpcoll.bench`. Its command line is public, its modules not."""

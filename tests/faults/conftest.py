# `make test-faults` and `make test-large-jobs` run this folder.
collect_ignore = ["slow"]

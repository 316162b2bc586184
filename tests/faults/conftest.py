# `make test-faults` names this folder.
collect_ignore = ["slow"]

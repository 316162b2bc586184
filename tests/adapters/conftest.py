# `make test-horovod` and `make test-trainers` run frameworks/, and launchers run on_ranks/.
collect_ignore = ["frameworks", "on_ranks"]

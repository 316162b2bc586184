# A real Slurm, which tools/slurmlab unpacks from Debian's packages. It needs root and Open MPI.

.PHONY: test-slurm

test-slurm: build $(VENV)/.extra-test $(VENV)/.extra-torch ## Run the guide's sbatch script and other jobs under Slurm
	tools/with-mpich true  # installs it, since the nodes cannot reach PyPI
	python -m pytest tests/slurm $(ARGS)

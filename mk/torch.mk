# The least that the extras of pyproject.toml allow, and the newest that has been tried.
TORCH_VERSIONS ?= 2.9.0 2.16.0

.PHONY: test-torch test-torch-versions torch-tests

test-torch: build $(VENV)/.extra-test $(VENV)/.extra-torch ## Run PyTorch's own backend tests, launchers and examples
	python -m pytest tests/pytorch -m torch_slow $(ARGS)

test-torch-versions: ## Test the adapters on the least and the newest PyTorch [TORCH_VERSIONS=2.12.1]
	$(MAKE) --keep-going $(TORCH_VERSIONS:%=test-torch-version-%)

# These tests run on the CPU, so the kernels are not compiled again.
test-torch-version-%:
	LPCOLL_CUDA=OFF $(MAKE) VENV=build/torch-$* MODULE_BUILD=build/torch-$*/module \
	    ADAPTER_TORCH=torch==$* torch-tests test-trainers

torch-tests: build $(VENV)/.extra-test $(VENV)/.trainers
	python -m pytest tests/pytorch tests/adapters tests/arrays -m '' $(ARGS)

.PHONY: test-torch

test-torch: build $(VENV)/.extra-test $(VENV)/.extra-torch ## Run PyTorch's own backend tests, launchers and examples
	python -m pytest tests/pytorch -m torch_slow $(ARGS)

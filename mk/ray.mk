# A real Ray, in a network namespace with no way out. It needs root.

RAY := ray==2.60.0

.PHONY: test-ray

test-ray: build $(VENV)/.extra-test $(VENV)/.ray ## Run the Ray example, on an emulated host
	python -m pytest tests/ray_cluster

$(VENV)/.ray: mk/ray.mk | $(VENV)/.created
	$(PIP) $(RAY)
	@touch $@

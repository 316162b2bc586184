# The adapters, against the real frameworks. A framework that is missing fails these tests.

ADAPTER_TORCH := torch==2.13.0
TRAINERS := accelerate==1.16.0 lightning==2.6.6 transformers==5.27.1
CONVERGENCE := bench/convergence
# `make test` skips the check of an adapter's public names if its framework is missing.
NAMES_OF = 'tests/compat/test_release_python.py::test_names_and_signatures[lpcoll.$(1)]'

.PHONY: test-horovod test-trainers convergence

test-horovod: build $(VENV)/.extra-test $(VENV)/.horovod ## Test against Horovod, built once
	python -m pytest tests/adapters/frameworks/test_horovod.py $(call NAMES_OF,horovod)

test-trainers: build $(VENV)/.extra-test $(VENV)/.trainers ## Test Trainer, Accelerate, Lightning, and WeightSync's example
	python -m pytest tests/adapters/frameworks/test_trainers.py \
	    tests/adapters/frameworks/test_weight_sync_example.py tests/adapters/frameworks/test_local_steps.py \
	    $(foreach module,accelerate lightning transformers,$(call NAMES_OF,$(module)))

convergence: build $(VENV)/.extra-plot $(VENV)/.trainers ## Repeat the convergence study, in build/convergence
	mkdir -p build/convergence
	python $(CONVERGENCE)/run.py build/convergence/results.jsonl
	python $(CONVERGENCE)/report.py build/convergence/results.jsonl --plot build/convergence/plot.png

$(VENV)/.horovod: tools/build-horovod mk/adapters.mk | $(VENV)/.created $(NEED_CMAKE)
	$(PIP) $(ADAPTER_TORCH) packaging wheel
	wheel=$$(JOBS=$(JOBS) tools/build-horovod $(BIN)/python) && $(PIP) $(ADAPTER_TORCH) "$$wheel"
	@touch $@

$(VENV)/.trainers: mk/adapters.mk | $(VENV)/.created
	$(PIP) $(ADAPTER_TORCH) $(TRAINERS)
	@touch $@

# The GPU path, checked on a GPU and without one. It needs nvcc; test-cuda also needs clang.

.PHONY: check-gpu check-gpu-wheels test-cuda test-kernels

# The caller's own Python, which has PyTorch, rather than that of $(VENV).
OWN_PYTHON = PATH="$${PATH\#$(BIN):}" $(PYTHON)

check-gpu: ## Build, test and time on this machine's GPU, with no network [ARGS="--help"]
	@$(OWN_PYTHON) -m tools.check_gpu $(ARGS)

check-gpu-wheels: ## Download what check-gpu may lack, into wheels/ [ARGS="--python 3.12"]
	$(OWN_PYTHON) -m tools.check_gpu.packages $(ARGS)

test-cuda: test-kernels build $(VENV)/.extra-test $(VENV)/.extra-torch c-tests ## Check the CUDA kernels, and GPU arrays on a stand-in driver
	python -c 'import torch'  # or its tests would be skipped
	if nvidia-smi -L >/dev/null 2>&1; then python -c 'import cupy' 2>/dev/null || $(PIP_PROJECT) '.[cupy]'; fi
	cd build/c && ctest --output-on-failure --no-tests=error --tests-regex cuda
	python -m pytest tests/cuda $(ARGS)

test-kernels: $(NEED_CMAKE)
	$(call cmake_build,build/c,-DLPCOLL_TESTS=ON,test_kernels test_jobs)
	$(PYTHON) tests/kernels/check_compiled.py build/c/cuda
	build/c/tests/kernels/test_kernels
	build/c/tests/kernels/test_jobs
	$(call cmake_build,build/sanitize-address,$(SANITIZED) \
	    -DCMAKE_C_FLAGS='-gline-tables-only $(SANITIZE_address)',test_kernels test_jobs)
	build/sanitize-address/tests/kernels/test_kernels 2
	build/sanitize-address/tests/kernels/test_jobs

# The GPU path, checked without a GPU. It needs nvcc, and clang for the sanitizers.

.PHONY: test-cuda test-kernels

test-cuda: test-kernels build $(VENV)/.extra-test $(VENV)/.extra-torch c-tests ## Check the CUDA kernels, and GPU arrays on a stand-in driver
	python -c 'import torch'  # or its tests would be skipped
	if nvidia-smi -L >/dev/null 2>&1; then python -c 'import cupy' 2>/dev/null || $(PIP_PROJECT) '.[cupy]'; fi
	cd build/c && ctest --output-on-failure --no-tests=error --tests-regex cuda
	python -m pytest tests/cuda $(ARGS)

test-kernels: $(NEED_CMAKE)
	$(call cmake_build,build/c,-DLPCOLL_TESTS=ON,test_kernels)
	$(PYTHON) tests/kernels/check_compiled.py build/c/cuda
	build/c/tests/kernels/test_kernels
	$(call cmake_build,build/sanitize-address,$(SANITIZED) \
	    -DCMAKE_C_FLAGS='-gline-tables-only $(SANITIZE_address)',test_kernels)
	build/sanitize-address/tests/kernels/test_kernels 2

# The GPU path, checked without a GPU. It needs nvcc, and clang for the sanitizers.

.PHONY: test-cuda test-kernels

test-cuda: test-kernels build $(VENV)/.extra-test c-tests ## Check the CUDA kernels, and GPU arrays on a stand-in driver
	python -m pytest tests/cuda $(ARGS)

test-kernels: $(NEED_CMAKE)
	$(call cmake_build,build/c,-DLPCOLL_TESTS=ON,test_kernels)
	$(PYTHON) tests/kernels/check_compiled.py build/c/cuda
	build/c/tests/kernels/test_kernels
	$(call cmake_build,build/sanitize-address,$(SANITIZED) \
	    -DCMAKE_C_FLAGS='-gline-tables-only $(SANITIZE_address)',test_kernels)
	build/sanitize-address/tests/kernels/test_kernels 2

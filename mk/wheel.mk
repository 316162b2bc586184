# The files of a release. Its tools, nvcc included, get an environment of their own.

WHEEL_TOOLS := build/wheel-tools
# nvcc does not pin its own parts, and its assembler refuses the output of a later front end.
WHEEL_NVCC := nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
# The oldest C library that the wheel must run on, as a tag: auto takes the oldest that it can.
# Only make's command line sets it, since many environments have a PLATFORM of their own.
PLATFORM := auto

.PHONY: wheel

wheel: $(WHEEL_TOOLS)/.installed ## Build a manylinux wheel with the CUDA kernels, and the sdist, in dist/
	rm -rf build/wheel
	LPCOLL_CUDA=ON CUDA_HOME="$$(echo "$(abspath $(WHEEL_TOOLS))"/lib/python*/site-packages/nvidia/cu13)" \
	    $(WHEEL_TOOLS)/bin/python -m build --outdir build/wheel
	PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" \
	    auditwheel repair --plat $(PLATFORM) --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

$(WHEEL_TOOLS)/.installed: mk/wheel.mk
	$(PYTHON) -m venv --clear $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install --quiet --disable-pip-version-check \
	    auditwheel==6.8.2 build patchelf $(WHEEL_NVCC)
	@touch $@

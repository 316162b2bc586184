# Python and a C compiler are enough: the rest goes into a virtual environment. See `make help`.

PYTHON ?= python3
VENV ?= .venv
PREFIX ?= /usr/local
RANKS ?= 4
ARGS ?=
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
MODULE_BUILD := build/python
PIP_PROJECT := $(PIP) --no-build-isolation --config-settings=build-dir=$(MODULE_BUILD) --editable

# PyPI stands in for what the system lacks. `cmake -E cat` came with 3.18, the oldest that will do.
NEED_CMAKE := $(shell cmake -E cat Makefile >/dev/null 2>&1 || echo $(BIN)/cmake)
NEED_MPI := $(shell command -v mpirun >/dev/null || echo $(BIN)/mpirun)

export PATH := $(BIN):$(PATH)
MAKEFLAGS += --no-print-directory

MODULE_SOURCES := pyproject.toml CMakeLists.txt $(shell find native binding -not -path '*__pycache__*')
C_FILES = $(shell find native binding preload tests tools bench examples -name '*.[ch]' \
    -not -path 'tests/compat/release/*')
SHELL_SCRIPTS = $(shell grep -rlE '^\#!.*\b(ba)?sh$$' .ci tools bench)

# $(call cmake_build,FOLDER,OPTIONS,TARGET)
define cmake_build
cmake -S . -B $(1) --log-level=WARNING -DCMAKE_TARGET_MESSAGES=OFF $(2)
cmake --build $(1) --parallel $(JOBS) --target $(3)
endef

.PHONY: help build bench compare-release test test-packaging test-rdma test-container library \
    install lint format clean c-tests
# Two runs of pip must not share one environment. The compiler still runs in parallel.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

build: $(VENV)/.module $(NEED_MPI) ## Build the Python package and install it in .venv

bench: build ## Run the benchmark on this machine [RANKS=4] [ARGS="--compare mpi"]
	@env $$(cat tools/open-mpi-anywhere.env) mpirun -n $(RANKS) python -m lpcoll.bench $(ARGS)

compare-release: build ## Time this tree beside a release, in 2 minutes [ARGS="--commit HEAD~1"]
	python bench/compare_release.py $(ARGS)

test: build $(VENV)/.extra-test c-tests ## Run the C and Python tests [ARGS="-k codec"]
	cd build/c && ctest --output-on-failure --parallel $(JOBS)
	python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-packaging: build $(VENV)/.extra-test ## Install from a folder, wheel, sdist and git URL, and with no network
	python -m pytest -m packaging

test-rdma: build $(VENV)/.extra-test c-tests ## Test verbs on Soft-RoCE, in a QEMU guest
	tools/test-rdma $(ARGS)

test-container: build $(VENV)/.extra-test c-tests ## Build the image and run it in that guest
	tools/test-container

library: $(NEED_CMAKE) ## Build liblpcoll, in build/c
	$(call cmake_build,build/c,,lpcoll)

install: library ## Install header, library and pkg-config file [PREFIX=/usr/local] [DESTDIR=]
	DESTDIR="$(DESTDIR)" cmake --install build/c --prefix "$(PREFIX)"

lint: build $(VENV)/.extra-dev ## Check style, types, layers and compiler warnings
	ruff check
	ruff format --check
	mypy
	lint-imports --no-cache
	python tools/check_layers.py native
	shellcheck $(SHELL_SCRIPTS)
	@clang-format --dry-run --Werror $(C_FILES)
	$(call cmake_build,build/lint,-DLPCOLL_TESTS=ON -DLPCOLL_WERROR=ON,all)
	sed -i -E 's/-fsched[a-z-]+|-mstringop[a-z=-]+//g' build/lint/compile_commands.json  # only GCC's
	find native -name '*.c' | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p build/lint
	printf '%s\n' binding/shortcut/*.c | xargs -P $(JOBS) -I {} clang-tidy --quiet {} -- -std=c11 \
	    -D_GNU_SOURCE -DPy_LIMITED_API=0x030A0000 -Ibinding -Inative -Inative/include \
	    -isystem "$$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
	$(MAKE) lint-mpi

format: $(VENV)/.extra-dev ## Format the C and Python sources
	ruff check --select I --fix
	ruff format
	@clang-format -i $(C_FILES)

clean: ## Remove what was built, but keep .venv
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache $(VENV)/.module

c-tests: $(NEED_CMAKE)
	$(call cmake_build,build/c,-DLPCOLL_TESTS=ON,all)

include $(wildcard mk/*.mk)

# With the build back end installed once, a rebuild is incremental and needs no network.
$(VENV)/.created:
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=23.1' 'scikit-build-core>=1.0' 'cffi>=1.17' setuptools
	@touch $@

$(VENV)/.module: $(MODULE_SOURCES) | $(VENV)/.created $(NEED_CMAKE)
	$(PIP_PROJECT) .
	@touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.created $(NEED_CMAKE)
	$(PIP_PROJECT) '.[$*]'
	@touch $@

$(BIN)/cmake: | $(VENV)/.created
	$(PIP) cmake

$(BIN)/mpirun: | $(VENV)/.created
	$(PIP) mpich

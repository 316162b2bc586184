# liblpcoll-mpi.so, which unedited MPI programs preload. It is built for one MPI: that of MPICC.

MPICC ?= mpicc
MPI_BUILD ?= build/mpi

PRELOAD_SOURCES := $(wildcard preload/*.c)
PRELOAD_FLAGS := -std=gnu11 -D_GNU_SOURCE -I$(abspath native/include) \
    -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes

.PHONY: mpi-library install-mpi test-mpi lint-mpi

# It is always compiled afresh, since the same MPICC may now be another MPI's. MPICC does not link
# it: the library finds the program's MPI when it runs.
mpi-library: $(NEED_CMAKE) ## Build build/mpi/liblpcoll-mpi.so, for unedited MPI programs [MPICC=mpicc]
	@command -v $(firstword $(MPICC)) >/dev/null || \
	    { echo "there is no $(MPICC); name your MPI's compiler with MPICC=" >&2; exit 1; }
	$(call cmake_build,build/c,,lpcoll_static)
	mkdir -p $(MPI_BUILD)
	for source in $(PRELOAD_SOURCES); do \
	    $(MPICC) $(PRELOAD_FLAGS) -O2 -fPIC $(CFLAGS) -c $$source \
	        -o $(MPI_BUILD)/$$(basename $$source .c).o || exit; \
	done
	$(CC) -shared $(LDFLAGS) -o $(MPI_BUILD)/liblpcoll-mpi.so -Wl,-soname,liblpcoll-mpi.so \
	    -Wl,--version-script=preload/exports.map -Wl,-z,defs \
	    $(PRELOAD_SOURCES:preload/%.c=$(MPI_BUILD)/%.o) build/c/liblpcoll_static.a -pthread -ldl -lm

install-mpi: mpi-library ## Build and install it [MPICC=mpicc] [PREFIX=/usr/local] [DESTDIR=]
	install -D $(MPI_BUILD)/liblpcoll-mpi.so "$(DESTDIR)$(PREFIX)/lib/liblpcoll-mpi.so"

test-mpi: build $(VENV)/.extra-test ## Test it under Open MPI and MPICH, with C, Fortran and mpi4py
	python -m pytest tests/preload $(ARGS)

# Open MPI's handles are pointers. MPICH's are integers, and it has the functions of MPI 4.1.
# Each MPI has its own names for the parameters.
lint-mpi: $(VENV)/.extra-dev
	for with in env tools/with-mpich; do \
	    $$with mpicc $(PRELOAD_FLAGS) -Werror -fsyntax-only $(PRELOAD_SOURCES) || exit; \
	    headers=$$($$with mpicc -show | grep -oE -- ' -I[^ ]+' | sed 's/-I/-isystem /' | xargs); \
	    printf '%s\n' $(PRELOAD_SOURCES) | xargs -P $(JOBS) -I {} clang-tidy --quiet \
	        --header-filter=preload/ --checks=-readability-inconsistent-declaration-parameter-name \
	        {} -- $(PRELOAD_FLAGS) $$headers || exit; \
	done

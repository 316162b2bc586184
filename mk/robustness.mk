# Faults, sanitizers, fuzzing and the soak. The sanitizers and libFuzzer are clang's.

FUZZ_SECONDS ?= 10
SOAK_CALLS ?= 100000
SOAK_CYCLES ?= 1000
SOAK_KILLS ?= 100
SOAK_FAULT_MINUTES ?= 20

FUZZ_TARGETS := fuzz-codec_string fuzz-payload fuzz-lossless fuzz-frames
FUZZ_codec_string := -max_len=160 -dict=tests/fuzz/codec_string.dict
FUZZ_payload := -max_len=4096 tests/data/payloads
FUZZ_lossless := -max_len=2048 -len_control=0
FUZZ_frames := -max_len=256

SANITIZED := -DLPCOLL_TESTS=ON -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None
SANITIZE_address := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE_thread := -O0 -fsanitize=thread
# The other tests have one thread, in which ThreadSanitizer can find nothing.
SANITIZED_TESTS_thread := --tests-regex 'engine|transport|p2p_turns|grow'

LARGE_JOB_TESTS := tests/faults/slow/test_large_jobs.py

.PHONY: test-faults test-large-jobs test-sanitizers sanitize-address sanitize-thread fuzz fuzzers \
    $(FUZZ_TARGETS) soak test-soak

test-faults: build $(VENV)/.extra-test ## Test faults, recovery, limits, 64 ranks and 2^31 elements
	python -m pytest --numprocesses 2 --dist loadfile tests/faults --ignore $(LARGE_JOB_TESTS)

test-large-jobs: build $(VENV)/.extra-test c-tests ## Test groups of hosts and late links, on up to 137 ranks
	python -m pytest $(LARGE_JOB_TESTS)
	python -m pytest -m many_ranks tests/collectives tests/simulator
	build/c/test_schedule largest

test-sanitizers: sanitize-address sanitize-thread ## Run the C tests under ASan, UBSan and TSan

sanitize-address sanitize-thread: sanitize-%: $(NEED_CMAKE)
	$(call cmake_build,build/$@,$(SANITIZED) -DCMAKE_C_FLAGS='-gline-tables-only $(SANITIZE_$*)',all)
	cd build/$@ && ctest --output-on-failure --parallel $(JOBS) $(SANITIZED_TESTS_$*)

fuzz: $(FUZZ_TARGETS) ## Fuzz codec strings, payloads, lossless tiles and frames [FUZZ_SECONDS=10]

fuzzers: $(NEED_CMAKE)
	cmake -S tests/fuzz -B build/fuzz --log-level=WARNING -DCMAKE_C_COMPILER=clang
	cmake --build build/fuzz --parallel $(JOBS)

# The corpus grows from run to run. An input that fails is left beside it.
$(FUZZ_TARGETS): fuzz-%: fuzzers
	mkdir -p build/fuzz/corpus/$*
	build/fuzz/fuzz_$* -seed=1 -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 \
	    -artifact_prefix=build/fuzz/ build/fuzz/corpus/$* $(FUZZ_$*)

soak: build $(VENV)/.extra-test ## Run mixed calls, open-and-close cycles, kills and network faults [ARGS="--seed 7"]
	PYTHONPATH=tests/support python tests/faults/soak.py --calls $(SOAK_CALLS) --cycles $(SOAK_CYCLES) \
	    --kills $(SOAK_KILLS) --fault-minutes $(SOAK_FAULT_MINUTES) $(ARGS)

test-soak: ## Run a short soak with a fixed seed
	$(MAKE) soak SOAK_CALLS=4000 SOAK_CYCLES=100 SOAK_KILLS=6 SOAK_FAULT_MINUTES=0.5 ARGS="--seed 1"

# The tests that `make test` leaves out. ARGS go to pytest.

.PHONY: test-adapters test-manual
.PHONY: test-slow test-chaos test-compose test-torch-backend test-frameworks test-fuzz
.PHONY: test-sanitizers test-threads test-versions test-oldest test-newest test-newest-torch
.PHONY: test-wheels test-slurm

# CI runs these two after `make test`.

test-adapters: $(VENV)/.has-frameworks
	$(BIN)/pytest -n 2 --dist loadgroup -m frameworks $(ARGS)

test-manual: $(VENV)/.has-frameworks
	$(BIN)/pytest -n 2 -m manual $(ARGS)

# The rest are too long for every change, or need another machine's set-up.

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -m slow $(ARGS)

test-chaos: $(VENV)/.has-test
	$(BIN)/pytest -m slow --capture=no tests/faults/test_chaos.py

# Needs root and Debian, and no Docker: the script starts an engine of its own.
test-compose: $(VENV)/.has-test wheels
	PYTHON=$(BIN)/python tests/deploy/private-engine.sh \
	$(BIN)/pytest -m slow --capture=no tests/deploy/test_compose.py $(ARGS)

test-wheels: $(VENV)/.has-test wheels
	WHEELS=dist $(BIN)/pytest -m slow tests/deploy/test_wheels.py $(ARGS)

# Needs root, Debian, iproute2 and nftables.
test-slurm: $(VENV)/.has-test build/slurm
	$(BIN)/pytest -m slow tests/deploy/test_slurm.py $(ARGS)

# Slurm is unpacked and not installed, which would add users and start services on this machine.
build/slurm:
	rm -rf $@.part && mkdir -p $@.part/partial
	apt-get install -y -qq --download-only --no-install-recommends --reinstall \
	  -o APT::Sandbox::User=root -o Dir::Cache::archives=$(abspath $@.part) \
	  slurmctld slurmd slurm-client slurm-wlm-basic-plugins
	for package in $@.part/*.deb; do dpkg-deb --extract $$package $@.part || exit; done
	mv $@.part $@

test-torch-backend: $(VENV)/.has-test
	$(BIN)/python -m tests.torch.upstream_suite $(ARGS)

test-frameworks: $(VENV)/.has-frameworks
	$(BIN)/pytest -m slow tests/torch/test_frameworks.py $(ARGS)

# Each fuzzer runs for FUZZ_SECONDS, and keeps its corpus and its findings in build/fuzz.
FUZZ_SECONDS ?= 300
NATIVE_FUZZERS := $(basename $(notdir $(wildcard tests/fuzz/*.cc)))
PYTHON_FUZZERS := handshake topology
FUZZ_OPTIONS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=build/fuzz/$*- \
               build/fuzz/$*.corpus

test-fuzz: $(addprefix fuzz-,$(NATIVE_FUZZERS) $(PYTHON_FUZZERS))

$(addprefix fuzz-,$(NATIVE_FUZZERS)): fuzz-%: build/fuzz/% | build/fuzz/%.corpus
	$< -use_value_profile=1 $(FUZZ_OPTIONS)

$(addprefix fuzz-,$(PYTHON_FUZZERS)): fuzz-%: $(VENV)/.has-fuzz | build/fuzz/%.corpus
	LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(BIN)/python -m tests.fuzz.$* $(FUZZ_OPTIONS)

$(addprefix build/fuzz/,$(NATIVE_FUZZERS)): build/fuzz/%: tests/fuzz/%.cc tests/fuzz/peer.h $(NATIVE)
	mkdir -p $(@D)
	clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	  -Iworker/native $< worker/native/core/*.cc worker/native/links/*.cc -lssl -lcrypto -o $@

build/fuzz/%.corpus:
	mkdir -p $@

# The rest run in other environments, each a folder of its own under build/.

PUMP_TESTS := $(patsubst %,tests/worker/test_%.py,pump all_reduce call_path collectives compression \
                handles messages) tests/fold tests/faults/test_recovery.py tests/faults/test_small_calls.py \
              tests/network/test_protection.py
THREAD_TESTS := $(patsubst %,tests/worker/test_%.py,pump call_path handles messages) \
                tests/faults/test_small_calls.py
build/sanitized/.has-pump: SANITIZERS := address,undefined
build/threads/.has-pump: SANITIZERS := thread
SANITIZED_BUILD = -C cmake.define.RINGFOLD_SANITIZE=$(SANITIZERS) -C install.strip=false

# Python is not built with the sanitizer, so its runtime is preloaded, along with the C++ one whose
# exceptions it intercepts. Python and XLA free little at exit, so leaks cannot be judged.
test-sanitizers: build/sanitized/.has-pump
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	build/sanitized/bin/pytest --capture=sys $(or $(ARGS),$(PUMP_TESTS))

# The libraries that are not built with it seem to race everywhere, so only our own accesses count.
# A worker's report would be lost with its output, so every process writes to a file.
test-threads: build/threads/.has-pump
	rm -f build/threads/race.*
	LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so)" \
	TSAN_OPTIONS="ignore_noninstrumented_modules=1 die_after_fork=0 exitcode=0 \
	  allocator_may_return_null=1 log_path=$(abspath build/threads/race)" \
	build/threads/bin/pytest --capture=sys $(or $(ARGS),$(THREAD_TESTS))
	! cat build/threads/race.* 2>/dev/null | grep -A60 'WARNING: ThreadSanitizer'

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: build/%/.has-pump
	build/$*/bin/pip list | grep -E '^(jax|grpcio|protobuf) '
	build/$*/bin/pytest -n 3 --dist loadgroup $(ARGS)

# Several gigabytes, since the newest torch on PyPI is a CUDA build.
test-newest-torch: build/torch/.has-pump
	build/torch/bin/pip install --quiet --upgrade torch
	build/torch/bin/pytest tests/torch $(ARGS)
	build/torch/bin/python -m tests.torch.upstream_suite

build/oldest/bin/python:
	tests/make-venv.sh 3.11 build/oldest

build/newest/bin/python:
	tests/make-venv.sh 3.13 build/newest

build/sanitized/bin/python build/threads/bin/python build/torch/bin/python: build/%/bin/python:
	$(PYTHON) -m venv build/$*

.PRECIOUS: build/%/.has-requirements
build/%/.has-requirements: pyproject.toml tests/requirements.py | build/%/bin/python $(VENV)/.has-test
	$(BIN)/python tests/requirements.py $(if $(filter oldest,$*),oldest,newest) > $(@D)/wanted.txt
	$(@D)/bin/pip install --quiet --no-compile --upgrade --requirement $(@D)/wanted.txt
	touch $@

build/%/.has-pump: build/%/.has-requirements $(NATIVE)
	$(@D)/bin/pip install --quiet --no-deps --editable . $(if $(SANITIZERS),$(SANITIZED_BUILD))
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of interpreters, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

# The oldest supported protoc, so that the generated code loads on the oldest supported protobuf.
PROTOC_VENV := .venv-protoc
PROTOC := $(PROTOC_VENV)/bin/python -m grpc_tools.protoc
PROTOS := $(wildcard protos/ringfold_protos/v1/*.proto)
XLA_PROTO := worker/ringfold/fold/xla_executable.proto
NATIVE := $(wildcard worker/native/CMakeLists.txt worker/native/*/*)

.PHONY: demo test lint wheels protos check-protos bench

demo: $(VENV)/.has-examples
	mkdir -p build
	$(BIN)/python examples/elastic_digits.py --save build/undisturbed.npz | tail -n 1
	$(BIN)/ringfold run -n 4 --restarts 1 examples/elastic_digits.py --kill-at 100 \
	  --compare build/undisturbed.npz

test: $(VENV)/.has-test
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheels:
	deploy/build-wheels.sh

protos: $(PROTOC_VENV)/.has-protoc
	$(PROTOC) -Iprotos --python_out=protos --pyi_out=protos $(PROTOS)
	$(PROTOC) -Iworker --python_out=worker --pyi_out=worker $(XLA_PROTO)

check-protos: $(PROTOC_VENV)/.has-protoc
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) -Iprotos --python_out=build/protos --pyi_out=build/protos $(PROTOS)
	$(PROTOC) -Iworker --python_out=build/protos --pyi_out=build/protos $(XLA_PROTO)
	diff -r -x '*.proto' -x '__*' build/protos/ringfold_protos/v1 protos/ringfold_protos/v1
	for file in build/protos/ringfold/fold/*; do diff $$file $(dir $(XLA_PROTO)) || exit; done

bench: $(VENV)/.has-bench build/mpich build/impi build/bare.so
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-collectives bench-messages: build/mpich build/impi
bench-elastic bench-local: build/torchft
bench-fine_tuning bench-evaluation: $(VENV)/.has-frameworks
bench-%: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

build/bare.so: benchmarks/bare.c
	mkdir -p build
	$(CC) -O3 -march=native -Wall -shared -fPIC $< -o $@

# The MPIs install the same file names, so all but Open MPI get a prefix of their own.
build/mpich: | $(BIN)/python
	$(BIN)/pip install --quiet --ignore-installed --prefix $@ mpich

# Intel MPI exists only for x86-64. Without it, the benchmark leaves it out.
build/impi: | $(BIN)/python
	-$(BIN)/pip install --quiet --ignore-installed --prefix $@ impi-rt

# torchft needs other releases of some packages. It borrows torch from the main environment.
build/torchft: | $(VENV)/.has-bench
	$(BIN)/python -m venv $@
	echo $(abspath $(wildcard $(VENV)/lib/python*/site-packages)) \
	  > $$(echo $@/lib/python*/site-packages)/main.pth
	$@/bin/pip install --quiet torchft==0.2.0 'opentelemetry-sdk==1.39.*' \
	  'opentelemetry-exporter-otlp-proto-http==1.39.*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

include tests/targets.mk

$(PROTOC_VENV)/.has-protoc:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.75.0
	touch $@

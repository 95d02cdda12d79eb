PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of interpreters, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

# The oldest supported protoc, so that the generated code loads on the oldest supported protobuf.
PROTOC_VENV := .venv-protoc
PROTOC := $(PROTOC_VENV)/bin/python -m grpc_tools.protoc -Iprotos
PROTOS := $(wildcard protos/ringfold_protos/v1/*.proto)

.PHONY: demo test lint protos check-protos bench

demo: $(VENV)/.has-examples
	$(BIN)/ringfold run -n 4 examples/train_digits.py

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

protos: $(PROTOC_VENV)/.has-protoc
	$(PROTOC) --python_out=protos --pyi_out=protos $(PROTOS)

check-protos: $(PROTOC_VENV)/.has-protoc
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos $(PROTOS)
	diff -r -x '*.proto' -x '__*' build/protos/ringfold_protos/v1 protos/ringfold_protos/v1

bench: $(VENV)/.has-bench build/mpich
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-%: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.$* $(ARGS)

# MPICH and Open MPI install the same file names, so MPICH gets a prefix of its own.
build/mpich: | $(BIN)/python
	$(BIN)/pip install --quiet --ignore-installed --prefix $@ mpich

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml $(wildcard worker/native/*) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

include tests/targets.mk

$(PROTOC_VENV)/.has-protoc:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.75.0
	touch $@

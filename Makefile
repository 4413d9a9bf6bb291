# Each target makes the environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)

.PHONY: demo test lint bench

demo: $(VENV)/.installed-demo
	$(BIN)/fpsloss demo

test: $(VENV)/.installed-test
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --maxprocesses 4

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(wildcard csrc/*/*)

bench: $(VENV)/.installed-bench
	$(BIN)/pytest benchmarks
	$(BIN)/python -m benchmarks.report

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@

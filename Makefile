# make run ARGS="policy=fp8_int4_gate_up"    set up, and run a gate (policy=lossless without ARGS)
# make test                                  set up, and run the tests (ARGS go to pytest)
# make quick                                 the same, without the tests that are marked slow
# make lint                                  set up, and run ruff, import-linter and mypy

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
# Installed only where the environment has no torch yet. It may carry pip's options, such as an index.
TORCH ?= torch==2.13.0
# The package index that it comes from, where that is not pip's own.
TORCH_INDEX ?=

BIN := $(VENV)/bin
# Naming the installed torch keeps another package from replacing it.
INSTALL = $(BIN)/python -m pip install \
	"torch==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("torch"))')"

.PHONY: run test quick lint install

run: install
	$(BIN)/python -m gates $(or $(ARGS),policy=lossless)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml | $(VENV)/.has-torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.has-torch
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.has-torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gates needs Python 3.11 or later: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install $(TORCH) $(addprefix --index-url ,$(TORCH_INDEX))
	touch $@

PYTHON ?= python3
BIN := .venv/bin
ARGS ?= tui
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run setup lint test test-slow test-gpu

run: setup
	@$(BIN)/lab $(ARGS)

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
	  { echo "Two Rooms Lab needs Python 3.14 or newer: try make PYTHON=python3.14" >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || \
	  { echo "scikit-fmm needs a C++ compiler: apt install g++, or xcode-select --install" >&2; exit 1; }
	@echo "Setting up .venv; this takes a few minutes, once." >&2
	@$(PYTHON) -m venv .venv
	@$(PIP_INSTALL) --editable . >&2
	@$(BIN)/python -m compileall -q engine lab_console
	@touch $@

# OGBench's mazes do not use its dependency dm_control, which cannot be installed on Python 3.14.
.venv/.dev-ready: .venv/.ready
	@$(PIP_INSTALL) --no-compile --editable '.[dev]' >&2
	@$(PIP_INSTALL) --no-deps ogbench >&2
	@touch $@

lint: .venv/.dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2

test-slow: .venv/.dev-ready
	$(BIN)/pytest -q -m slow

# Runs from the checkout, in any environment that has torch, triton, pydantic, tomli-w, typer and pytest:
# make test-gpu GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python
GPU_SECTIONS ?= plans wavefront learning baselines training scaling \
  $(shell $(GPU_PYTHON) -m pip show --quiet stable-worldmodel 2>/dev/null && echo peer)
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/build/gpu:$(PYTHONPATH)
test-gpu:
	@mkdir -p build/gpu && ln -sfn ../../assets build/gpu/lab_assets
	$(GPU_PYTHON) -c 'import torch; assert torch.cuda.is_available(), "PyTorch sees no CUDA device"'
	$(GPU_PYTHON) -m pytest -q -rfEs tests/gpu; test_status=$$?; \
	  $(GPU_PYTHON) -m lab_console bench $(GPU_SECTIONS) --device cuda && exit $$test_status

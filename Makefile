PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-oldest bench accelerator

train: $(VENV)/.examples
	$(BIN)/python examples/train_digits.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 $(ARGS)

bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/step.py $(ARGS)

# What runs on the device. For a TPU, or an older driver: make accelerator BACKEND="'jax[tpu]'"
BACKEND ?= $(if $(shell command -v nvidia-smi),'jax[cuda13]' torch,jax)
accelerator: $(VENV)/.test
	$(BIN)/python -m pip install -q $(BACKEND)
	$(BIN)/python benchmarks/accelerator.py $(ARGS)

# The tests, with exactly the lower bounds of setup.py installed.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e '.[test]' $$(grep -oE '[a-z-]+>=[0-9.]+' setup.py | sed 's/>=/==/')
	.venv-oldest/bin/pytest -n 2 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@

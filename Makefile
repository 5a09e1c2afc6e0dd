PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-flower notebooks lint setup

run: setup
	$(BIN)/thinwire run simulations/experiments/digits.toml

test: setup
	$(BIN)/pytest -m "not flower" --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# One at a time: Flower gives a simulation 30 s to start, which it misses on busy cores.
test-flower: setup
	$(BIN)/pytest -m flower

# In a copy, so that each makes its runs anew.
notebooks: setup
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp notebooks/*.ipynb "$$copy" && \
	PATH="$(abspath $(BIN)):$$PATH" jupyter-execute "$$copy"/*.ipynb

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.installed

# Bytecode halves the time to the first round. pip compiles it for all but an editable install.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "thinwire needs Python 3.11, 3.12 or 3.13: make PYTHON=python3.13" or 0)'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing TensorFlow, Flower and Ray. This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q thinwire simulations fl_app clients strategies thinwire_link
	@touch $@

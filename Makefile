PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo test test-slow test-gpu

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	test -x $(BIN)/pip -a -x $(BIN)/$(notdir $(PYTHON)) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/hf-debias demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: setup
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

test-gpu: setup
	HF_DEBIAS_TEST_GPU=1 $(BIN)/pytest -m gpu --numprocesses auto --maxprocesses 12 --dist worksteal

PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: qualify test test-all lint

qualify: $(VENV)/.installed
	$(BIN)/pytest $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest tests -n auto --dist loadfile -m "not slow" $(ARGS)

test-all: $(VENV)/.installed
	$(BIN)/pytest tests -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --requirement requirements-dev.txt --editable ".[suite]"
	@# pip would do this on one core. Some packages hold files for another Python, which need not compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@

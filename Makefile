PYTHON ?= python3
TORCH ?= torch==2.13.0
NEWEST_TORCH ?= torch==2.14.1 torchvision==0.29.1
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST := $(VENV)/newest

# Or each of hundreds of child processes compiles the same Python source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: qualify test test-newest lint

qualify: $(VENV)/.installed
	$(BIN)/pytest $(ARGS)

test: $(VENV)/.installed
	$(BIN)/pytest tests -n auto --dist loadgroup $(ARGS)

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/python -m pytest tests -m internals -n auto --dist loadgroup $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --requirement requirements-dev.txt --editable ".[suite]"
	@# Or the first cold start would include this. Some of torch's files are for another Python, and need not compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib/*/site-packages/torch || true
	touch $@

# It holds torch and what needs torchvision, and borrows the rest from the first environment.
$(NEWEST)/.installed: $(VENV)/.installed
	$(PYTHON) -m venv --without-pip $(NEWEST)
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		> "$$($(NEWEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(NEWEST)/bin/python -m pip install --quiet --no-compile $(NEWEST_TORCH) timm==1.0.32
	touch $@

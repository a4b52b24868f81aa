PYTHON ?= python3
BIN := .venv/bin

# pip would compile every module of every package, which takes minutes. Python compiles those in use, once.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Many tests wait for other processes, so three workers keep two cores busy.
PYTEST := -m pytest -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-oldest test-torchtitan lint docs bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed
	$(BIN)/python $(PYTEST)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python $(PYTEST) -p support.oldest

test-torchtitan: .venv-torchtitan/installed
	.venv-torchtitan/bin/python -m pytest tests/titan

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to site/. Any warning, such as a broken link, is an error.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# `make bench ONLY="pack loader"` runs some of them.
bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)

# The pip that comes with Python resolves these far more slowly.
# megatron-core is an independent reader of Megatron's files, which imports without its GPU dependencies.
.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) pip==26.3.1
	$(BIN)/python $(INSTALL) -r requirements-dev.txt
	$(BIN)/python $(INSTALL) --no-deps megatron-core==0.16.1
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) -e .
	touch $@

.venv-%/installed: pyproject.toml requirements-%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(INSTALL) -r requirements-$*.txt
	touch $@

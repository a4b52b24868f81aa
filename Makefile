PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

# Tests start hundreds of processes. Where Python may not write bytecode, each would compile the whole package.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n 2 --dist loadfile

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
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ONLY)

# megatron-core is an independent reader of Megatron's files, which imports without its GPU dependencies.
.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps megatron-core==0.16.1
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -e .
	touch $@

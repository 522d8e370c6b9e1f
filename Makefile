PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint docs

run: .venv/.ready
	$(BIN)/accel validate --dtype float32,bfloat16

test: .venv/.ready
	$(BIN)/pytest -n 2

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.ready
	$(BIN)/python docs/generate_operators.py > docs/operators.md

# torch comes first: a build for a GPU brings the Triton that it needs, which must not be replaced.
.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

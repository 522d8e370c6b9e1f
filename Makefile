PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cpu
TRITONS := 3.6.0 3.7.1 3.8.0 3.9.0

.PHONY: run test test-slow blind soak formulas kernelbench gate test-tritons lint docs site

run: .venv/.ready
	$(BIN)/accel validate --dtype float32,bfloat16 --budget 100s

test: .venv/.ready
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.ready
	$(BIN)/pytest -n 2 -m slow

# Default runs on the faults that were rebuilt from public bug reports. About five minutes.
blind: .venv/.ready
	cd tests && ../$(BIN)/python -m blind

# Default runs on the honest kernels, until they have met over 300,000 cases. About half an hour.
soak: .venv/.ready
	$(BIN)/accel score --only honest --seed 0 --jobs 2

# The scoring library, with plain torch formulas as its only references. Several hours on two cores.
formulas: .venv/.ready
	cd tests && ../$(BIN)/python -m formulas ../.accel/formulas.jsonl && ../$(BIN)/python -m formulas ../.accel/formulas.jsonl --summary

# KernelBench's levels 1 to 3 as references: make kernelbench TASKS=path/to/KernelBench/KernelBench DEVICE=cuda
kernelbench: .venv/.ready
	cd tests && ../$(BIN)/python -m kernelbench ../.accel/kernelbench.jsonl --device $(DEVICE) $(abspath $(TASKS))/level[123]/*.py
	cd tests && ../$(BIN)/python -m kernelbench ../.accel/kernelbench.jsonl

# The grader beside KernelBench's own rule: make gate TASKS=path/to/level2 CANDIDATES=folder DEVICE=cuda
gate: .venv/.ready
	cd tests && ../$(BIN)/python -m kernelbench.gate ../.accel/gate.jsonl --device $(DEVICE) --tasks $(abspath $(TASKS)) $(abspath $(CANDIDATES))/*.py
	cd tests && ../$(BIN)/python -m kernelbench.gate ../.accel/gate.jsonl

# The Hopper kernels at every head size, and the launcher, under each tested release. It needs no GPU.
test-tritons: $(TRITONS:%=.venv/tritons/%/.ready)
	set -e; for release in $(TRITONS); do \
		export PYTHONPATH=$(CURDIR)/.venv/tritons/$$release:$(CURDIR):$(CURDIR)/tests; \
		$(BIN)/pytest tests/backends/test_triton_releases.py; \
		$(BIN)/python tests/backends/test_triton_releases.py 16 32 64 96 128 256 16+ 32+ 64+ 128+; \
	done

.venv/tritons/%/.ready: | .venv/.ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton==$*
	touch $@

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.ready
	$(BIN)/python docs/generate_operators.py > docs/operators.md
	$(BIN)/python docs/generate_api.py > docs/api.md
	$(BIN)/typer accel.cli utils docs --name accel --title Commands > docs/commands.md
	$(BIN)/python docs/generate_stubs.py

# The manual links to files outside docs/, so MkDocs is given a folder that has those too.
site: .venv/.ready
	rm -rf build/manual && mkdir -p build/manual
	ln -s $(addprefix ../../,README.md docs examples tests) build/manual
	$(BIN)/mkdocs build --strict --config-file docs/mkdocs.yml

# torch comes first: a build for a GPU brings the Triton that it needs, which must not be replaced.
.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
MARKS := not slow
# A second run gets a folder of its own, so that the first is kept.
OUT ?= runs/sepsis$(if $(wildcard runs/sepsis),-$(shell date +%Y%m%d-%H%M%S))

.PHONY: run test test-all lint pytest install

run: .venv/installed
	$(BIN)/worldmodel run sepsis --out $(OUT)

test: .venv/installed-dev
	$(MAKE) --jobs 2 lint pytest

test-all:
	$(MAKE) test MARKS=

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "$(MARKS)"

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,icu-sepsis]"
	touch $@

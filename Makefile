PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
C_SOURCES := $(shell find src -name '*.[ch]')

.PHONY: demo test lint bench diagnosis clean

demo: .venv/installed
	$(BIN)/stepwatch run examples/digits.py

test: .venv/installed
	$(BIN)/pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/run.py --peers $(PEERS) $(ONLY)

diagnosis: .venv/installed
	$(BIN)/python diagnosis/run.py $(ONLY)

clean:
	rm -rf .venv .venv-peers build src/*.egg-info src/stepwatch/record/*.so

# torch comes first, so that nothing else can pull in another version.
.venv/installed: pyproject.toml setup.py constraints.txt $(C_SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) torch
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	touch $@

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	test -d .venv-peers || $(PYTHON) -m venv .venv-peers
	$(PEERS)/python $(PIP_INSTALL) torch
	$(PEERS)/python $(PIP_INSTALL) --requirement benchmarks/peers.txt
	touch $@

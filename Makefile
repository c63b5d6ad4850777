PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
VENDOR := src/stepwatch/render/page/vendor
C_SOURCES := $(shell find src -name '*.[ch]')

.PHONY: demo test lint bench diagnosis uplot clean

demo: .venv/installed
	$(BIN)/stepwatch run examples/digits.py

# Tests start hundreds of processes, which would each compile the source where that is not kept.
test: .venv/installed .venv/speedscope
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/run.py --peers $(PEERS) $(ONLY)

diagnosis: .venv/installed
	$(BIN)/python diagnosis/run.py $(ONLY)

uplot:
	npm pack --silent uplot@1.6.32 | xargs -I{} sh -c 'tar -xzf {} && rm {}'
	cp package/dist/uPlot.iife.min.js package/dist/uPlot.min.css $(VENDOR)
	cp package/LICENSE $(VENDOR)/uPlot.LICENSE
	rm -r package

clean:
	rm -rf .venv .venv-peers build src/*.egg-info src/stepwatch/record/*.so

# torch comes first, so that nothing else can pull in another version.
.venv/installed: pyproject.toml setup.py constraints.txt $(C_SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) torch
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	touch $@

# An independent reader of the exports. Without npm, the tests that need it are skipped.
.venv/speedscope: | .venv/installed
	-npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ speedscope@1.25.0

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	test -d .venv-peers || $(PYTHON) -m venv .venv-peers
	$(PEERS)/python $(PIP_INSTALL) torch
	$(PEERS)/python $(PIP_INSTALL) --requirement benchmarks/peers.txt
	touch $@

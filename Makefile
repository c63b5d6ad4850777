PYTHON ?= python3
BIN := .venv/bin
CUDA := .venv-cuda/bin
EMULATE := $(CUDA)/python emulator/emulate.py
PEERS := .venv-peers/bin
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
ONE_BUILD := $(if $(shell command -v flock),flock setup.py)
VENDOR := src/stepwatch/render/page/vendor
C_SOURCES := $(shell find src -name '*.[ch]')

NO_TORCH_TESTS := tests/store tests/system/test_limits.py tests/traces tests/test_without_torch.py \
	$(addprefix tests/record/,native sampling spans steps/test_rules.py test_no_descriptors.py) \
	$(addprefix tests/analysis/,trace run/test_status.py ranks/test_simulated.py) \
	tests/cli/test_report_on_traces.py tests/compatibility/test_run_folders.py \
	--ignore tests/analysis/trace/test_fresh.py --ignore tests/record/sampling/test_sampling.py
C_TESTS := tests/record tests/capture/test_steps.py \
	--ignore tests/record/steps/test_loops.py --ignore tests/record/device

.PHONY: demo test test-quick lint bench diagnosis memory differential uplot clean
.PHONY: emulated test-emulated gpu gpu-rehearsal
.PHONY: faults fuzz sanitize soak installs others pythons oldest newest

demo: .venv/installed
	$(BIN)/stepwatch run examples/digits.py

# Tests start hundreds of processes, which would each compile the source where that is not kept.
test: .venv/installed .venv/speedscope
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not (process or slow or hypothesis)' $(ONLY)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The docs' tables of the kinds of finding.
.PHONY: kinds
kinds: .venv/installed
	$(BIN)/python checks/kind_tables.py

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/run.py --peers $(PEERS) $(ONLY)

diagnosis: .venv/installed
	$(BIN)/python diagnosis/run.py $(ONLY)

memory: .venv/installed .venv-cuda/installed
	$(BIN)/python diagnosis/memory_run.py $(ONLY)
	$(CUDA)/python diagnosis/memory_run.py --emulated $(ONLY)

differential: .venv/installed
	$(BIN)/python differential/run.py $(ONLY)

emulated: .venv-cuda/installed
	$(CUDA)/python diagnosis/run.py --emulated $(ONLY)

# tests/conftest.py needs packages that only .venv has.
test-emulated: .venv-cuda/installed
	$(EMULATE) pytest --noconftest tests/emulated tests/test_gpu.py $(ONLY)

# For a machine with a GPU and no network, so it installs nothing.
gpu:
	$(PYTHON) checks/gpu.py $(ONLY)

gpu-rehearsal: .venv-cuda/installed
	$(CUDA)/python checks/gpu.py --rehearse $(ONLY)

faults: .venv/installed
	STALL_S=30 $(BIN)/pytest tests/record/test_faults.py tests/record/lifecycle
	$(BIN)/python checks/inject.py

fuzz: .venv/installed
	$(BIN)/python checks/fuzz.py run
	$(BIN)/python checks/fuzz.py trace

# Python never frees all of its own memory, so tests of reference counts look for leaks instead.
# The tests that are left out cap or measure the heap, which the sanitizer replaces.
sanitize: .venv/installed
	rm -rf build
	CFLAGS='-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all' \
		$(BIN)/python -m pip install --quiet --no-deps --target build/sanitized .
	PYTHONPATH=$(CURDIR)/build/sanitized PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:handle_segv=0:use_sigaltstack=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -k 'not fuzzing and not used_heap' $(or $(ONLY),$(C_TESTS))

soak: .venv/installed
	$(BIN)/python benchmarks/soak.py

installs: .venv/installed
	$(BIN)/python checks/installs.py

# torch comes first, so that nothing else can pull in another version.
others:
	checks/venv.sh others $(PYTHON) --constraint constraints.txt torch
	checks/venv.sh others $(PYTHON) --constraint constraints.txt . pytest
	.venv-others/bin/python checks/others.py $(ONLY)

pythons:
	for version in 3.10 3.11 3.12 3.13 3.14; do \
		checks/venv.sh $$version python$$version . 'fsspec[http]' requests hypothesis pandas \
			polars pytest && \
		.venv-$$version/bin/pytest --quiet $(NO_TORCH_TESTS) || exit 1; \
	done

oldest:
	checks/venv.sh oldest python3.10 '.[dev]' torch==2.4.1 'lightning==2.2.*' \
		'pytorch-lightning==2.2.*' 'transformers==4.45.*' 'accelerate==0.34.*'
	.venv-oldest/bin/pytest --numprocesses 2 $(ONLY)

newest:
	checks/venv.sh newest python3.14 '.[dev]' torch==2.14.1
	.venv-newest/bin/pytest --numprocesses 2 $(ONLY)

uplot:
	npm pack --silent uplot@1.6.32 | xargs -I{} sh -c 'tar -xzf {} && rm {}'
	cp package/dist/uPlot.iife.min.js package/dist/uPlot.min.css $(VENDOR)
	cp package/LICENSE $(VENDOR)/uPlot.LICENSE
	rm -r package

clean:
	rm -rf .venv .venv-* build src/*.egg-info src/stepwatch/record/native/*.so

# torch comes first, so that nothing else can pull in another version.
.venv/installed: pyproject.toml setup.py constraints.txt $(C_SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) torch
	$(ONE_BUILD) $(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	touch $@

# The long download touches nothing in src/, so it may run beside anything else.
.venv-cuda/libraries: emulator/requirements.txt
	test -d .venv-cuda || $(PYTHON) -m venv .venv-cuda
	$(CUDA)/python -m pip install --quiet --constraint emulator/requirements.txt torch
	$(CUDA)/python -m pip install --quiet --requirement emulator/requirements.txt
	touch $@

# Both environments build the C modules into src/, so the builds take turns.
.venv-cuda/installed: .venv-cuda/libraries pyproject.toml setup.py $(C_SOURCES)
	$(ONE_BUILD) $(CUDA)/python -m pip install --quiet --editable .
	touch $@

# An independent reader of the exports. Without npm, the tests that need it are skipped.
.venv/speedscope: | .venv/installed
	-npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ speedscope@1.25.0

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	test -d .venv-peers || $(PYTHON) -m venv .venv-peers
	$(PEERS)/python $(PIP_INSTALL) torch
	$(PEERS)/python $(PIP_INSTALL) --requirement benchmarks/peers.txt
	touch $@

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test unit test-frameworks test-cuda test-cuda-slow test-gpu e2e e2e-kind check generate constraints release tools

demo: $(READY)  ## Watch a slow link being found and repaired; or SCENARIO=torchtitan, multipath, paths, reduction, gpu
	@$(BIN)/paceline-lab demo $(if $(SCENARIO),--scenario=$(SCENARIO)) $(DEMO_FLAGS)

test: tools unit  ## Unit, engine, training-process and cluster tests
	$(BIN)/pytest tests/engine $(IN_PARALLEL)
	$(BIN)/pytest -m "not slow" tests/pages tests/training tests/transparency tests/frameworks $(IN_PARALLEL)
	$(BIN)/pytest -m "not slow" e2e

unit: $(READY)  ## The tests of single parts, with no torch process, browser or cluster
	$(BIN)/pytest tests/unit $(IN_PARALLEL)

test-frameworks: $(READY)  ## Trainer, torchtitan, DeepSpeed and others, and other Pythons and torches
	$(BIN)/pytest tests/frameworks

test-cuda:  ## Every check on CUDA and NCCL, on an emulated GPU, in an environment of its own
	PYTHON=$(PYTHON) tests/emulator/run scripts/test-gpu

test-cuda-slow:  ## torch's own distributed tests, and the frameworks, on the emulated GPU
	PYTHON=$(PYTHON) tests/emulator/run scripts/test-gpu -m "gpu and slow"

test-gpu:  ## The checks of test-cuda on a real GPU, with the torch that PYTHON has. One GPU will do
	PYTHON=$(PYTHON) scripts/test-gpu

e2e: tools  ## Every cluster scenario, the slow ones included
	$(BIN)/pytest e2e

e2e-kind: $(READY)  ## Those that any cluster can run, on kind, from the Dockerfiles' images
	e2e/kind/run

bench-%: $(READY)  ## Run benchmarks/NAME.py, and write build/bench/NAME.json
	$(BIN)/python benchmarks/$*.py $(BENCH_FLAGS)

check: $(READY)  ## Lint, format, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

generate: $(READY)  ## Rewrite the CRDs and the reference page from the models
	$(BIN)/python scripts/generate.py

constraints: $(READY)  ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

release:  ## Build the wheels, the images and the packaged chart, of one version, into dist/
	PYTHON=$(PYTHON) scripts/release $(BUILD_FLAGS)

# Without root there is no cluster to fetch programs for; its tests skip and say so.
tools: $(READY)
	@[ "$$(id -u)" != 0 ] || $(BIN)/paceline-lab tools

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Paceline needs Python 3.11 or later. Install it, then: make PYTHON=python3.11"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	  echo "Python's venv module is missing. On Debian: apt-get install python3-venv"; exit 1; }
	@echo "Setting up $(VENV). The first run takes a few minutes."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --constraint constraints.txt --editable '.[dev]' >$(VENV)/pip.log 2>&1 || { \
	  tail -n 20 $(VENV)/pip.log; echo "pip has failed. All that it said is in $(VENV)/pip.log"; exit 1; }
	@touch $@

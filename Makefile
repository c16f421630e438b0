PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test unit e2e e2e-kind check generate constraints tools

demo: $(READY)  ## Watch a slow link being found and repaired; or SCENARIO=paths, or reduction
	@$(BIN)/paceline-lab demo $(if $(SCENARIO),--scenario=$(SCENARIO)) $(DEMO_FLAGS)

test: tools unit  ## Unit, training-process and cluster tests
	$(BIN)/pytest -m "not slow" --ignore tests/unit

unit: $(READY)  ## The tests that need neither torch processes nor a cluster
	$(BIN)/pytest tests/unit --numprocesses auto --maxprocesses 8 --dist worksteal

e2e: tools  ## Every cluster scenario, the slow ones included
	$(BIN)/pytest e2e

e2e-kind: $(READY)  ## Those that any cluster can run, on kind, from the Dockerfiles' images
	e2e/kind/run

bench-%: $(READY)  ## Run benchmarks/NAME.py, and write build/bench/NAME.json
	$(BIN)/python benchmarks/$*.py

check: $(READY)  ## Lint, format, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

generate: $(READY)  ## Rewrite the CRDs and the reference page from the models
	$(BIN)/python scripts/generate.py

constraints: $(READY)  ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

# Without root there is no cluster to fetch programs for; its tests skip and say so.
tools: $(READY)
	@[ "$$(id -u)" != 0 ] || $(BIN)/paceline-lab tools

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Paceline needs Python 3.11 or later. Install it, then: make PYTHON=python3.11"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	  echo "Python's venv module is missing. On Debian: apt-get install python3-venv"; exit 1; }
	@echo "Setting up $(VENV). The first run takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

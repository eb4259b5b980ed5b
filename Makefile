SHELL := bash
PYTHON ?= python3
BENCHMARKS ?= importing fingerprints mask_step launches time_to_mask composition ranking layer_map verdicts public_calls explain_neurons label_errors scrubbing recovery support growth
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Only what is imported gets compiled, and it must be kept: torch takes half a minute.
unexport PYTHONDONTWRITEBYTECODE
# Most tests are too small for threads to help, so each core gets a process.
WORKERS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 4 --dist worksteal
# Folders of single packages that go first on PYTHONPATH, to share one copy of torch.
LEGACY := .venv/legacy
PEERS := .venv/peers

.PHONY: demo test test-legacy test-simulated test-gpu gpu-check test-release architectures lint docs tutorials bench

demo: .venv/.runtime
	$(BIN)/compolens demo

test: .venv/.dev
	$(PYTEST)

test-legacy: .venv/.dev $(LEGACY)/.installed
	PYTHONPATH=$(LEGACY) $(PYTEST) tests --legacy

test-simulated: .venv/.dev
	$(PYTEST) tests/devices/test_instruments.py tests/devices/test_placement.py \
		tests/devices/test_graphs.py --device simulated -k "$(SIMULATED)"

# Without a GPU, DEVICE=simulated runs the same tests on a stand-in.
test-gpu: .venv/.dev
	HF_HUB_OFFLINE=1 $(PYTEST) tests/devices tests/hosts/test_contract.py --device $(or $(DEVICE),cuda)

# Installs nothing, so that it runs offline: in .venv if there is one, or else in $(PYTHON).
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py

# In one process, so that a tutorial or a demo has all the cores.
test-release: .venv/.dev
	$(BIN)/python -m pytest tests/test_tutorials.py --release --durations=0
	$(BIN)/python -m pytest -m release --release --durations=0

architectures: .venv/.dev
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m architectures.sweep

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

tutorials: .venv/.dev
	$(BIN)/python tutorials/refresh.py tutorials/*.ipynb

bench: .venv/.dev $(PEERS)/.installed
	set -eo pipefail; for name in measure $(BENCHMARKS); do \
		PYTHONPATH=$(PEERS) $(BIN)/python benchmarks/$$name.py; \
	done | tee performance-here.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("compolens needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	@echo "Installing compolens into .venv; the first time this takes a few minutes."
	$(PIP) --editable . "transformer-lens>=4.5"
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing compolens and its test tools into .venv."
	$(PIP) --editable ".[dev]"
	@touch .venv/.runtime $@

$(LEGACY)/.installed: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $(LEGACY) "transformer-lens==3.9.*" better-abc
	@touch $@

$(PEERS)/.installed: Makefile | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $(PEERS) NeuroSurgeon==0.1.0 compositional-explanations==0.0.3.4
	@touch $@

PYTHON ?= python3
BIN := .venv/bin
# The tests need only torch's CPU build. Name an index that has it, to spare yourself the CUDA build's gigabytes.
TORCH_INDEX ?=
# The tests send signals, mount file systems and exhaust memory, so they run in namespaces and a capped cgroup.
ISOLATE := $(BIN)/python scripts/isolate.py
# An environment of its own, so that a CUDA build of torch never replaces the one that the other tests use.
GPU_BIN := .venv/gpu/bin

.PHONY: demo test quick lint docs bench chaos gpu-test gpu-rehearsal

demo: .venv/demo
	@echo '$$ firstfault run --nproc-per-node 4 examples/ddp.py --bad-token'
	@$(BIN)/firstfault run --nproc-per-node 4 examples/ddp.py --bad-token; test $$? -eq 1

# Only the test of the package needs the machine's network, to reach the package index.
test: .venv/all
	status=0; \
	$(ISOLATE) $(BIN)/pytest -n 3 --dist worksteal --ignore tests/test_package.py || status=1; \
	$(ISOLATE) --share-network $(BIN)/pytest tests/test_package.py || status=1; \
	exit $$status

quick: .venv/all
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/all
	$(BIN)/python scripts/generate_docs.py

bench: .venv/all
	status=0; for name in launch training explain cluster; do $(BIN)/python benchmarks/$$name.py || status=1; echo; done; exit $$status

chaos: .venv/all
	$(ISOLATE) $(BIN)/python tests/chaos/chaos.py --rounds 500

# Not isolated: it needs no root, and in a PID namespace NVML could not tell which process holds a card.
gpu-test:
	@set -e; torch=$$($(PYTHON) tests/gpu/driver.py); test -n "$$torch" || exit 0; \
	$(MAKE) --no-print-directory .venv/gpu/ready; \
	test -n "$$FIRSTFAULT_PYTHON" || $(GPU_BIN)/pip install "$$torch" numpy; \
	$(GPU_BIN)/pytest -v -rsf --session-timeout 480 tests/gpu/on_gpu.py

gpu-rehearsal: .venv/all
	$(ISOLATE) $(BIN)/pytest -v -rsf --rehearse tests/gpu/on_gpu.py

.venv/gpu/ready: pyproject.toml requirements-dev.txt
	test -x $(GPU_BIN)/pip || $(PYTHON) -m venv .venv/gpu
	$(GPU_BIN)/pip install --quiet -c requirements-dev.txt pytest pytest-timeout --editable .
	touch $@

.venv/demo: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH_INDEX:%=--extra-index-url %) -c requirements-dev.txt torch numpy --editable .
	touch $@

.venv/all: .venv/demo
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

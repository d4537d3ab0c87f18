PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard src/hotloop/_backends/cuda/kernels/*.cuh)
# Prints the GPU extra that suits the installed driver, or nothing.
GPU_EXTRA := $(BIN)/python -c 'from hotloop._backends.selection import gpu_extra; print(gpu_extra() or "")'

.PHONY: demo test lint format benchmark sanitize

demo: .venv/installed
	$(BIN)/hotloop train

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 16

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: .venv/installed-for-tests
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# make benchmark ARGS="--device cuda"
benchmark: .venv/installed
	extra=$$($(GPU_EXTRA)); \
	  $(BIN)/pip install -q --group benchmark $${extra:+"jax[$$extra]" -e ".[$$extra]"}
	$(BIN)/python -m benchmarks $(ARGS)

# Needs a GPU, and compute-sanitizer from the CUDA toolkit. Where warpgroups have passed different
# numbers of their own barriers, racecheck reports hazards across a later __syncthreads.
PERSISTENT := batch_tiles stationary_halos narrow_weight_gradient
sanitize: .venv/installed-for-tests
	for tool in memcheck racecheck initcheck synccheck; do \
	  [ $$tool = racecheck ] && but="$(PERSISTENT:%=--kernel-name-exclude kns=%)" || but=; \
	  compute-sanitizer --tool $$tool $$but --error-exitcode 1 $(BIN)/python tests/sanitize.py || exit; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q -e .
	extra=$$($(GPU_EXTRA)); [ -z "$$extra" ] || $(BIN)/pip install -q -e ".[$$extra]"
	touch $@

# The tests compile the GPU kernels even where there is no GPU. NVRTC has no build for macOS.
.venv/installed-for-tests: .venv/installed
	extra=$$($(GPU_EXTRA)); [ "$$(uname)" = Darwin ] || extra="[$${extra:-cuda13}]"; \
	  group=test; [ "$$extra" != "[cuda12]" ] || group=test-cuda12; \
	  $(BIN)/pip install -q --no-compile --group $$group -e ".$$extra"
	touch $@

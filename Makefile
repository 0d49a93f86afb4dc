PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# tests/conftest.py groups and orders the tests.
PYTEST := $(BIN)/pytest -n auto --dist loadgroup --no-loadscope-reorder
# The tests of Triton's kernels and their launches, which differ between sm_80 and sm_90.
BY_ARCH := tests/runtime/cuda/test_replay.py tests/runtime/cuda/test_stored.py \
	$(patsubst %,tests/targets/gpu/test_%.py,gpu_kernels layer_argmax long_products narrow_weights positions_and_maps shared_launches)

.PHONY: demo docs test-fast test test-thorough coverage lint

demo: $(VENV)/installed-examples
	$(BIN)/dimc compile examples/minilm.py -o minilm.vmfb
	$(BIN)/python examples/minilm.py minilm.vmfb "How do I make my model run faster?" \
		"The soup needs a little more salt." \
		"A compiler can speed up neural network inference." \
		"Our train leaves at half past nine." \
		"Profile the slow parts before you optimise them."

test-fast: $(VENV)/installed-dev
	$(PYTEST) -m fast

test: $(VENV)/installed-dev
	$(PYTEST) -m "not thorough"

coverage: $(VENV)/installed-dev
	$(PYTEST) --cov=dimc --cov-report=term:skip-covered

test-thorough: $(VENV)/installed-dev $(VENV)/aarch64
	$(PYTEST) -m thorough
	CUDASIM_ARCH=sm_80 $(PYTEST) $(BY_ARCH) -k 'not (vulkan or mlir or many_shapes)'

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/installed-dev
	$(BIN)/ruff check . tools/dimc-opt
	$(BIN)/ruff format --check . tools/dimc-opt
	$(BIN)/mypy --strict dimc
	$(BIN)/lint-imports --no-logo

# IREE's runtime for Arm, which the thorough tests run under qemu-user.
$(VENV)/aarch64: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ --only-binary :all: --platform manylinux_2_28_aarch64 \
		--python-version 3.12 "$$($(BIN)/pip freeze | grep -i '^iree.base.runtime')"
	touch $@

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo docs test-fast test test-thorough coverage lint

demo: $(VENV)/installed-examples
	$(BIN)/dimc compile examples/minilm.py -o minilm.vmfb
	$(BIN)/python examples/minilm.py minilm.vmfb "How do I make my model run faster?" \
		"The soup needs a little more salt." \
		"A compiler can speed up neural network inference." \
		"Our train leaves at half past nine." \
		"Profile the slow parts before you optimise them."

test-fast: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadfile -m fast

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadfile -m "not thorough"

coverage: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadfile --cov=dimc --cov-report=term:skip-covered

test-thorough: $(VENV)/installed-dev $(VENV)/aarch64
	$(BIN)/pytest -n auto --dist loadfile -m thorough
	CUDASIM_ARCH=sm_80 $(BIN)/pytest -n auto --dist loadfile tests/runtime/cuda tests/targets/gpu -k 'not vulkan'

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

# Every target sets up what it needs: system packages, .venv and the build.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is a computer? Answer in one sentence.
PYTHON ?= python3
WERROR ?= $(if $(CI),ON,OFF)

BIN := .venv/bin
BUILD := build/dev
OLD_BNB := build/bitsandbytes-0.49
export PROMPT PYTHON
# The version of clang-format and clang-tidy. Versions disagree, so lint is defined by this one.
export LLVM ?= 22

.PHONY: run test test-all lint format bench build clean
.NOTPARALLEL:

run: build
	$(BIN)/anybit run "$(MODEL)" "$$PROMPT"

test: .venv/test.stamp build
	cmake --build $(BUILD)
	ctest --preset dev --output-junit ctest.xml
	@test -z "$(CI)" || ! grep '<skipped' $(BUILD)/ctest.xml # In CI, nothing may be skipped.
	$(BIN)/pytest tests/python
	$(BIN)/pytest tests/adapter

# Also what takes minutes or gigabytes.
test-all: test
	$(BIN)/pytest tests/python -m slow
	$(BIN)/pytest tests/adapter -m slow
	test -d $(OLD_BNB) || $(BIN)/pip install --quiet --no-deps --target $(OLD_BNB) 'bitsandbytes==0.49.*'
	PYTHONPATH=$(CURDIR)/$(OLD_BNB) $(BIN)/pytest tests/adapter

lint: .venv/lint.stamp .venv/test.stamp build
	scripts/system-packages.sh lint
	scripts/lint.sh

format: .venv/lint.stamp
	scripts/system-packages.sh lint
	scripts/lint.sh --format

bench: .venv/bench.stamp .venv/test.stamp build
	$(BIN)/python bench/run.py

# One build serves the C++ tests and Python: the module is built into python/anybit, which .venv
# imports in place.
build: .venv/base.stamp
	@scripts/system-packages.sh build
	@test -f $(BUILD)/build.ninja && grep -qx 'ANYBIT_WERROR:BOOL=$(WERROR)' $(BUILD)/CMakeCache.txt \
	  || cmake --preset dev -DANYBIT_WERROR=$(WERROR)
	@cmake --build $(BUILD) --target _core

.venv/base.stamp: pyproject.toml
	@scripts/system-packages.sh build
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=23.1' 'scikit-build-core>=0.10' 'nanobind>=3,<4'
	$(BIN)/pip install --quiet --no-build-isolation --editable . -C wheel.cmake=false -C editable.mode=inplace
	@touch $@

.venv/%.stamp: .venv/base.stamp
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install --quiet --no-binary llama-cpp-python \
	  $$($(BIN)/python scripts/requirements.py $*)
	@touch $@

clean:
	rm -rf build python/anybit/*.so

# Every target sets up what it needs: system packages, .venv and the build.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is a computer? Answer in one sentence.
PYTHON ?= python3
WERROR ?= $(if $(CI),ON,OFF)

BIN := .venv/bin
BUILD := build/dev
CACHE := $(BUILD)/CMakeCache.txt
JOBS := $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
ON_LINUX := $(if $(filter Linux,$(shell uname)),ON,OFF)
ONEAPI := build/oneapi/bin/icpx
WITH_PLUGINS := -DANYBIT_USE_MLX=ON -DANYBIT_USE_OPENCL=$(ON_LINUX) -DANYBIT_USE_CUDA=$(ON_LINUX)
# CI builds only once, so it compiles files in groups.
CONFIGURE_DEV := cmake --preset dev -DANYBIT_WERROR=$(WERROR) -DCMAKE_UNITY_BUILD=$(if $(CI),ON,OFF)
export PROMPT PYTHON WITH_PLUGINS
# The version of Clang and its tools. Versions disagree, so lint is defined by this one.
export LLVM ?= 22

.PHONY: run test test-cpp test-plugins test-cuda plugins sdks check-cuda gpu-bundle wheel lint lint-workflows format bench build clean
.NOTPARALLEL:

# A first run takes the quick build. Any other target makes it a full one, which it then stays.
run: .venv/base.stamp
	$(call build_module,$(if $(shell grep -sx 'ANYBIT_QUICK_BUILD:BOOL=OFF' $(CACHE)),OFF,ON))
	$(BIN)/anybit run "$(MODEL)" "$$PROMPT"

SECOND_HALF := $(patsubst %,tests/python/test_%.py,experts families gguf gguf_keys gguf_layouts gguf_types \
  gradients lora lora_layouts quantized_checkpoints real_checkpoints search stored_formats trails train tuning writing_gguf)
test: .venv/test.stamp test-cpp
	@scripts/system-packages.sh test
	@# Side by side, since most of their time is spent on one core.
	($(BIN)/pytest tests/adapter && $(BIN)/pytest $(SECOND_HALF)) >$(BUILD)/adapter.log 2>&1 & adapter=$$!; \
	  $(BIN)/pytest tests/python $(SECOND_HALF:%=--ignore=%); status=$$?; \
	  wait $$adapter || status=1; cat $(BUILD)/adapter.log; exit $$status

test-cpp: build
	cmake --build $(BUILD)
	ctest --preset dev --parallel $(JOBS) --output-junit ctest.xml
	@test -z "$(CI)" || ! grep '<skipped' $(BUILD)/ctest.xml # In CI, nothing may be skipped.

# The MLX plug-in, and on Linux OpenCL and CUDA. From then on, every build of this folder has them.
plugins: sdks build

sdks: .venv/plugins.stamp
	scripts/system-packages.sh plugins
	command -v nvcc >/dev/null || test -x /usr/local/cuda/bin/nvcc || test $(ON_LINUX) = OFF \
	  || $(BIN)/pip install --quiet $$($(BIN)/python scripts/requirements.py nvcc)
	grep -qsx 'ANYBIT_USE_MLX:BOOL=ON' $(CACHE) \
	  || $(CONFIGURE_DEV) $(WITH_PLUGINS)

test-plugins: .venv/test.stamp .venv/conda.stamp plugins $(if $(filter ON,$(ON_LINUX)),gpu-bundle)
	cmake --build $(BUILD)
	$(BIN)/pytest tests/plugins

# On an NVIDIA GPU if there is one, and else on the emulator.
HAS_CUDA_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU)
SLOW_TOO = $(if $(filter test-all,$(MAKECMDGOALS)),(slow or not slow),not slow)
CUDA_PYTEST = $(if $(filter 0,$(HAS_CUDA_GPU)),LD_LIBRARY_PATH=$(CURDIR)/$(BUILD)/cuda-emulator \
  $(BIN)/pytest -m '$(SLOW_TOO)',$(BIN)/pytest -m '$(SLOW_TOO) and not emulated')
test-cuda: .venv/test.stamp .venv/disassembler.stamp gpu-bundle build/cutlass
	cmake --build $(BUILD) --target cuda_emulator
	$(CUDA_PYTEST) tests/cuda/test_kit.py >$(BUILD)/cuda-kit.log 2>&1 & kit=$$!; \
	  $(CUDA_PYTEST) tests/cuda --ignore tests/cuda/test_kit.py; status=$$?; \
	  wait $$kit || status=1; cat $(BUILD)/cuda-kit.log; exit $$status

# For its CuTe headers, an oracle of the tensor cores' layouts.
build/cutlass: | .venv/base.stamp
	$(BIN)/pip install --quiet --no-deps --target $@ 'nvidia-cutlass>=4.2,<5'

# For a machine with an NVIDIA GPU.
check-cuda: plugins
	cmake --build $(BUILD) --target cuda_atomics_test
	$(BUILD)/bin/cuda_atomics_test --gtest_brief
	$(BUILD)/bin/anybit-check cuda --time

# For one that has nothing but NVIDIA's driver.
gpu-bundle: plugins
	cmake --build $(BUILD) --target anybit-report cuda_atomics_test cuda_bounds_test cuda_limits opencl_atomics_test
	scripts/gpu-bundle.sh $(BUILD) build/gpu-bundle

# A wheel and an RPM file that need no compiler, in build/dist.
WHEEL_PYTHON ?= 3.12
wheel: .venv/conda.stamp .venv/nvcc.stamp
	scripts/system-packages.sh test
	scripts/packages.sh $(WHEEL_PYTHON)

include scripts/lanes.mk

$(ONEAPI): | .venv/conda.stamp
	$(BIN)/python scripts/conda_environment.py "$(CURDIR)/build/oneapi" 'dpcpp_linux-64=2025.3' 'intel-opencl-rt=2025.3'

lint: .venv/lint.stamp .venv/test.stamp .venv/conda.stamp plugins
	scripts/system-packages.sh lint
	scripts/lint.sh

# With your own actionlint, or else conda-forge's.
lint-workflows: export PATH := $(PATH):$(CURDIR)/build/actionlint/bin
lint-workflows: .venv/conda.stamp
	command -v actionlint || $(BIN)/python scripts/conda_environment.py build/actionlint actionlint
	env actionlint

format: .venv/lint.stamp
	scripts/system-packages.sh lint
	scripts/lint.sh --format

# BENCH takes the options of bench/run.py, such as --short.
bench: .venv/bench.stamp .venv/plugins.stamp .venv/test.stamp build
	$(BIN)/python bench/run.py $(BENCH)

# One build serves the C++ tests and Python: the module is built into python/anybit, which .venv
# imports in place.
build: .venv/base.stamp
	$(call build_module,OFF)
	@cmake --build $(BUILD) --target anybit-check

define build_module
@scripts/system-packages.sh build
@test -f $(BUILD)/build.ninja && grep -qx 'ANYBIT_WERROR:BOOL=$(WERROR)' $(CACHE) \
  && grep -qx 'ANYBIT_QUICK_BUILD:BOOL=$(1)' $(CACHE) \
  || $(CONFIGURE_DEV) -DANYBIT_QUICK_BUILD=$(1)
@cmake --build $(BUILD) --target _core plugins
endef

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
	rm -rf build python/anybit/*.so python/anybit/anybit-plugins

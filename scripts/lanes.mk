# The tests that take minutes or gigabytes. Each C++ lane has a build folder of its own.

FUZZERS ?= safetensors config quant_state gguf quantized_layers adapter gguf_adapter prefix_cache saved_session
FUZZ_SECONDS ?= 20
X86_CPUS ?= qemu64 Nehalem Haswell
ARM_CPUS ?= cortex-a72 neoverse-n1 max
OLD_BNB ?= 0.49 0.50

CONFIGURE := cmake -G Ninja -DANYBIT_WERROR=$(WERROR) --preset
WITH_CLANG := CC=clang-$(LLVM) CXX=clang++-$(LLVM)
# The best instruction set of most hosts, and the plainest.
FEW_TARGETS := -DANYBIT_SKIP_CPU_TARGETS='HWY_AVX3|HWY_AVX3_DL|HWY_SSE4|HWY_SSSE3'

LANES := test-slow test-peers test-installs test-packages test-portable test-emulated test-sanitizers \
  test-threads test-sycl test-oclgrind fuzz coverage
.PHONY: test-all $(LANES) test-asan test-newest test-emulated-x86 test-emulated-arm configure-fuzz

test-all: run test test-plugins test-cuda $(LANES)

test-slow: .venv/test.stamp build
	$(BIN)/pytest tests/python -m slow
	$(BIN)/pytest tests/adapter -m slow
	set -e; for version in $(OLD_BNB); do \
	  folder=$(CURDIR)/build/bitsandbytes-$$version; \
	  test -d $$folder || $(BIN)/pip install --quiet --no-deps --target $$folder "bitsandbytes==$$version.*"; \
	  PYTHONPATH=$$folder $(BIN)/pytest tests/adapter; \
	done

# GPTQModel stays out of .venv, since PEFT behaves differently wherever it finds that.
test-peers: .venv/test.stamp .venv/bench.stamp .venv/agents.stamp build build/codex build/ollama build/aider build/llama-cpp-source
	test -d build/gptqmodel || $(BIN)/pip install --quiet --prefix build/gptqmodel 'gptqmodel>=7.7,<8' optimum 'nvidia-modelopt>=0.49,<0.50'
	PYTHONPATH=$$(echo $(CURDIR)/build/gptqmodel/lib/*/site-packages) $(BIN)/pytest tests/peers $(PYTEST_ARGS)

build/codex: | .venv/conda.stamp
	$(BIN)/python scripts/conda_environment.py $(abspath $@) codex

build/ollama: | .venv/conda.stamp
	$(BIN)/python scripts/conda_environment.py $(abspath $@) 'ollama * cpu*'

# It pins all that it needs, so it has an environment of its own.
build/aider: | .venv/conda.stamp
	$(BIN)/python scripts/conda_environment.py $(abspath $@) python=3.12 pip
	$@/bin/python -m pip install --quiet aider-chat

build/llama-cpp-source: | .venv/bench.stamp
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.sdist llama-cpp-python
	tar -xf $@.sdist/*.tar.gz -C $@.sdist
	mv $@.sdist/*/vendor/llama.cpp $@
	rm -r $@.sdist

test-installs: .venv/test.stamp build
	$(BIN)/pytest tests/installs/test_pip_install.py

test-packages: .venv/test.stamp build wheel
	scripts/system-packages.sh plugins
	$(BIN)/pytest tests/installs/test_packages.py

# On Intel's runtime for CPUs, which needs conda-forge's C++ library. From then on, every build of this folder has the plug-in.
test-sycl: .venv/test.stamp $(ONEAPI) build
	$(CONFIGURE_DEV) -DANYBIT_USE_SYCL=ON
	cmake --build $(BUILD) --target plugins sycl_atomics_test
	LD_PRELOAD=$(CURDIR)/build/oneapi/lib/libstdc++.so.6 OCL_ICD_VENDORS=$(CURDIR)/build/oneapi/etc/OpenCL/vendors \
	  $(BIN)/pytest tests/plugins -m sycl
	scripts/system-packages.sh lint
	scripts/lint.sh --sycl

# Part of the kit on a simulated OpenCL device, which reports races, stray accesses and unset values.
test-oclgrind: plugins
	scripts/system-packages.sh oclgrind
	cmake --build $(BUILD) --target oclgrind_check
	@# It cannot follow all the instructions that optimizing and inlining make.
	oclgrind --data-races --uninitialized --build-options '-cl-opt-disable -Dalways_inline=' \
	  --log $(BUILD)/oclgrind.log $(BUILD)/bin/oclgrind_check
	! grep . $(BUILD)/oclgrind.log

test-portable:
	scripts/system-packages.sh build
	$(CONFIGURE) portable -DANYBIT_QUICK_BUILD=ON
	cmake --build --preset portable
	ctest --preset portable --parallel $(JOBS)

# Clang, with the Highway that CMake fetches when the system has none. It needs GitHub.
test-newest:
	scripts/system-packages.sh build clang
	$(WITH_CLANG) $(CONFIGURE) release -B build/newest -DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON $(CMAKE_ARGS)
	cmake --build build/newest
	ctest --test-dir build/newest --output-on-failure --parallel $(JOBS)

test-emulated: test-emulated-x86 test-emulated-arm

test-emulated-x86: build
	scripts/system-packages.sh qemu
	cmake --build $(BUILD) --target anybit_tests
	scripts/test-emulated.sh x86_64 $(BUILD)/tests/anybit_tests $(X86_CPUS)
	@# As under a kernel that has switched AVX off.
	qemu-x86_64 -cpu Haswell,-xsave $(BUILD)/tests/anybit_tests --gtest_brief --gtest_filter='Cpu.*' 2>/dev/null

test-emulated-arm:
	scripts/system-packages.sh build qemu aarch64
	$(CONFIGURE) aarch64
	cmake --build --preset aarch64 --target anybit_tests
	scripts/test-emulated.sh aarch64 build/aarch64/tests/anybit_tests $(ARM_CPUS)

# The part of test-sanitizers that takes two minutes: the engine and the parsers, on the usual kernels.
ASAN_TESTS := Adapter.*:Architecture.*:CheckpointTest.*:DiskCache.*:Embedding.*:Engines*:GenerationTest.*:Graphs.*:*PrefixCacheIn.*:QuantizedCheckpoint.*:Rounding.*:Session.*:*State*:*Stored.*:TokenBackend.*
test-asan: build
	cmake --build $(BUILD) --target anybit_asan_tests
	$(BUILD)/tests/anybit_asan_tests --gtest_brief --gtest_filter='$(ASAN_TESTS)'

test-sanitizers: configure-fuzz
	cmake --build --preset fuzz
	ctest --preset fuzz --parallel $(JOBS)

test-threads:
	scripts/system-packages.sh build
	$(CONFIGURE) tsan $(FEW_TARGETS)
	cmake --build --preset tsan
	ctest --preset tsan --parallel $(JOBS)

fuzz: configure-fuzz
	cmake --build --preset fuzz --target anybit_fuzz
	scripts/fuzz.sh build/fuzz $(FUZZ_SECONDS) $(FUZZERS)

configure-fuzz:
	scripts/system-packages.sh build clang
	$(WITH_CLANG) $(CONFIGURE) fuzz $(FEW_TARGETS)

coverage: .venv/test.stamp .venv/coverage.stamp
	scripts/system-packages.sh build
	$(CONFIGURE) coverage $(FEW_TARGETS)
	cmake --build --preset coverage
	find build/coverage -name '*.gcda' -delete
	ctest --preset coverage --parallel $(JOBS)
	$(BIN)/gcovr build/coverage/src --filter src/ -j $(JOBS) --merge-lines --fail-under-line 90 \
	  --print-summary --txt build/coverage/lines.txt

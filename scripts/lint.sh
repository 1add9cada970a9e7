#!/usr/bin/env bash
# Checks all code, or with --format rewrites it. `make lint` and `make format` set up the tools.
# The files that need oneAPI's headers get clang-tidy only with --sycl, which `make test-sycl` runs.
set -euo pipefail
cd "$(dirname "$0")/.."
bin=.venv/bin

mapfile -t sources < <(find include src ext tools tests python/bindings examples \
  -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cl' -o -name '*.cuh' -o -name '*.metal' |
  grep -v ^tests/released/)

if [[ ${1:-} == --format ]]; then
  "clang-format-$LLVM" -i "${sources[@]}"
  $bin/ruff format --quiet
  exec $bin/ruff check --quiet --fix
fi

if [[ ${1:-} == --sycl ]]; then
  # The kernels, which use the declarations of program.cpp, are left out.
  exec "clang-tidy-$LLVM" --quiet --checks=-misc-unused-using-decls ext/sycl/*.cpp -- -std=c++20 \
    -Iext -Iinclude -isystem build/oneapi/include -Wno-unknown-attributes \
    -DKERNELS='"/dev/null"' -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING
fi

"clang-format-$LLVM" --dry-run -Werror "${sources[@]}"
$bin/ruff format --check --quiet
$bin/ruff check --quiet
$bin/mypy
shellcheck scripts/*.sh tools/report/run.sh .ci/run
# PoCL takes more than OpenCL C 1.2 allows, and NVIDIA's driver does not.
"clang-tidy-$LLVM" --quiet --config='{Checks: "-*,bugprone-macro-repeated-side-effects"}' \
  build/dev/ext/opencl/*.cl -- -x cl -cl-std=CL1.2 -pedantic-errors

# A build folder of its own, only configured: clang cannot read GCC's precompiled header, and one
# instruction set shows all the code, where six would show it six times.
read -ra plugins <<<"$WITH_PLUGINS"
rm -rf build/lint
cmake --preset dev -B build/lint --log-level=WARNING -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_CXX_FLAGS=-DHWY_COMPILE_ONLY_STATIC "${plugins[@]}" >/dev/null
# Most of the time goes into headers, so files are read in CMake's groups where they have one.
# One that no target has, such as the fuzzer, gets another's flags, and so may lack its folders.
mapfile -t groups < <(find build/lint -path '*/Unity/*' -type f -not -path '*/nanobind*')
{
  printf '%s\n' "${groups[@]}"
  printf '%s\n' "${sources[@]}" | grep -E '\.c(pp)?$' | grep -v ext/sycl/ |
    grep -vxFf <(sed -n "s|^#include \"$PWD/\(.*\)\"|\1|p" "${groups[@]}")
} | xargs -P "$(nproc)" -n 1 "clang-tidy-$LLVM" -p build/lint --quiet --extra-arg=-I"$PWD"/{include,src,tests,tools}
echo "lint: no findings in ${#sources[@]} C and C++ files or the Python code"

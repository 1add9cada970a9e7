#!/usr/bin/env bash
# Installs the system packages that a job lacks, and says which.
# Usage: system-packages.sh build|plugins|lint
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  exit 0 # Not Debian or Ubuntu: CMake says what is missing, and fetches the libraries.
fi

missing=()
installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
# need PACKAGE [COMMAND...]: the package is not needed if the command succeeds.
need() {
  local package=$1
  shift
  if (($#)); then "$@" >/dev/null 2>&1; else installed "$package"; fi || missing+=("$package")
}

python=${PYTHON:-python3}
case ${1:-} in
build)
  need g++ command -v "${CXX:-c++}"
  need cmake command -v cmake
  need ninja-build command -v ninja
  need git command -v git
  need ca-certificates
  need python3-venv "$python" -c 'import ensurepip'
  need python3-dev "$python" -c \
    'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
  need libhwy-dev
  need nlohmann-json3-dev
  need libxxhash-dev
  need libgtest-dev
  need libgmock-dev
  ;;
plugins)
  need ocl-icd-opencl-dev
  need opencl-c-headers
  need pocl-opencl-icd # OpenCL on the CPU. A GPU's driver comes from its maker.
  ;;
lint)
  need "clang-format-$LLVM" command -v "clang-format-$LLVM"
  need "clang-tidy-$LLVM" command -v "clang-tidy-$LLVM"
  ;;
*)
  echo "usage: $0 build|plugins|lint" >&2
  exit 2
  ;;
esac
((${#missing[@]})) || exit 0

echo "Installing missing system packages: ${missing[*]}" >&2
as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "That needs root. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null

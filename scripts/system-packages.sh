#!/usr/bin/env bash
# Installs the system packages that the jobs lack, with apt, dnf or brew, and says which.
# Usage: system-packages.sh JOB...
set -euo pipefail

if command -v apt-get >/dev/null; then
  manager=apt-get
elif command -v dnf >/dev/null; then
  manager=dnf
else
  # On a Mac, Homebrew gives the tools. CMake says what else is missing, and fetches the libraries.
  for tool in cmake ninja pkg-config; do
    command -v $tool >/dev/null || ! command -v brew >/dev/null || brew install $tool
  done
  exit 0
fi

installed() {
  if [[ $manager == dnf ]]; then
    rpm -q --whatprovides "$1"
    return
  fi
  # Without an architecture in its name, a package might be found for another one.
  local architecture=${1#*:}
  [[ $1 == *:* ]] || architecture=$(dpkg --print-architecture)
  dpkg-query -W -f '${db:Status-Status} ${Architecture}\n' "${1%:*}" |
    grep -Ex "installed (all|$architecture)"
}

missing=()
# need DEB RPM [COMMAND...]: the package is not needed if the command succeeds, or if it is named -.
need() {
  local package=$1
  [[ $manager == apt-get ]] || package=$2
  shift 2
  (($#)) || set -- installed "$package"
  [[ $package == - ]] || "$@" >/dev/null 2>&1 || missing+=("$package")
}

python=${PYTHON:-python3}
for job in "$@"; do
  case $job in
  build)
    need g++ gcc-c++ command -v "${CXX:-c++}"
    need - libstdc++-static
    need cmake cmake command -v cmake
    need ninja-build ninja-build command -v ninja
    need git git command -v git
    need ca-certificates ca-certificates
    need python3-venv python3 "$python" -c 'import ensurepip'
    need python3-dev python3-devel "$python" -c \
      'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
    need libhwy-dev highway-devel
    need nlohmann-json3-dev json-devel
    need libxxhash-dev xxhash-devel
    need libgtest-dev gtest-devel
    need libgmock-dev gmock-devel
    ;;
  test)
    need pkg-config pkgconf-pkg-config command -v pkg-config
    need dpkg-dev dpkg-dev command -v dpkg-shlibdeps
    need file file command -v file
    need chromium chromium
    need espeak-ng espeak-ng command -v espeak-ng
    need rpm rpm-build command -v rpmbuild
    ;;
  plugins)
    need ocl-icd-opencl-dev ocl-icd-devel
    need opencl-c-headers opencl-headers
    need libzstd-dev libzstd-devel # For the CUDA emulator.
    need pocl-opencl-icd pocl # OpenCL on the CPU. A GPU's driver comes from its maker.
    ;;
  oclgrind)
    need oclgrind oclgrind command -v oclgrind
    ;;
  lint)
    need "clang-format-$LLVM" - command -v "clang-format-$LLVM"
    need "clang-tidy-$LLVM" - command -v "clang-tidy-$LLVM"
    need shellcheck ShellCheck command -v shellcheck
    ;;
  clang)
    need "clang-$LLVM" clang command -v "clang++-$LLVM"
    need "libclang-rt-$LLVM-dev" compiler-rt
    ;;
  texts)
    need fortunes -
    need debian-history -
    ;;
  qemu)
    need qemu-user qemu-user command -v qemu-aarch64
    ;;
  aarch64)
    need g++-aarch64-linux-gnu - command -v aarch64-linux-gnu-g++
    need libhwy-dev:arm64 -
    need libgtest-dev:arm64 -
    need libgmock-dev:arm64 -
    ;;
  *)
    echo "$0: '$job' is none of build, test, plugins, oclgrind, lint, clang, texts, qemu and aarch64" >&2
    exit 2
    ;;
  esac
done
((${#missing[@]})) || exit 0

echo "Installing missing system packages: ${missing[*]}" >&2
as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "That needs root. As root, run: $manager install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
if [[ $manager == dnf ]]; then
  exec "${as_root[@]}" dnf install -y -q "${missing[@]}"
fi
[[ ${missing[*]} != *:arm64* ]] || "${as_root[@]}" dpkg --add-architecture arm64
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null

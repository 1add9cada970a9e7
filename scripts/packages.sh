#!/usr/bin/env bash
# Writes build/dist: a manylinux_2_28 wheel for Python VERSION, and an RPM file. Both run wherever
# there is glibc 2.28 or newer. From 3.12 on, the wheel serves later versions too.
# Usage: packages.sh VERSION
set -euo pipefail
cd "$(dirname "$0")/.."
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
tools=$PWD/build/manylinux-$1
build=$PWD/build/packages

if [ ! -d "$tools" ]; then
  .venv/bin/python scripts/conda_environment.py "$tools" "python=$1" pip "gxx_$platform=14" \
    "sysroot_$platform=2.28" nlohmann_json xxhash ocl-icd opencl-headers patchelf
  # Debian 12's Highway runs on old systems. conda-forge's needs a newer libgcc than they have.
  (cd /usr && cp -a --parents include/hwy lib/*/libhwy* lib/*/cmake/hwy "$tools")
  # This compiler would write its own folder into every library's search path.
  sed -i "s|-rpath $tools/lib||" "$tools"/lib/gcc/*/*/specs
fi
"$tools/bin/python" -m pip install --quiet auditwheel
export CC=$tools/bin/$machine-conda-linux-gnu-gcc CXX=$tools/bin/$machine-conda-linux-gnu-g++
# Such old systems have an old C++ library too.
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,-rpath-link,$tools/lib" CMAKE_PREFIX_PATH=$tools
export hwy_DIR=$tools/lib/$machine-linux-gnu/cmake/hwy

rm -rf "$build/wheel" build/dist
"$tools/bin/python" -m pip wheel --no-deps --wheel-dir "$build/wheel" . -C "build-dir=$build" \
  -C wheel.py-api=cp312 \
  -Ccmake.define.{ANYBIT_USE_OPENCL=ON,ANYBIT_USE_CUDA=ON,ANYBIT_INSTALL=ON,CMAKE_UNITY_BUILD=ON,CMAKE_INSTALL_LIBDIR=lib64}
# OpenCL's loader comes with a device's driver.
PATH=$tools/bin:$PATH auditwheel repair --plat "manylinux_2_28_$machine" --only-plat \
  --exclude libOpenCL.so.1 --wheel-dir build/dist "$build"/wheel/*.whl
cpack --config "$build/CPackConfig.cmake" -G RPM -B "$build/rpm"
cp "$build"/rpm/*.rpm build/dist
ls build/dist

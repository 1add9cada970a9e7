#!/usr/bin/env bash
# gpu-bundle.sh BUILD BUNDLE: gathers what `make gpu-bundle` has built into a folder that can be moved.
set -euo pipefail
build=$1
bundle=$2

rm -rf "$bundle"
mkdir -p "$bundle/bin"
# The programs look for plug-ins in the library folder that they were configured with.
libraries=$(sed -n 's/^CMAKE_INSTALL_LIBDIR:PATH=//p' "$build/CMakeCache.txt")
mkdir -p "$bundle/lib" "$bundle/$libraries/anybit-plugins"
cp "$(dirname "$0")/../tools/report/run.sh" "$bundle"
cp "$build"/bin/{anybit-report,anybit-check,cuda_atomics_test,cuda_bounds_test,cuda_limits,opencl_atomics_test} "$bundle/bin"
cp "$build/$libraries"/anybit-plugins/anybit_{cuda,opencl}.so "$bundle/$libraries/anybit-plugins"
programs=("$bundle"/bin/* "$bundle/$libraries"/anybit-plugins/*)
strip "${programs[@]}"

# The C and C++ libraries stay the machine's own, since its drivers are built against those.
ldd "${programs[@]}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|pthread|gcc_s|stdc\+\+)\./ { print $3 }' |
  sort -u | xargs -I{} cp -L {} "$bundle/lib"
echo "$bundle has $(du -sm "$bundle" | cut -f1) MB. Copy it to a machine, and run its run.sh."

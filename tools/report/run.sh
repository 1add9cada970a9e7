#!/bin/sh
# Checks and times this machine's CPU and GPU in under 8 minutes, and writes anybit-report.json.
# It needs 7 GB in TMPDIR. `run.sh --help` has the options.
export PATH="${PATH:-/usr/bin:/bin}"
here=$(dirname "$(readlink -f "$0")")
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

# Containers often have NVIDIA's OpenCL library without the file that registers it.
if [ -z "${OCL_ICD_VENDORS:-}" ] && [ -e /dev/nvidiactl ] &&
  ! grep -qs nvidia /etc/OpenCL/vendors/*.icd; then
  export OCL_ICD_VENDORS=libnvidia-opencl.so.1
fi
exec "$here/bin/anybit-report" "$@"

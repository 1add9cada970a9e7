#!/usr/bin/env bash
# Runs the C++ tests, and with them the conformance kit, under qemu-user.
# Usage: test-emulated.sh x86_64|aarch64 PROGRAM CPU...
# EMULATED_TESTS, a GoogleTest filter, chooses some of them.
set -euo pipefail
export emulator=qemu-$1 program=$2
shift 2

# qemu 7.2 itself crashes when the child of a process with threads starts a thread.
export filter="${EMULATED_TESTS:-*}-Parallel.WorksInTheChildOfABusyParent"

emulate() {
  local log=$program.$1.log
  if ! "$emulator" -cpu "$1" "$program" "--gtest_filter=$filter" >"$log" 2>&1; then
    grep -Ev "^\[ +OK \]|TCG doesn't support" "$log" | tail -n 60
    echo "$1: failed; see $log"
    return 1
  fi
  echo "$1: $(grep PASSED "$log") Instruction sets:" \
    "$(sed -n 's|.*OK . All/CpuTarget.ConformsOnEveryOp/\([^ ]*\).*|\1|p' "$log" | xargs)"
  [[ -z ${CI:-} ]] || ! grep SKIPPED "$log"
}
export -f emulate
printf '%s\n' "$@" | xargs -P "$(nproc)" -I CPU bash -c 'emulate CPU'

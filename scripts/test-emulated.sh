#!/usr/bin/env bash
# Runs the C++ tests under qemu-user. Usage: test-emulated.sh x86_64|aarch64 PROGRAM CPU...
set -euo pipefail
emulator=qemu-$1 program=$2
shift 2

# Left out, because of the emulator: it cannot start threads after a fork, or start the program anew.
filter='-Parallel.WorksInTheChildOfABusyParent:TokenBackend.AnotherProcess*'
printf '%s\n' "$@" | xargs -P "$(nproc)" -I CPU sh -c \
  'echo "CPU: $("$0" -cpu CPU "$1" --gtest_brief --gtest_filter="$2" 2>&1 || echo FAILED)"' \
  "$emulator" "$program" "$filter" | grep -v "TCG doesn't support" | tee "$program.emulated.log"
! grep -q FAILED "$program.emulated.log"

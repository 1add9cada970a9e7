#!/usr/bin/env bash
# Runs fuzzers side by side. Their corpora, logs and findings stay in the build folder.
# Usage: fuzz.sh BUILD_FOLDER SECONDS TARGET...
set -euo pipefail
cd "$1"
export seconds=$2
shift 2

fuzz() {
  if ! tests/anybit_fuzz "--target=$1" "corpus/$1" -seed=1 "-max_total_time=$seconds" -timeout=20 \
    -print_final_stats=1 "-artifact_prefix=$1-" 2>"$1.log"; then
    tail -n 60 "$1.log"
    return 1
  fi
  echo "$1: $(grep '^Done' "$1.log")"
}
export -f fuzz
printf '%s\n' "$@" | xargs -P "$(nproc)" -I TARGET bash -c 'fuzz TARGET'

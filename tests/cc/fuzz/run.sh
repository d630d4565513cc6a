#!/usr/bin/env bash
# Runs each fuzzer of a `make fuzz` build: for a fixed number of inputs from a fixed seed, or for
# SECONDS from a random one. An input that fails is kept in BUILD/findings; to see it fail again,
# give that file to the fuzzer as its only argument.
set -euo pipefail
build=${1:?usage: $0 BUILD [SECONDS]}
seconds=${2:-}

# Each takes 10 to 15 seconds.
declare -A runs=([safetensors]=10000 [manifest]=1000 [coordinator]=200 [shard]=500)

# Every input writes and syncs files, which is many times faster in memory.
[[ -w /dev/shm ]] && export TMPDIR=/dev/shm
TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
mkdir -p "$build/findings"

# Recording a stack for each allocation, and looking for leaks after each input, would halve the
# speed. Leaks are still found at the end, and a finding shows its stacks when it is run again.
export ASAN_OPTIONS=malloc_context_size=2

status=0
for name in "${!runs[@]}"; do
  if [[ -n $seconds ]]; then
    corpus=$build/corpus/$name # Kept, so that the next long run goes on from this one.
    extent=(-max_total_time="$seconds")
  else
    corpus=$TMPDIR/$name
    extent=(-seed=1 -runs="${runs[$name]}")
  fi
  mkdir -p "$corpus"
  log=$build/$name.log
  # Inputs are small, so a large allocation means that a length in one was believed.
  if "$build/bin/${name}_fuzzer" "$corpus" "${extent[@]}" -max_len=16384 -malloc_limit_mb=32 \
    -rss_limit_mb=1024 -timeout=30 -detect_leaks=0 -print_funcs=0 \
    -artifact_prefix="$build/findings/$name-" 2>"$log"; then
    echo "$name: $(tail -n 1 "$log"), $(grep -o 'cov: [0-9]*' "$log" | tail -n 1)"
  else
    grep -v '^#[0-9]' "$log" | tail -n 100
    echo "$name: FAILED"
    status=1
  fi
done
exit $status

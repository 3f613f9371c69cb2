#!/usr/bin/env bash
# run.sh [SECONDS [TARGET...]] fuzzes gguf, safetensors and config, or the targets that are named.
# It needs Clang 19 with its runtime libraries, which CLANG may name, and a PYTHON that can run the
# tests. What it finds lies in build-fuzz, and is replayed there with `targets/TARGET FILE`.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || targets=(gguf safetensors config)

out=$PWD/build-fuzz
cmake -S . -B "$out" -G Ninja -DQMILL_CUDA_ARCHS=none -DQMILL_WERROR=ON
cmake --build "$out" --target qmill
cmake -S tests/fuzz -B "$out/targets" -G Ninja -DCMAKE_CXX_COMPILER="${CLANG:-clang++-19}" \
  -DQMILL_LIBRARY="$out/src/libqmill.a"
cmake --build "$out/targets"
[[ -d $out/corpus ]] ||
  PYTHONPATH=python:tests/python "${PYTHON:-.venv/bin/python}" tests/fuzz/write_seeds.py "$out"

# The words that the readers look for.
grep -rohE '"[A-Za-z0-9_.]{3,60}"' src/io src/models | sort -u >"$out/words"
cd "$out"
for target in "${targets[@]}"; do
  "targets/$target" "corpus/$target" -dict=words -max_len=16384 -max_total_time="$seconds" \
    -timeout=5 -malloc_limit_mb=100
done

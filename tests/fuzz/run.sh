#!/usr/bin/env bash
# Fuzzes the file readers for the given number of seconds. It needs Clang 19 with its
# runtime libraries, which CXX may name, and nlohmann_json.
set -euo pipefail
cd "$(dirname "$0")/../.."

out=build-fuzz
python3 tests/fuzz/write_seeds.py $out/corpus
"${CXX:-clang++}" -std=c++20 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -Iinclude -Isrc tests/fuzz/readers.cpp src/io/*.cpp src/formats/list.cpp -o $out/readers
$out/readers $out/corpus -artifact_prefix=$out/ -max_total_time="${1:-600}" -timeout=5 \
  -malloc_limit_mb=100

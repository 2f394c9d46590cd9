#!/usr/bin/env bash
# Builds the library once, and calls it from Python, Rust and C. $PYTHON must have dlbridge.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=${CARGO_TARGET_DIR:-target}/debug
library=$out/libkernel.so
[[ $(uname) != Darwin ]] || library=$out/libkernel.dylib

cargo build --quiet -p dlbridge-kernel --lib --example host
"${CC:-cc}" -Wall -Werror -Iinclude examples/kernel/host.c -o "$out/examples/host-c" -ldl

"${PYTHON:-python3}" examples/kernel/host.py "$library"
"$out/examples/host" "$library"
"$out/examples/host-c" "$library"

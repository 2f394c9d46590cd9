#!/usr/bin/env bash
# Builds the extensions into $PEERBENCH_OUT (default: $TMPDIR/peerbench). Linux, CPython >= 3.12.
# Usage: [PYTHON=python3] build.sh [TARGET...]   (default: every target)
set -euo pipefail
unset CDPATH
targets=(floor tricks nanobind pybind11 pybind11_torch tvm pyo3 dlbridge library kernels awaits_peers awaits)

fail() {
  echo "build.sh: $*" >&2
  exit 2
}

python=$(command -v "${PYTHON:-python3}") || fail "cannot find '${PYTHON:-python3}'; set PYTHON"
# Cargo runs in other folders, so paths must be absolute. Following links would leave the venv.
[[ $python == /* ]] || python=$PWD/$python
# The floor reads small ints through PyUnstable_Long_*, which CPython 3.12 added.
"$python" -c "import sys; sys.exit(sys.version_info < (3, 12) or sys.implementation.name != 'cpython')" ||
  fail "needs CPython 3.12 or later, but $python is $("$python" -V 2>&1); set PYTHON"

root=$(cd "$(dirname "$0")/.." && pwd)
ext=$root/benches/ext
out=${PEERBENCH_OUT:-${TMPDIR:-/tmp}/peerbench}
[[ $out == /* ]] || out=$PWD/$out
mkdir -p "$out"

# Assign the result before using it: `set -e` ignores a failure inside a command's arguments.
package_dir() {
  "$python" -c "
import importlib.util, sys
spec = importlib.util.find_spec('$1')
if spec is None:
    sys.exit(f'build.sh: {sys.executable} lacks the package $1; see benches/README.md')
print(spec.submodule_search_locations[0])"
}

tls_dialect=desc
[[ $(uname -m) != x86_64 ]] || tls_dialect=gnu2
python_include=$("$python" -c "import sysconfig; print(sysconfig.get_path('include'))")
flags=(-O3 -flto=auto -DNDEBUG -shared -fPIC -s -pthread -fvisibility=hidden -fno-plt
  -fno-stack-protector -fno-strict-aliasing -mtls-dialect="$tls_dialect"
  -ffunction-sections -fdata-sections -Wl,--gc-sections -I"$python_include")

compile_cxx() { "${CXX:-g++}" -std=c++20 "${flags[@]}" "$@"; }
compile_c_extension() {
  local numpy tvm
  numpy=$(package_dir numpy)
  tvm=$(package_dir tvm_ffi)
  "${CC:-gcc}" "${flags[@]}" -Wall -I"$numpy/_core/include" -I"$tvm/include" \
    "$ext/$1.c" -o "$out/pb_$1.so"
}
cargo_build() {
  PYO3_PYTHON=$python PYO3_BUILD_EXTENSION_MODULE=1 cargo build --quiet --release "$@"
}

build_floor() { compile_c_extension floor; }
build_tricks() { compile_c_extension tricks; }
build_nanobind() {
  local nanobind
  nanobind=$(package_dir nanobind)
  compile_cxx -DNB_COMPACT_ASSERTIONS -I"$nanobind/include" -I"$nanobind/ext/robin_map/include" \
    "$ext/nanobind.cc" "$nanobind/src/nb_combined.cpp" -o "$out/pb_nanobind.so"
}
build_pybind11() {
  local pybind11
  pybind11=$(package_dir pybind11)
  compile_cxx -I"$pybind11/include" "$ext/pybind11.cc" -o "$out/pb_pybind11.so"
}
build_pybind11_torch() {
  local pybind11 torch
  pybind11=$(package_dir pybind11)
  torch=$(package_dir torch)
  compile_cxx -I"$torch/include" -I"$torch/include/torch/csrc/api/include" -I"$pybind11/include" \
    "$ext/pybind11_torch.cc" -o "$out/pb_pybind11_torch.so" \
    -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -ltorch_cpu -ltorch_python
}
build_tvm() {
  local tvm
  tvm=$(package_dir tvm_ffi)
  compile_cxx -I"$tvm/include" "$ext/tvm.cc" -o "$out/pb_tvm.so" \
    -L"$tvm/lib" -Wl,-rpath,"$tvm/lib" -ltvm_ffi
}
build_pyo3() {
  # Building a copy keeps Cargo.lock out of the source tree.
  mkdir -p "$out/pyo3"
  cp -rp "$ext/pyo3/Cargo.toml" "$ext/pyo3/src" "$out/pyo3/"
  RUSTFLAGS="--cfg pyo3_disable_reference_pool" \
    cargo_build --manifest-path "$out/pyo3/Cargo.toml" --target-dir "$out/pyo3/target"
  cp "$out/pyo3/target/release/libpb_pyo3.so" "$out/pb_pyo3.so"
}
build_awaits_peers() {
  mkdir -p "$out/awaits/peers"
  cp -p "$ext/awaits/work.rs" "$out/awaits/"
  cp -p "$ext/awaits/peers/Cargo.toml" "$ext/awaits/peers/lib.rs" "$out/awaits/peers/"
  cargo_build --manifest-path "$out/awaits/peers/Cargo.toml" --target-dir "$out/awaits/target"
  cp "$out/awaits/target/release/libpb_awaits_peers.so" "$out/pb_awaits_peers.so"
}
compile_members() {
  local target_dir=$out/dlbridge-target package
  # Cargo and rustup find their settings from the working directory, not from the manifest.
  (cd "$root" && cargo_build "${@/#/--package=}" --target-dir "$target_dir")
  for package; do
    cp "$target_dir/release/lib$package.so" "$out/$package.so"
  done
}
build_dlbridge() { compile_members pb_dlbridge pb_dlbridge_hold; }
build_library() {
  local target_dir=$out/library-target
  (cd "$root" && cargo_build --package=pb_dlbridge --package=pb_dlbridge_hold \
    --no-default-features --features library --target-dir "$target_dir")
  cp "$target_dir/release/libpb_dlbridge.so" "$out/pb_library.so"
  cp "$target_dir/release/libpb_dlbridge_hold.so" "$out/pb_library_hold.so"
}
build_kernels() { compile_members pb_kernels; }
build_awaits() { compile_members pb_awaits; }

(($#)) || set -- "${targets[@]}"
for target; do
  [[ $(type -t "build_$target") == function ]] ||
    fail "unknown target '$target'; the targets are: ${targets[*]}"
done
for target; do
  SECONDS=0
  "build_$target"
  echo "built $target in ${SECONDS}s"
done

# Every target sets up what it needs, in $(VENV) and target/.
VENV ?= .venv
PYTHON ?= $(shell scripts/find-python)
PEERBENCH_OUT ?= $(CURDIR)/target/peerbench
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYO3_PYTHON := $(BIN)/python
export PEERBENCH_OUT
# uv compiles no bytecode, so each process of the tests would compile the frameworks anew.
unexport PYTHONDONTWRITEBYTECODE
# Cargo would take make's jobs for its own.
unexport MAKEFLAGS MFLAGS

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
BUILD := $(INSTALL) --no-build-isolation --no-deps --reinstall
# Rust's tests embed Python. They build apart from the extensions, which must not link it.
CARGO_CHECKS = CARGO_TARGET_DIR=$(TARGET)/checks \
	LD_LIBRARY_PATH=$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"):$$LD_LIBRARY_PATH
TEST_FEATURES := --features dlbridge/loader,dlbridge/ndarray,dlbridge/rayon

.PHONY: demo dev pipeline op env serve embed kernel test lint test-rust test-python bench format clean

demo: $(VENV)/demo.installed
	$(BUILD) ./examples/ode
	$(BIN)/python examples/ode/demo.py

dev: $(VENV)/dev.installed
	cargo build --quiet --release -p dlbridge-probe --no-default-features --features library
	rm -f tests/probe/dlbridge_probe/plugin.so
	cp $(firstword $(wildcard $(TARGET)/release/libdlbridge_probe.dylib) $(TARGET)/release/libdlbridge_probe.so) \
		tests/probe/dlbridge_probe/plugin.so
	$(BUILD) . ./tests/probe ./tests/twin ./examples/ode ./examples/pipeline ./examples/op ./examples/env \
		./examples/serve

pipeline: $(VENV)/dev.installed
	$(BUILD) . ./examples/pipeline
	$(BIN)/python examples/pipeline/train.py

op: $(VENV)/dev.installed
	$(BUILD) . ./examples/op
	$(BIN)/python examples/op/train.py
	$(BIN)/python examples/op/train_parallel.py

env: $(VENV)/dev.installed
	$(BUILD) ./examples/env
	$(BIN)/python examples/env/train.py

serve: $(VENV)/dev.installed
	$(BUILD) ./examples/serve
	$(BIN)/python examples/serve/serve.py

embed: $(VENV)/dev.installed
	$(CARGO_CHECKS) cargo run --quiet -p dlbridge-embed

kernel: $(VENV)/tools.installed
	$(BUILD) .
	PYTHON=$(BIN)/python examples/kernel/run.sh

test: test-python lint test-rust test-surface test-compat test-sanitized test-install test-variants

# With --jobs=2, this lets the longest part, test-python, start before these.
ifneq ($(filter test,$(MAKECMDGOALS)),)
test-sanitized test-install: | dev
endif

lint: $(VENV)/dev.installed
	cargo fmt --all --check
	cargo fmt --manifest-path benches/ext/pyo3/Cargo.toml --check
	cargo fmt --manifest-path benches/ext/awaits/peers/Cargo.toml --check
	$(CARGO_CHECKS) cargo clippy --quiet --workspace --all-targets --all-features -- -D warnings
	$(CARGO_CHECKS) cargo clippy --quiet -p dlbridge-probe --no-default-features --features library -- -D warnings
	$(CARGO_CHECKS) cargo clippy --quiet --manifest-path benches/ext/pyo3/Cargo.toml -- \
		-D warnings -D clippy::undocumented_unsafe_blocks
	$(CARGO_CHECKS) RUSTDOCFLAGS="-D warnings" cargo doc --quiet --no-deps --all-features
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-rust: $(VENV)/dev.installed
	$(CARGO_CHECKS) cargo test --quiet $(TEST_FEATURES)
	$(CARGO_CHECKS) cargo test --quiet -p dlbridge-embed

# The areas that test the probe, which `--library` replaces with its plain library.
LIBRARY_AREAS := $(addprefix tests/,asynchronous calls classes engine op tensors values)
LIBRARY_IN_CI := tests/classes $(addprefix tests/values/test_,$(addsuffix .py,classes containers iterators ordinary typed)) \
	tests/calls/test_export.py tests/asynchronous/test_awaited.py tests/tensors/test_anchors.py

.PHONY: test-library
test-library: dev
	$(BIN)/pytest --quiet --library $(LIBRARY_AREAS)

# Each installs or builds an older release of some dependency.
OLDER_RELEASES := tests/interop/test_releases.py tests/manual/test_ndarray_releases.py tests/op/test_jax_releases.py

test-python: dev
	$(BIN)/pytest --quiet $(addprefix --ignore ,tests/api tests/compat tests/manual $(OLDER_RELEASES))

.PHONY: test-variants
test-variants: dev
	DLBRIDGE_PORTABLE=1 $(BIN)/pytest --quiet tests/tensors
	$(BIN)/pytest --quiet --library $(LIBRARY_IN_CI)
	DLBRIDGE_PLUGIN=$(CURDIR)/tests/probe/dlbridge_probe/plugin.so $(CARGO_CHECKS) \
		cargo test --quiet $(TEST_FEATURES) --test late_join -- --ignored

.PHONY: test-surface
test-surface: dev
	$(BIN)/stubtest --mypy-config-file pyproject.toml --allowlist python/stubtest-allowlist.txt dlbridge
	$(BIN)/pytest --quiet tests/api tests/manual $(addprefix --ignore ,$(OLDER_RELEASES))

.PHONY: test-compat
test-compat: dev
	$(BIN)/pytest --quiet tests/compat

.PHONY: test-sanitized sanitize soak test-oldest test-matrix
test-sanitized: $(VENV)/dev.installed
	scripts/sanitize python threads

sanitize: $(VENV)/dev.installed
	scripts/sanitize

soak: dev
	$(BIN)/python tests/proof/parallel_example.py
	$(BIN)/python tests/proof/soak.py
	$(BIN)/python tests/proof/aot_inductor.py

test-oldest: dev
	$(BIN)/python scripts/matrix.py oldest

test-matrix: test-library
	$(BIN)/pytest --quiet $(OLDER_RELEASES)
	$(BIN)/python scripts/matrix.py
	scripts/check-targets
	scripts/test-arm

.PHONY: test-install
test-install: $(VENV)/dev.installed
	$(BIN)/pytest --quiet tests/install/test_install.py

BENCH_CHECKS := targets library loaded py_func op contended kernels rms_norm awaits threads footprint

bench: $(VENV)/bench.installed dev
	PYTHON=$(BIN)/python benches/build.sh
	$(BIN)/python benches/run.py
	$(BIN)/python benches/report.py
	@missed=; for check in $(BENCH_CHECKS); do \
		$(BIN)/python benches/$$check.py || missed="$$missed $$check.py"; \
	done; test -z "$$missed" || { echo "targets missed in:$$missed"; exit 1; }

.PHONY: bench-instructions
bench-instructions: $(VENV)/dev.installed
	$(BIN)/python benches/instructions.py

format: $(VENV)/dev.installed
	cargo fmt --all
	cargo fmt --manifest-path benches/ext/pyo3/Cargo.toml
	cargo fmt --manifest-path benches/ext/awaits/peers/Cargo.toml
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.PHONY: snapshots
snapshots: $(VENV)/dev.installed
	$(BUILD) .
	RENEW_SNAPSHOTS=1 $(BIN)/pytest --quiet tests/api
	$(CARGO_CHECKS) TRYBUILD=overwrite cargo test --quiet $(TEST_FEATURES) --test macros

clean:
	rm -rf $(VENV) $(TARGET)

$(VENV)/tools.installed: requirements/build.txt
	test -x $(BIN)/python || "$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VENV)/%.installed: requirements/%.txt $(wildcard requirements/*.txt) $(VENV)/tools.installed
	$(INSTALL) -r $<
	touch $@

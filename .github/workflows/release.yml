# Builds and tests what a release is made of. On a tag, it then publishes that.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sources:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: The tag names the version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid -p dlbridge | sed 's/.*[#@]//')"
      - name: The crates build from their packages
        run: cargo publish --workspace --locked --dry-run
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-sources
          path: dist

  suite:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The tests build the last release.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.14t"]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # First, since on Linux the wheel is built in a container whose files this user cannot write.
      - name: Build a library for the wheel to load
        run: >-
          cargo build --locked --target-dir "$RUNNER_TEMP/probe"
          -p dlbridge-probe --no-default-features --features library
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          args: >-
            --release --locked --out dist
            --interpreter ${{ runner.os == 'Linux' && format('python{0}', matrix.python) || 'python' }}
      - name: Test the wheel
        run: |
          python -m pip install numpy dist/*.whl
          python scripts/check-wheel.py "$RUNNER_TEMP/probe/debug"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.system }}-${{ matrix.python }}
          path: dist

  # Each registry has a job of its own, so that one can be run again alone.
  publish-crates:
    if: github.event_name == 'push'
    needs: [sources, suite, wheels]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: rust-lang/crates-io-auth-action@v1
        id: registry
      - run: cargo publish --workspace --locked
        env:
          CARGO_REGISTRY_TOKEN: ${{ steps.registry.outputs.token }}

  # After the crates, since a project from `dlbridge new` depends on those of its version.
  publish-package:
    needs: publish-crates
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1

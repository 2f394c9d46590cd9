"""How the release's code is built."""

import sys

from libraries.toolchain import cargo_env, run

AS_LIBRARY = "--no-default-features", "--features", "library"


def target_of(sources):
    return sources.parent / "target"


def cargo(command, workspace, *options, target):
    env = cargo_env(
        CARGO_TARGET_DIR=target,
        CARGO_INCREMENTAL=0,
        PYO3_PYTHON=sys.executable,
        PYO3_BUILD_EXTENSION_MODULE=1,
    )
    run("cargo", command, "--quiet", "--manifest-path", workspace / "Cargo.toml", *options, env=env)

import pytest
from libraries.toolchain import TARGET, against_tvm_ffi, cargo_env, package, run


@pytest.fixture(scope="session")
def theirs_path(tmp_path_factory):
    output = tmp_path_factory.mktemp("theirs") / "theirs.so"
    return against_tvm_ffi("theirs.cc", output, package("tvm_ffi"), "-shared", "-fPIC")


@pytest.fixture(scope="session")
def only_dlbridge(tmp_path_factory):
    """A directory of packages with dlbridge alone in it."""
    site = tmp_path_factory.mktemp("site")
    (site / "dlbridge").symlink_to(package("dlbridge"))
    return site


@pytest.fixture(scope="session")
def rust_host():
    run("cargo", "build", "--quiet", "-p", "dlbridge-host", env=cargo_env())
    return TARGET / "debug/dlbridge-host"

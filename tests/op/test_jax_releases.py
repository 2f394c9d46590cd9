"""The tests of JAX's ops and arrays, with an older release of jaxlib and of XLA's FFI."""

import os
import sys
from pathlib import Path

import pytest
from libraries.toolchain import ROOT, install, run

HERE = Path(__file__).parent
# It has the quirk of 0.8 to 0.10: `jax.Array.__name__` is a dotted path.
VERSION = "0.10.2"


@pytest.mark.skipif(sys.version_info < (3, 11), reason=f"jax {VERSION} needs Python 3.11")
def test_an_older_release():
    site = ROOT / "target" / "jax" / sys.implementation.cache_tag / VERSION
    if not (site / "installed").exists():
        for package in "jax", "jaxlib":
            install(f"{package}=={VERSION}", site)
        (site / "installed").touch()
    names = "test_jax.py", "test_every_framework.py", "../tensors/test_any_release.py"
    files = [str(HERE / name) for name in names]
    code = f"""
import sys, jaxlib, pytest
assert jaxlib.__version__ == {VERSION!r}
chosen = "jax and not every_kind_of_mesh"  # which is slow
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", chosen, *{files}]))
"""
    run(sys.executable, "-c", code, env={"PYTHONPATH": os.pathsep.join([str(site), *sys.path])})

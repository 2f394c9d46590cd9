"""The JAX tests of this folder, with an older release of jaxlib and of XLA's FFI."""

import sys
from pathlib import Path

import pytest
from libraries.toolchain import ROOT, install, run

HERE = Path(__file__).parent
VERSION = "0.11.2"


@pytest.mark.skipif(sys.version_info < (3, 12), reason=f"jax {VERSION} needs Python 3.12")
def test_an_older_release():
    site = ROOT / "target" / "jax" / sys.implementation.cache_tag / VERSION
    if not (site / "installed").exists():
        for package in "jax", "jaxlib":
            install(f"{package}=={VERSION}", site)
        (site / "installed").touch()
    files = [str(HERE / name) for name in ("test_jax.py", "test_every_framework.py")]
    code = f"""
import sys, jaxlib, pytest
assert jaxlib.__version__ == {VERSION!r}
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "jax", *{files}]))
"""
    run(sys.executable, "-c", code, env={"PYTHONPATH": site})

import subprocess
from pathlib import Path

import pytest
from libraries.toolchain import ROOT

NO_HISTORY = 3


@pytest.fixture(scope="session")
def sources():
    """The released commit's files. What is built from them belongs in the folder above."""
    done = subprocess.run([ROOT / "scripts/released-sources"], capture_output=True, text=True)
    if done.returncode == NO_HISTORY:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())

"""What tests of every area share."""

import os
import subprocess
import sys
import textwrap


def run_python(code, *, timeout=60, env=None, check=True):
    """Runs `code` in a new interpreter. A hang fails, and unless not `check` so does any noise."""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "RUST_BACKTRACE": "0", **(env or {})},
    )
    if check:
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done

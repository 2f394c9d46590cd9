"""What tests of every area share."""

import os
import subprocess
import sys
import textwrap


def run_python(code, *, timeout=60, env=None, check=True):
    """Runs `code` in a new interpreter. A hang fails, and unless not `check` so does any noise."""
    env = {**os.environ, "RUST_BACKTRACE": "0", **(env or {})}
    # The extensions may be on the inherited path.
    paths = dict.fromkeys(filter(None, [env.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=env | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    if check:
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done

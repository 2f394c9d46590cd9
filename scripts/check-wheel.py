"""Tries the installed dlbridge on any system, with NumPy alone.

The argument is the folder in which Cargo has built the probe as a plain library.
"""

import pickle
import subprocess
import sys
import sysconfig
from pathlib import Path

import dlbridge
import numpy as np

FILES = {"darwin": "libdlbridge_probe.dylib", "win32": "dlbridge_probe.dll"}
probe = dlbridge.load_module(Path(sys.argv[1], FILES.get(sys.platform, "libdlbridge_probe.so")))

x = np.arange(6, dtype=np.float32).reshape(2, 3)
assert np.shares_memory(np.from_dlpack(dlbridge.from_dlpack(x)), x)
assert np.array_equal(np.from_dlpack(pickle.loads(pickle.dumps(dlbridge.from_dlpack(x)))), x)
assert probe.cdist(x, x).diagonal().tolist() == [0, 0]
assert np.array_equal(dlbridge.op(probe.double_into, lambda x: x)(x), 2 * x)

# A callback runs on a native thread, and its exception comes back through Rust as itself.
assert dlbridge.Executor().submit(probe.apply, lambda a, b: a + b, 1, 2).result() == 3
try:
    probe.apply(lambda: 1 / 0)
except ZeroDivisionError:
    pass
else:
    sys.exit("a callback's exception was lost")

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    assert not sys._is_gil_enabled()
subprocess.run([sys.executable, "-m", "dlbridge", "doctor"], check=True)

"""Calls the library from Python. Any framework's tensors would do; these are plain buffers."""

import sys
from array import array

import dlbridge

kernel = dlbridge.load_module(sys.argv[1])

x, out = array("f", [1, 7]), array("f", [0, 0])
factor = kernel.rms_norm(x, out=out)
print(f"Python: {factor:.2f} [{out[0]:.2f}, {out[1]:.2f}]")

try:
    kernel.rms_norm(x, array("f", [0]))
except ValueError as error:
    print(f"Python: ValueError: {error}")

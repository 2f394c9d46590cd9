"""Checks that examples/op/train_parallel.py follows each framework's own loss curve."""

import sys
from pathlib import Path

from numpy.testing import assert_allclose

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples/op"))
    import train_parallel

    train_parallel.show(curves := train_parallel.curves())
    for setting, tolerance in ("DDP", 2e-2), ("mesh", 1e-4):  # bfloat16 has under three digits
        ours = curves[f"{setting}, Rust"]
        assert_allclose(ours, curves[f"{setting}, own"], rtol=tolerance)
        assert ours[-1] < ours[0] / 4
    assert_allclose(curves["DDP, Rust"], curves["mesh, Rust"], rtol=5e-2)

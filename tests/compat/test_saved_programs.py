"""Programs with ops that the released package has saved run with today's."""

import os

from support import run_python

OPS = """
import os, pathlib
import dlbridge, dlbridge_probe as probe, jax, jax.numpy as jnp, torch

def make(factor):
    return dlbridge.op(probe.scale_into, lambda x: x, lambda i, o, g: (factor * g,))

op, folder = make(-1.0), pathlib.Path(os.environ["FOLDER"])
"""
SAVE = """
assert dlbridge.__file__.startswith(os.environ["RELEASE"])

class Model(torch.nn.Module):
    def forward(self, x):
        return op(x, by=3.0)

torch.export.save(torch.export.export(Model(), (torch.ones(2),)), folder / "torch.pt2")
allowed = [jax.export.DisabledSafetyCheck.custom_call("dlbridge_op")]
export = jax.export.export(jax.jit(lambda x: op(x, by=3.0)), disabled_checks=allowed)
(folder / "jax").write_bytes(export(jnp.ones(2)).serialize(vjp_order=1))
"""
LOAD = """
import pytest

op(jnp.ones(2), by=3.0)
saved = jax.export.deserialize(bytearray((folder / "jax").read_bytes()))
assert saved.call(jnp.ones(2)).tolist() == [3, 3]
assert jax.grad(lambda x: saved.call(x).sum())(jnp.ones(2)).tolist() == [-1, -1]

for alike in op, make(-1.0):
    alike(torch.ones(2, device="meta"), by=3.0)
model, x = torch.export.load(folder / "torch.pt2").module(), torch.ones(2, requires_grad=True)
y = model(x)
y.sum().backward()
assert (y.tolist(), x.grad.tolist()) == ([3, 3], [-1, -1])

make(1.0)(torch.ones(2, device="meta"), by=3.0)
with pytest.raises(RuntimeError, match="scale_into.*earlier release"):
    model(x)
"""


def test_saved_programs_of_torch_and_jax(built, tmp_path):
    release = os.pathsep.join([str(built / "package"), str(built / "probe")])
    for steps, env in (SAVE, {"PYTHONPATH": release, "RELEASE": str(built)}), (LOAD, {}):
        env |= {"FOLDER": str(tmp_path)}
        done = run_python(OPS + steps, env=env, timeout=300, check=False)
        assert done.returncode == 0, done.stderr

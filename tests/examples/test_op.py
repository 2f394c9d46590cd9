"""The fused RMSNorm example."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

SOURCE = Path(__file__).parents[2] / "examples/op/train.py"
example = SimpleNamespace(**runpy.run_path(str(SOURCE)))


def test_the_loss_curves_match_the_frameworks_own():
    curves = example.curves()
    for framework in "torch", "JAX":
        ours = curves[f"{framework}, Rust"]
        assert_allclose(ours, curves[f"{framework}, own"], rtol=1e-4)
        assert ours[-1] < ours[0] / 4
    assert_allclose(curves["torch, Rust"], curves["JAX, Rust"], rtol=1e-4)


def test_the_parallel_model_matches_torchs_own_under_autocast(monkeypatch):
    """tests/proof/parallel_example.py trains it, which takes too long here."""
    monkeypatch.syspath_prepend(SOURCE.parent)
    model_of = runpy.run_path(str(SOURCE.with_name("train_parallel.py")))["Model"]
    ours = torch.compile(model_of(example.rms_norm), fullgraph=True, backend="aot_eager")
    results = []
    for model in ours, model_of(example.torch_rms_norm):
        loss = model(*map(torch.tensor, example.problem()[1]))
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(5,), (2, 3, 70), (0, 4), (2, 0)])
def test_values_and_gradients_match_torchs(shape, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(it, dtype=dtype, requires_grad=True) for it in (shape, shape[-1])]
    dy = torch.randn(shape, dtype=dtype)
    # An eps this large shows whether it reaches both kernels.
    results = [norm(*inputs, eps=0.5) for norm in (example.rms_norm, example.torch_rms_norm)]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, inputs, dy)) for y in results])


def test_wrong_shapes_are_errors():
    with pytest.raises(ValueError, match="axis 0 of 'weight' is 2, but d is 3"):
        example.rms_norm(np.ones((2, 3), "f"), np.ones(2, "f"))
    with pytest.raises(TypeError, match=r"'x' must have the shape \(..s, d\), got \[\]"):
        example.rms_norm(np.ones((), "f"), np.ones(1, "f"))
